"""Times the Ascend compiler on Qwen3-8B with 4 layers and with 48: as it is, with shared layer graphs, and cached.

    python benchmarks/compile_time.py

Each figure is one rank's processor time in MindSpore's dry run. "Compile" is the compiler alone, kernel selection and
memory planning included. "Whole start" also counts imports, building the model and its blank first step.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

DEPTHS, CHIP, TIMES = (4, 48), "Ascend910B1", "processor times: "
PIPELINE = {"data_parallel": 2, "model_parallel": 2, "pipeline_stage": 2, "micro_batch_num": 2}
ONE_MICRO_BATCH = {"data_parallel": 4, "model_parallel": 2, "pipeline_stage": 1}
CACHE = {"context.enable_compile_cache": True}
# In this order, so that the first fills the cache for the second. Filling it is then part of the first's time.
CASES = {
    "dp 2 x mp 2 x pp 2": (PIPELINE, CACHE),
    "the same, from the cache": (PIPELINE, CACHE),
    "dp 4 x mp 2, recomputed, with shared graphs": (
        ONE_MICRO_BATCH,
        {"context.share_layer_graphs": True, "recompute_config.recompute": True},
    ),
}


def start(case: str, layers: int) -> None:
    import mindspore
    import numpy as np

    from mindtrain.config.recipe import load_recipe
    from mindtrain.parallel.device import start_device
    from mindtrain.training.engine import Engine
    from mindtrain.training.job import prepare_job

    degrees, changes = CASES[case]
    overrides = {f"parallel_config.{key}": value for key, value in degrees.items()} | {
        "pretrained_model_dir": "",
        "model.model_config.num_hidden_layers": layers,
        "runner_config.batch_size": 1,
        "recompute_config.select_recompute": False,
        "recompute_config.recompute": False,
        "context.max_device_memory": "8000GB",
    }
    job = prepare_job(load_recipe("qwen3/finetune_8b", overrides | changes), 8, CHIP, reads_inputs=False)
    job.problems.raise_any()
    mindspore.runtime.dispatch_threads_num(2)  # with one, the dry run never returns from a branch
    rank, _ = start_device(job.recipe, job.layout)
    engine = Engine(job, rank, job.kernels(CHIP), np.ones(2))
    before = time.process_time()
    engine.compile(range(1))
    compiling = time.process_time() - before
    engine.train(None).asnumpy()
    print(TIMES + json.dumps({"Compile": compiling, "Whole start": time.process_time()}), flush=True)


def measure(case: str, layers: int, folder: str) -> dict[str, float]:
    from mindtrain.rehearsal.card.toolkit import compiler_environment

    environment = compiler_environment() | {"MS_SIMULATION_LEVEL": "1", "RANK_SIZE": "8", "RANK_ID": "0"}
    command = [sys.executable, os.path.abspath(__file__), case, str(layers)]
    finished = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if TIMES not in finished.stdout:
        sys.exit(f"'{case}' did not take a step:\n{finished.stderr[-4000:]}")
    return json.loads(finished.stdout.split(TIMES)[1].splitlines()[0])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            shallow, deep = (measure(case, layers, folder) for layers in DEPTHS)
            for row in shallow:
                figures = f"{shallow[row]:>7.1f} s {deep[row]:>7.1f} s   x {deep[row] / shallow[row]:.1f}"
                print(f"{case:<46}{row:<12}{figures}", flush=True)


if __name__ == "__main__":
    start(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
