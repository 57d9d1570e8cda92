"""Expanding the names of files, folders and glob patterns into a list of files."""

import glob
from collections.abc import Sequence
from pathlib import Path

from mindtrain.errors import InputError, MissingInput
from mindtrain.splits import TRAINING, by_split


def find_files(names: str | Sequence[str], key: str) -> list[Path]:
    """A folder stands for every file under it that is not hidden, in the order of their names."""
    files: list[Path] = []
    for name in [names] if isinstance(names, str) else names or [""]:
        path = Path(name).expanduser()
        # A name that exists is taken as it is, whatever brackets it has.
        pattern = glob.escape(str(path)) + "/**" * path.is_dir() if path.exists() else str(path)
        found = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))] if name else []
        if not (found := [match for match in found if match.is_file()]):
            where = "in " if name and path.is_dir() else ""
            raise MissingInput(f"{key}: there is no file {where}'{name}'.")
        if path.is_dir():
            _refuse_mixed_splits(path, found, key)
        files += found
    return files


def _refuse_mixed_splits(folder: Path, files: list[Path], key: str) -> None:
    groups = by_split(folder, files)
    if TRAINING in groups and (held_out := [split for split in groups if split not in (None, TRAINING)]):
        first, second = (groups[split][0].relative_to(folder) for split in (TRAINING, held_out[0]))
        raise InputError(
            f"{key}: '{folder}' holds both {first} and {second}, which look like different splits. "
            f"Name the files that you mean, or write '{folder}/**' for all of them."
        )
