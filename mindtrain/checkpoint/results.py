"""Finding the checkpoint that a path means. An older checkpoint is never silently taken for a run's result."""

import json
import math
from pathlib import Path

from mindtrain.checkpoint import run_files, store
from mindtrain.errors import InputError

_WAY_OUT = "To use a checkpoint all the same, name its own folder."


def result_at(path: Path, must_be_final: bool = False) -> Path | None:
    """Return `path` if it is a checkpoint; or the last run's result, if it is an output_dir or a folder of them.

    The result is the newest checkpoint, or the best if the run had `keep_best`.
    With `must_be_final`, the run must not have got further than that.
    """
    if store.is_complete(path):
        return path
    root = store.root_of(path)
    output_dir = root.absolute().parent if root.absolute().name == store.FOLDER else root
    run = store.last_run(output_dir)
    found = store.checkpoints_at(root, run)
    if not found and (older := store.checkpoints_at(root)):
        raise InputError(f"The last run in {path} has saved nothing, and {older[0]} is an earlier run's. {_WAY_OUT}")
    names = store.folders(root)
    prefix, step = names[found[0]] if found else (None, -1)
    for folder, (its_prefix, its_step) in names.items():
        if prefix in (None, its_prefix) and its_step > step and store.lacks_manifest(folder):
            raise InputError(f"{folder} has no manifest. If it is being copied, wait for that. {_WAY_OUT}")
    if not found:
        return None
    if found[0] not in store.before_divergence(found):
        raise InputError(f"The run in {path} diverged. {store.last_good(root, run)} {_WAY_OUT}")
    if must_be_final and run and (reached := _last_step(output_dir / run_files.METRICS)) > step:
        raise InputError(
            f"The run in {path} has reached step {reached}, but its newest checkpoint is {found[0]}: "
            f"it is still running, or was killed. {_WAY_OUT}"
        )
    newest = store.standings(root)[found[0]]
    if newest.best_step in (None, newest.step):
        return found[0]
    assert newest.best_step is not None
    if not (best := store.saved_at_step(root, newest.run, newest.best_step)):
        raise InputError(
            f"The best checkpoint of the run in {path}, that of step {newest.best_step}, is missing or damaged. "
            f"{_WAY_OUT}"
        )
    return best


def runs_inside(path: Path) -> str:
    """Return a sentence to append to an error, if `path` holds output folders and is not one itself."""
    runs = sorted(str(file.parent) for file in path.glob(f"*/{store.RUN_ID}"))
    return f" Did you mean {' or '.join(runs[:5])}?" * bool(runs)


def step_of(line: str) -> float:
    """Return the step of a line of the metrics, or infinity for one that a crash has cut short."""
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return math.inf


def _last_step(metrics: Path) -> float:
    if not metrics.exists():
        return 0
    with metrics.open(encoding="utf-8", errors="replace") as lines:
        return max(filter(math.isfinite, map(step_of, lines)), default=0)
