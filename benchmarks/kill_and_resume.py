"""Kills a shuffled run with dropout again and again, and compares its end with an unbroken run's, bit for bit.

    python benchmarks/kill_and_resume.py [--kills 20] [--workers 1] [--dpo]

Every second kill is aimed at a checkpoint that is being written. The others come at a random moment.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import yaml
from faulty_jobs import ROOT, bare_msrun, job_environment

from mindtrain.training.throughput import TIMED

STEPS_A_KILL = 12


def write_recipe(folder: Path, steps: int, async_save: bool, dpo: bool = False) -> Path:
    rng = random.Random(0)
    rows = [{"input_ids": [rng.randrange(2000) for _ in range(rng.randint(3, 32))]} for _ in range(20)]
    if dpo:
        rows = [{"chosen_input_ids": [1, *row["input_ids"]], "rejected_input_ids": [1, 2001, 5]} for row in rows]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = {"vocab_size": 4000, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    recipe = {
        "resume_training": True,
        "context": {"device_target": "CPU"},
        "model": {
            "model_config": {"type": "llama", "seq_length": 32, "num_heads": 4, "attention_dropout": 0.1, **sizes}
        },
        "train_dataset": {
            "data_loader": {"type": "HFDataLoader", "path": "json", "data_files": str(folder / "rows.jsonl")}
        },
        "runner_config": {"batch_size": 4, "epochs": -(-steps // 5)},
        "runner_wrapper": {
            "type": "MFTrainOneStepCell",
            "scale_sense": {"type": "DynamicLossScaleUpdateCell", "scale_window": 7},
        },
        "lr_schedule": {"type": "cosine", "learning_rate": 0.003, "warmup_steps": 4},
        "callbacks": [
            {
                "type": "CheckpointMonitor",
                "save_checkpoint_steps": 2,
                "keep_checkpoint_max": 2,
                "async_save": async_save,
            }
        ],
    }
    recipe |= {"task": {"type": "dpo", "disable_dropout": False}} if dpo else {}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def start(recipe: Path, output: Path, workers: int) -> subprocess.Popen:
    starter = (
        [sys.executable, str(ROOT / "run.py")] if workers == 1 else bare_msrun(workers, f"--log_dir={output}_logs")
    )
    command = [*starter, "--config", str(recipe), "--output_dir", str(output)]
    with open(f"{output}.log", "a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, cwd=output.parent, env=job_environment())


def processes_of(job: subprocess.Popen) -> list[psutil.Process]:
    """msrun gives each worker a session of its own, so killing a process group would miss them."""
    root = psutil.Process(job.pid)
    return [*root.children(recursive=True), root]


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


def logged(output: Path) -> list[str]:
    file = output / "metrics.jsonl"
    return file.read_text().splitlines() if file.exists() else []


def is_saving(output: Path) -> bool:
    return any(not (folder / "manifest.json").exists() for folder in (output / "checkpoint").glob("CKP-????????"))


def ending(output: Path) -> tuple[list[dict], bytes]:
    steps = [json.loads(line) | dict.fromkeys(TIMED) for line in logged(output)]
    return steps, max((output / "checkpoint").glob("CKP-????????/rank_0.safetensors")).read_bytes()


def wait_until(condition: Callable[[], bool], job: subprocess.Popen, pause: float) -> None:
    while not condition():
        if job.poll() is not None:
            raise RuntimeError(f"The run ended, with code {job.returncode}, before it could be killed.")
        time.sleep(pause)


def kill_and_resume(folder: Path, kills: int, workers: int, dpo: bool = False) -> dict:
    recipe, rng = write_recipe(folder, STEPS_A_KILL * (kills + 2), workers == 1, dpo), random.Random(1)
    unbroken, broken = folder / "unbroken", folder / "broken"
    if start(recipe, unbroken, workers).wait():
        raise RuntimeError(Path(f"{unbroken}.log").read_text()[-2000:])
    mid_save = 0
    for attempt in range(kills):
        target, job = len(logged(broken)) + rng.randint(1, 4), start(recipe, broken, workers)
        wait_until(lambda target=target: len(logged(broken)) >= target, job, 0.004)
        processes = processes_of(job)
        if attempt % 2:
            time.sleep(rng.uniform(0, 0.03))
        else:
            wait_until(lambda: is_saving(broken), job, 0.0005)
        kill(processes)
        mid_save += is_saving(broken)
    if start(recipe, broken, workers).wait():
        raise RuntimeError(Path(f"{broken}.log").read_text()[-2000:])
    (steps, state), (expected_steps, expected_state) = ending(broken), ending(unbroken)
    return {
        "kills": kills,
        "mid_save": mid_save,
        "same_metrics": steps == expected_steps,
        "same_state": state == expected_state,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--dpo", action="store_true", help="train on pairs, with a reference model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = kill_and_resume(Path(scratch), options.kills, options.workers, options.dpo)
    print(json.dumps(result))
    sys.exit(0 if result["same_metrics"] and result["same_state"] else 1)
