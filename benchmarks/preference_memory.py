"""Compares the memory that MindSpore's dry run plans for DPO with that for instruction tuning.

    python benchmarks/preference_memory.py

Both are Qwen3-8B cut to four layers, on eight cards, with the same packed rows of 4,096 tokens a step. It fails if DPO
needs more than 1.1 times as much.
"""

import sys
import tempfile

from mindtrain.config.recipe import load_recipe
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.rehearsal.rehearse import rehearse
from mindtrain.training.job import prepare_job

LIMIT = 1.1
FOUR_LAYERS = {
    "pretrained_model_dir": "",
    "model.model_config.num_hidden_layers": 4,
    "recompute_config.recompute": False,
}
LAYOUTS = {"dp 8": {}, "dp 2 x mp 4": {"parallel_config.data_parallel": 2, "parallel_config.model_parallel": 4}}


def planned_mib(task: str, layout: dict[str, int]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe("qwen3/finetune_8b", FOUR_LAYERS | layout | {"task.type": task, "output_dir": folder})
        job = prepare_job(recipe, None, reads_inputs=False)
        job.problems.raise_any()
        assert (job.rows.seq_length, job.rows.sequences) == (4096, 1)
        return rehearse(job, DEFAULT_CHIP, [0])[0]["peak_memory_mib"]


if __name__ == "__main__":
    ratios = []
    for name, layout in LAYOUTS.items():
        tuning, dpo = (planned_mib(task, layout) for task in ("causal_lm", "dpo"))
        ratios.append(dpo / tuning)
        print(f"{name}: instruction tuning {tuning:,} MiB, DPO {dpo:,} MiB, ratio {ratios[-1]:.3f}", flush=True)
    sys.exit(max(ratios) > LIMIT)
