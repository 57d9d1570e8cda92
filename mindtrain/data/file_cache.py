"""Answers that take a pass over large files, kept in the user's cache so that one process on a machine makes the pass.

Nothing is written beside the data, which may be read-only. Without a usable cache, the pass is simply made again.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash
from filelock import FileLock

from mindtrain.errors import InputError

SMALLEST_CACHED_BYTES = 2**26
SETTLING_SECONDS = 2
"""Some file systems keep times this coarsely, so a file that is any younger could change again unnoticed."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "mindtrain"


def cached_answer(files: Sequence[Path], question: str, work_out: Callable[[], str]) -> str:
    """Return `work_out()`, which must depend on nothing but `question` and the contents of `files`."""
    key = _key(files, question)
    if key is None:
        return work_out()
    entry = cache_folder() / "data" / f"{key}.json"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock")))
        # An entry that was cut short is not valid JSON, and so counts as absent.
        with contextlib.suppress(OSError, ValueError):
            return json.loads(entry.read_bytes())
        answer = work_out()
        if _key(files, question) == key:
            with contextlib.suppress(OSError):
                entry.write_text(json.dumps(answer))
        return answer


def _key(files: Sequence[Path], question: str) -> str | None:
    """Return None for files that are too small to be worth an entry, or too fresh to be trusted."""
    key, size, newest = xxhash.xxh3_128(question.encode()), 0, 0.0
    for file in files:
        try:
            status = file.stat()
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}.") from None
        # A copy can be given the old size and modification time, but not the old change time.
        identity = (os.path.abspath(file), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key.update(ascii(identity).encode())
        size, newest = size + status.st_size, max(newest, status.st_ctime)
    is_settled = time.time() - newest >= SETTLING_SECONDS
    return key.hexdigest() if size >= SMALLEST_CACHED_BYTES and is_settled else None
