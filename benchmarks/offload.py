"""Rehearses jobs with and without offload, and compares the estimates of `check` and `plan` with what is compiled.

    python benchmarks/offload.py [NAME ...]

Each model has its real widths. All but the last have only a few layers.
"""

import os
import sys
import tempfile

os.environ.setdefault("GLOG_v", "3")

from memory_estimate import job_of  # noqa: E402

from mindtrain.kernels.choice import DEFAULT_CHIP  # noqa: E402
from mindtrain.planning.memory import estimate_memory  # noqa: E402
from mindtrain.rehearsal.rehearse import rehearse_and_estimate  # noqa: E402

STATE = "optimizer.swap=True"
ATTENTION = "swap_config.swap=True"
LAYERS = f"{ATTENTION} swap_config.layer_swap.layers=True"
ONE_CARD = "use_parallel=False dp=1 mp=1"
QWEN, LLAMA = "qwen3/finetune_8b", "llama/finetune_llama2_7b"
LONG = f"{ONE_CARD} layers=4 rows=8"
SHARDED = "layers=4 dp=2 mp=1 accumulate=2 rows=4"
PIPELINE = "layers=6 dp=1 mp=2 pp=2 micro=4 rows=4"
EXPERTS = f"{ONE_CARD} layers=3 rows=4 model.model_config.vocab_size=32768"
# Name -> (recipe, overrides). The first stage is compiled.
JOBS = {
    "one_card": (QWEN, f"{ONE_CARD} layers=4"),
    "one_card_state": (QWEN, f"{ONE_CARD} layers=4 {STATE}"),
    "long": (LLAMA, LONG),
    "long_attention": (LLAMA, f"{LONG} {ATTENTION}"),
    "long_layers": (LLAMA, f"{LONG} {LAYERS}"),
    "sharded": (LLAMA, SHARDED),
    "sharded_both": (LLAMA, f"{SHARDED} {STATE} {LAYERS}"),
    "pipeline": (LLAMA, PIPELINE),
    "pipeline_both": (LLAMA, f"{PIPELINE} {STATE} {LAYERS}"),
    "experts": ("qwen3_moe/finetune_30b_a3b", EXPERTS),
    "experts_both": ("qwen3_moe/finetune_30b_a3b", f"{EXPERTS} {STATE} {LAYERS}"),
    "whole_8b": (QWEN, f"{ONE_CARD} recompute=True {STATE}"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            job = job_of(*JOBS[name], folder)
            estimate, report = estimate_memory(job)[0], rehearse_and_estimate(job, DEFAULT_CHIP, [0])
        rank, seconds = report["ranks"][0], sum(report["estimated_step"]["stages"][0]["seconds"].values())
        planned, copied = rank["peak_memory_mib"], rank["offloaded_mib"]["to_host"]
        print(
            f"{name:<16} estimated {estimate.total_mib:>6,} MiB, planned {planned:>6,}: "
            f"{estimate.total_mib / planned - 1:+6.1%}; on the host {estimate.host_mib:>6,}, "
            f"copied there {copied:>6,.0f}; estimated step {seconds:.3f} s",
            flush=True,
        )
