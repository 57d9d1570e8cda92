"""A cache for small results that take a pass over large files, such as their hash, so that one process makes the pass.

Nothing is written beside the data, which may be read-only. If the cache cannot be used, the pass is made again.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from mindtrain.errors import InputError
from mindtrain.locks import locked
from mindtrain.machine import cache_folder

SMALLEST_CACHED_BYTES = 2**26
SETTLING_SECONDS = 2
"""A file that changed more recently than this is not cached.

Some file systems keep times so coarsely that it could change again unnoticed.
"""


def cached_result(files: Sequence[Path], purpose: str, compute: Callable[[], str]) -> str:
    """Return `compute()`, which must depend on nothing but `purpose` and the contents of `files`."""
    key = _key(files, purpose)
    if key is None:
        return compute()
    entry = _entry(key)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(entry.with_suffix(".lock")))
        if (known := _read(entry)) is not None:
            return known
        result = compute()
        if _key(files, purpose) == key:
            with contextlib.suppress(OSError):
                entry.write_text(json.dumps(result))
        return result


def known_result(files: Sequence[Path], purpose: str) -> str | None:
    """Return the result that `cached_result` has stored, if there is one. This neither reads the files nor waits."""
    key = _key(files, purpose)
    return None if key is None else _read(_entry(key))


class Stamp(NamedTuple):
    """What shows that a file has changed.

    It includes the change time, which a copy cannot keep as it can the modification time.
    """

    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamps_of(files: Sequence[Path]) -> list[Stamp]:
    try:
        found = [(os.path.abspath(file), file.stat()) for file in files]
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.") from None
    return [Stamp(path, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in found]


def is_large(files: Sequence[Path]) -> bool:
    return sum(stamp.size for stamp in stamps_of(files)) >= SMALLEST_CACHED_BYTES


def _key(files: Sequence[Path], purpose: str) -> str | None:
    """Return None for files that are too small to be worth an entry, or too fresh to be trusted."""
    stamps = stamps_of(files)
    newest = max((stamp.changed_ns for stamp in stamps), default=0) / 1e9
    if sum(stamp.size for stamp in stamps) < SMALLEST_CACHED_BYTES or time.time() - newest < SETTLING_SECONDS:
        return None
    return xxhash.xxh3_128_hexdigest((purpose + "".join(ascii(tuple(stamp)) for stamp in stamps)).encode())


def _entry(key: str) -> Path:
    return cache_folder() / "data" / f"{key}.json"


def _read(entry: Path) -> str | None:
    # An entry that was cut short is not valid JSON, and so counts as absent.
    with contextlib.suppress(OSError, ValueError):
        return json.loads(entry.read_bytes())
    return None
