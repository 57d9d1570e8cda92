"""Saves and loads a training state, and compares the time with a plain copy of the same file in the same run.

    python benchmarks/checkpoint_io.py [--gib 4] [--folder DIR]

A save is forced to disk, so it is also compared with a copy that is. Memory is the rise in peak resident size.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mindspore as ms
import numpy as np

from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import Manifest, ModelRecord, Progress
from mindtrain.checkpoint.saving import save_rank
from mindtrain.parallel.slices import Placement, whole
from mindtrain.training.state import Held, State, fill

SHAPE = (8192, 4096)  # 128 MiB
ROUNDS = 3


def resident_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(work: Callable[[], object]) -> tuple[float, float]:
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = resident_mib("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - started, resident_mib("VmHWM") - before


def copy_to_disk(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())


def one_round(state: State, root: Path) -> dict[str, tuple[float, float]]:
    progress = Progress(step=1, passes=0, row=0, seed=0, global_batch=1, dataset="", scalars={})
    model = ModelRecord(architecture="", config_type="", settings={}, seq_length=1)
    header, shard = (
        Manifest(run="", saved_at=0, progress=progress, model=model, tensors={}),
        root / "saved/rank_0.safetensors",
    )
    figures = {"save": measure(lambda: save_rank(root / "saved", header, state.slices_to_save(), 0, 1))}
    # With the saved values still in place, a load that did nothing would pass.
    fill(state.tensors, lambda *_: np.full(SHAPE, np.nan, np.float32))
    figures["load"] = measure(lambda: state.resume_from(Checkpoint(root / "saved")))
    for name, copy in (("plain_copy", shutil.copyfile), ("synced_copy", copy_to_disk)):
        figures[name] = measure(partial(copy, shard, root / "copy"))
        (root / "copy").unlink()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=4)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    options = parser.parse_args()
    ms.set_device("CPU")
    values, placement = np.random.default_rng(0).random(SHAPE, np.float32), Placement(SHAPE, whole(SHAPE), True)
    tensors = {
        f"weight{i}": Held((ms.Parameter(ms.Tensor(values + i), f"weight{i}"),), placement)
        for i in range(8 * options.gib)
    }
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            rounds.append(one_round(State(tensors, {}, {}), Path(scratch)))
    assert all((held.value() == values + i).all() for i, held in enumerate(tensors.values()))
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in rounds[0]}
    for name in ("save", "load"):
        figures = {
            **{f"over_{copy}": round(seconds[name] / seconds[copy], 2) for copy in ("plain_copy", "synced_copy")},
            "extra_mib": round(max(each[name][1] for each in rounds)),
        }
        print(name, json.dumps(figures))


if __name__ == "__main__":
    main()
