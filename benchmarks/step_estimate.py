"""Compares the step time by which `plan` ranks a layout with the step that `rehearse` simulates, on small jobs.

    python benchmarks/step_estimate.py [NAME ...]

Both are estimates at the same assumed rates. The planner's comes from arithmetic, and the simulation's from the
compiler's own execution order. Each job is compiled as the planner would write it, with its stages balanced.
"""

import os
import sys
import tempfile

os.environ.setdefault("GLOG_v", "3")

from memory_estimate import job_of  # noqa: E402

from mindtrain.config.recipe import with_overrides  # noqa: E402
from mindtrain.kernels.choice import DEFAULT_CHIP  # noqa: E402
from mindtrain.planning.search import Search, without_layout  # noqa: E402
from mindtrain.rehearsal.rehearse import rehearse_and_estimate  # noqa: E402
from mindtrain.training.job import prepare_job  # noqa: E402

JOBS = {
    "sharded_sums": ("llama/finetune_llama2_7b", "layers=4 dp=8 mp=1 accumulate=4 sums=True"),
    "fused": ("qwen3/finetune_8b", "layers=3 accumulate=4"),
    "context": ("qwen3/finetune_8b", "layers=3 cp=4 mp=1"),
    "reference": ("qwen3_moe/finetune_30b_a3b", "layers=4 mp=2 pp=2 micro=2"),
    "interleaved": ("llama/finetune_llama2_7b", "layers=6 dp=4 mp=1 pp=2 micro=4 chunks=2 sums=True"),
    "two_servers": ("qwen3_moe/finetune_30b_a3b", "layers=2 dp=8 mp=2 ep=8 accumulate=2"),
    "pangu": ("pangu_alpha/pretrain_13b", "gpt_layers=3 dp=1 mp=8 rows=2 accumulate=4 shard=False"),
}


def compare(name: str, folder: str) -> str:
    job = job_of(*JOBS[name], folder)
    recipe, layout = job.recipe, job.layout
    one_row = prepare_job(with_overrides(recipe, without_layout(recipe)), 1, reads_inputs=False)
    shards_sums = recipe.parallel.parallel_optimizer_config.gradient_accumulation_shard
    plan = Search(one_row, layout.global_batch, DEFAULT_CHIP).plan_for(layout, shards_sums)
    planned = prepare_job(with_overrides(recipe, plan.overrides()), None, reads_inputs=False)
    planned.problems.raise_any()
    report = rehearse_and_estimate(planned, DEFAULT_CHIP)
    simulated, peak = report["estimated_step"]["step_seconds"], max(rank["peak_memory_mib"] for rank in report["ranks"])
    return (
        f"{name:<14} simulated {1e3 * simulated:>6,.0f} ms: {plan.seconds / simulated - 1:+.1%}; "
        f"planned peak {peak:>7,} MiB: {plan.peak_mib / peak - 1:+.1%}; {layout}"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(name, folder), flush=True)
