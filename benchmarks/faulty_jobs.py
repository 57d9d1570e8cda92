"""A small job to inflict faults on, on CPU workers or on virtual cards, and how to compare it with an unbroken run."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from layouts import as_flags, settings_of
from safetensors.numpy import load_file

from mindtrain.training.throughput import TIMED

ROOT = Path(__file__).parent.parent
_KEYS = {
    "register_path": ROOT / "benchmarks/faults",
    "model.model_config.attention_dropout": 0.1,
    "train_dataset.data_loader.shuffle": True,
    "lr_schedule.learning_rate": 0.003,
    "tensorboard": False,
    "callbacks.1.save_checkpoint_steps": 2,
    "callbacks.2": "{type: RankFaults}",
}


def recipe(layout: str, on_cards: bool, keys: dict) -> list[str]:
    """Return the flags of a one-layer Llama with dropout and shuffled data. `layout` is as in layouts.py."""
    flags = as_flags(settings_of(f"llama {layout} shallow") | _KEYS | keys)
    return ["--config=llama/tiny", *flags, "--virtual" if on_cards else "--device_target=CPU"]


def launcher(workers: int, *options: str) -> list[str]:
    return [sys.executable, "-m", "mindtrain", "launch", f"--workers={workers}", *options]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def bare_msrun(workers: int, *options: str) -> list[str]:
    port = free_port()
    counts = [f"--worker_num={workers}", f"--local_worker_num={workers}", f"--master_port={port}", "--join=True"]
    return [str(Path(sys.executable).with_name("msrun")), *counts, *options, str(ROOT / "run.py")]


def job_environment() -> dict[str, str]:
    # Importing mindtrain has set the time-outs here, and a job should have to set its own.
    environment = {name: value for name, value in os.environ.items() if not re.fullmatch("(MS|HCCL)_.*TIMEOUT", name)}
    # msrun starts whichever `python` comes first on the path.
    return environment | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def start(command: list[str], folder: Path, faults: dict | None = None) -> subprocess.Popen:
    """The job works in `folder`, writes to `out` there, and prints to `job.log`."""
    folder.mkdir(parents=True)
    environment = job_environment() | {"RANK_FAULTS": json.dumps(faults or {})}
    with (folder / "job.log").open("w") as log:
        return subprocess.Popen([*command, "--output_dir=out"], cwd=folder, env=environment, stdout=log, stderr=log)


def finish(job: subprocess.Popen, folder: Path) -> str:
    """Return what the job printed, once it has succeeded."""
    code, printed = job.wait(), (folder / "job.log").read_text()
    if code:
        raise RuntimeError(f"The job in {folder} ended with code {code}:\n{printed[-4000:]}")
    return printed


def steps_of(folder: Path) -> list[dict]:
    lines = (folder / "out/metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | dict.fromkeys(TIMED) for line in lines]


def last_state(folder: Path) -> dict[tuple[str, str], bytes]:
    """Return the weights and the optimiser's state in the last checkpoint, by shard and name."""
    shards = max(folder.glob("out/checkpoint/*[0-9]")).glob("*.safetensors")
    return {(shard.name, name): tensor.tobytes() for shard in shards for name, tensor in load_file(shard).items()}


def compare(folder: Path, unbroken: Path) -> dict:
    steps, state = steps_of(folder), last_state(folder)
    return {
        "steps": len(steps),
        "same_metrics": bool(steps) and steps == steps_of(unbroken),
        "same_state": bool(state) and state == last_state(unbroken),
    }
