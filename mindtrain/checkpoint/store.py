"""A folder of checkpoints. Each is called PREFIX-STEP, and counts only once it has a manifest."""

import itertools
import logging
import re
import shutil
from pathlib import Path

from mindtrain.checkpoint.manifest import MANIFEST, Manifest, NewerFormat, read_manifest
from mindtrain.errors import InputError

logger = logging.getLogger(__name__)

FOLDER = "checkpoint"
RUN_ID = "run_id"
"""The file beside FOLDER that names the run that began last."""
_NAME = re.compile(r"(?P<prefix>.+)-(?P<step>\d{8,})")
_UNFINISHED = re.compile(r"rank_\d+\.(safetensors|json)|whole\.safetensors|tokenizer|\.finishing|\..*\.draft")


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
    """Whether this is a save that was cut short, rather than someone else's folder with a name of the same form."""
    return bool(_NAME.fullmatch(folder.name)) and all(_UNFINISHED.fullmatch(entry.name) for entry in folder.iterdir())


def _folders(root: Path, prefix: str | None = None) -> list[tuple[int, Path]]:
    """Return the step and folder of each checkpoint, complete or not, by rising step."""
    matches = ((_NAME.fullmatch(path.name), path) for path in root.glob("*-*") if path.is_dir())
    return sorted((int(match["step"]), path) for match, path in matches if match and prefix in (None, match["prefix"]))


def _manifests(root: Path, prefix: str | None = None) -> dict[Path, Manifest | None]:
    """Return the complete checkpoints by rising step, with None for a manifest that is damaged."""
    found: dict[Path, Manifest | None] = {}
    for _, folder in _folders(root, prefix):
        if is_complete(folder):
            try:
                found[folder] = read_manifest(folder / MANIFEST)
            except NewerFormat:
                raise
            except InputError:
                found[folder] = None
    return found


def checkpoints_at(path: Path, run: str | None = None) -> list[Path]:
    """Return one run's checkpoints, newest first, given one of them, a folder of them or an output_dir.

    With no `run`, it is the one that saved last.
    """
    if is_complete(path):
        return [path]
    manifests = _manifests(path / FOLDER if (path / FOLDER).is_dir() else path)
    if run is None and (readable := [manifest for manifest in manifests.values() if manifest]):
        run = max(readable, key=lambda manifest: manifest.saved_at).run
    return [folder for folder, manifest in reversed(manifests.items()) if manifest is None or manifest.run == run]


def result_at(path: Path) -> Path | None:
    """Return the checkpoint that stands for a checkpoint, a folder of them or an output_dir."""
    return next(iter(checkpoints_at(path)), None)


def prefix_for(root: Path, wanted: str, run: str) -> str:
    """Number the prefix if another run has used it, so that no run ever touches another's files."""
    for prefix in itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(1))):
        if all(manifest and manifest.run == run for manifest in _manifests(root, prefix).values()):
            break
    return prefix


def make_room(root: Path, run: str, step: int, rejected: list[Path]) -> list[str]:
    """Before a run goes on from `step`: drop unfinished saves, and rename those that it is about to write again.

    Return the former names of those.
    """
    renamed = []
    for _, folder in _folders(root):
        if is_unfinished(folder):
            shutil.rmtree(folder, ignore_errors=True)
    for folder, manifest in _manifests(root).items():
        is_ahead = manifest is not None and manifest.run == run and manifest.progress.step > step
        if is_ahead or folder.resolve() in map(Path.resolve, rejected):
            names = (folder.with_name(f"{folder.name}.set_aside{number or ''}") for number in itertools.count())
            logger.warning(f"Kept {folder} as {folder.rename(next(name for name in names if not name.exists())).name}.")
            renamed.append(folder.name)
    return renamed


def remove(folder: Path) -> None:
    # The manifest goes first, so that a half-removed checkpoint never looks complete.
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def prune(root: Path, prefix: str, keep: int, spared: Path | None = None) -> None:
    """Keep a run's newest `keep` complete checkpoints, and any that is still being written."""
    for folder in [folder for _, folder in _folders(root, prefix) if is_complete(folder)][:-keep]:
        if folder != spared:
            remove(folder)
