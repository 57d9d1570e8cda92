"""Filling a new or empty folder, so that a failure leaves nothing that looks finished."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindtrain.errors import InputError

# A fresh disk has this at its root.
_PART_OF_A_DISK = "lost+found"


def require_empty(target: Path) -> None:
    if not target.exists():
        return
    try:
        held = sorted(path.name for path in target.iterdir() if path.name != _PART_OF_A_DISK)
    except OSError as error:
        raise InputError(f"{target}: {error.strerror}. Export to a new folder.") from None
    if held:
        raise InputError(f"{target} already exists and is not empty: it holds {held[0]}. Export to a new folder.")


@contextmanager
def new_folder(target: Path, last: str) -> Iterator[Path]:
    """Yield a temporary folder to write in. Its files are then moved to `target`, ending with the one named `last`."""
    target = target.resolve()
    # A folder that exists may be a mount point or a shell's working directory, so it is filled and not replaced.
    is_filled = target.is_dir()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target if is_filled else target.parent) as scratch:
        (draft := Path(scratch) / "model").mkdir()
        yield draft
        if not is_filled:
            draft.replace(target)
            return
        for path in sorted(draft.iterdir(), key=lambda path: path.name == last):
            path.replace(target / path.name)
