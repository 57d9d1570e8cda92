"""A folder of checkpoints. Each is called PREFIX-STEP, and counts only once it has a manifest."""

import contextlib
import functools
import itertools
import logging
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from mindtrain.checkpoint.manifest import MANIFEST, NewerFormat, read_manifest
from mindtrain.checkpoint.retention import Standing, has_diverged
from mindtrain.errors import InputError

logger = logging.getLogger(__name__)

FOLDER = "checkpoint"
RUN_ID = "run_id"
"""This file, beside the folder of checkpoints, holds the id of the run that began last."""
UNFINISHED = ".unfinished"
"""This file marks a folder that is being saved or removed. One that only lacks a manifest may be a copy under way."""
_NAME = re.compile(r"(?P<prefix>.+)-(?P<step>\d{8,})")


def checkpoint_name(prefix: str, step: int) -> str:
    return f"{prefix}-{step:08d}"


def parse_name(name: str) -> tuple[str, int] | None:
    """Return the prefix and the step, if this is a checkpoint's name."""
    return (match["prefix"], int(match["step"])) if (match := _NAME.fullmatch(name)) else None


def is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def is_unfinished(folder: Path) -> bool:
    return (folder / UNFINISHED).exists() and not is_complete(folder)


def lacks_manifest(folder: Path) -> bool:
    """Whether this has a checkpoint's shards and no manifest, though nothing says that its save was cut short."""
    has_shards = any(folder.glob("rank_*.safetensors")) or (folder / "whole.safetensors").exists()
    return has_shards and not (is_complete(folder) or is_unfinished(folder))


def root_of(path: Path) -> Path:
    """Return the folder of checkpoints, given either that folder or an output_dir."""
    return path / FOLDER if (path / FOLDER).is_dir() else path


def last_run(output_dir: Path) -> str | None:
    file = output_dir / RUN_ID
    return file.read_text().strip() if file.is_file() else None


def folders(root: Path) -> dict[Path, tuple[str, int]]:
    """Return the prefix and step of each checkpoint, complete or not, by rising step."""
    found = [(path, parsed) for path in root.glob("*-*") if path.is_dir() and (parsed := parse_name(path.name))]
    return dict(sorted(found, key=lambda item: (item[1][1], item[0])))


def standings(root: Path, prefix: str | None = None) -> dict[Path, Standing]:
    """Return the complete checkpoints by rising step."""
    found = {}
    for folder, (own_prefix, step) in folders(root).items():
        if prefix in (None, own_prefix):
            with contextlib.suppress(FileNotFoundError):
                status = (folder / MANIFEST).stat()
                version = status.st_ino, status.st_size, status.st_ctime_ns
                found[folder] = _read_standing(folder.absolute(), version) or Standing(step)
    return found


@functools.lru_cache(maxsize=4096)
def _read_standing(folder: Path, version: tuple[int, ...]) -> Standing | None:
    """This is cached, because the manifest of a large job lists millions of pieces."""
    try:
        return Standing.of(read_manifest(folder / MANIFEST))
    except NewerFormat:
        raise
    except InputError:
        return None


def checkpoints_at(path: Path, run: str | None = None) -> list[Path]:
    """Return one run's checkpoints, newest first, given one of them, a folder of them or an output_dir.

    With no `run`, it is the one that saved last. A damaged one may be any run's, so it is always among them.
    """
    if is_complete(path):
        return [path]
    found = standings(root_of(path))
    if run is None and found:
        run = max(found.values(), key=lambda standing: standing.saved_at).run
    return [folder for folder, standing in reversed(found.items()) if standing.run in (None, run)]


def saved_at_step(path: Path, run: str | None, step: int) -> Path | None:
    """Return a run's complete checkpoint of that step, given a folder of checkpoints or an output_dir."""
    found = standings(root_of(path)).items()
    return next((folder for folder, standing in found if (standing.run, standing.step) == (run, step)), None)


def before_divergence(checkpoints: list[Path]) -> list[Path]:
    """Return those of one run's checkpoints that it saved while it had not diverged."""
    found = standings(checkpoints[0].parent) if checkpoints else {}
    own = {folder: found[folder] for folder in checkpoints if folder in found}
    return [folder for folder in checkpoints if folder not in own or not has_diverged(own[folder], own.values())]


def last_good(path: Path, run: str | None) -> str:
    """Return a sentence that names a run's newest checkpoint from before any divergence."""
    found = standings(root_of(path))
    good = [folder for folder in before_divergence(checkpoints_at(path, run)) if found[folder].run]
    return f"The last good checkpoint is {good[0]}." if good else "The run has no good checkpoint."


def prefixes(root: Path, run: str) -> tuple[list[str], list[str]]:
    """Return the prefixes that this run has saved under, and those that anything else has used."""
    names, found = folders(root), standings(root)
    others = {names[folder][0] for folder, standing in found.items() if standing.run not in (None, run)}
    own = {names[folder][0] for folder, standing in found.items() if standing.run == run} - others
    return sorted(own), sorted({prefix for folder, (prefix, _) in names.items() if any(folder.iterdir())} - own)


def prefix_for(wanted: str, own: Collection[str], taken: Collection[str]) -> str:
    """Add a number to the prefix if another run has used it, so that no run ever touches another's files."""
    earlier = sorted(prefix for prefix in own if re.fullmatch(rf"{re.escape(wanted)}(_\d+)?", prefix))
    numbered = (f"{wanted}_{number}" for number in itertools.count(1))
    return next(prefix for prefix in itertools.chain(earlier, [wanted], numbered) if prefix not in taken)


def make_room(root: Path, run: str, step: int, rejected: list[Path]) -> list[str]:
    """Before a run goes on from `step`: drop unfinished saves, and rename those that it is about to write again.

    Return the former names of those.
    """
    renamed, own, found = [], prefixes(root, run)[0], standings(root)
    for folder, (prefix, its_step) in folders(root).items():
        if is_unfinished(folder):
            remove(folder)
            continue
        (folder / UNFINISHED).unlink(missing_ok=True)
        is_own = prefix in own or (folder in found and found[folder].run == run)
        if (is_own and its_step > step and any(folder.iterdir())) or folder.resolve() in map(Path.resolve, rejected):
            names = (folder.with_name(f"{folder.name}.set_aside{number or ''}") for number in itertools.count())
            logger.warning(f"Kept {folder} as {folder.rename(next(name for name in names if not name.exists())).name}.")
            renamed.append(folder.name)
    return renamed


def remove(folder: Path) -> None:
    """Rename the manifest to the mark of an unfinished folder, and delete that last, in case this is interrupted."""
    with contextlib.suppress(FileNotFoundError):
        (folder / MANIFEST).replace(folder / UNFINISHED)
    for entry in list(folder.glob("*")):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.name != UNFINISHED:
            entry.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
