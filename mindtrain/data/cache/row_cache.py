"""A cache of tokenised tables and their summaries, so that only one process on a machine builds each.

An entry is one file, which holds the columns' integers, a JSON index, the index's size, and a checksum of all that. A
process that writes or maps an entry holds a shared flock on that file, and only an unlocked file is evicted.
"""

import contextlib
import errno
import fcntl
import json
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from mindtrain.data.source import DataSource, Records
from mindtrain.data.summary import Summary
from mindtrain.data.tables import Ragged, Table
from mindtrain.errors import InputError
from mindtrain.locks import locked
from mindtrain.machine import cache_folder

logger = logging.getLogger(__name__)

Built = TypeVar("Built", bound=Records)

SIZE_VARIABLE = "MINDTRAIN_ROW_CACHE_GIB"
_DEFAULT_GIB = 50
_MAX_SECONDS_UNUSED = 30 * 24 * 3600
_SIZE_BYTES, _CHECKSUM_BYTES = 8, 16
_NUMBERS = "numbers"


def find(key: str, source: DataSource) -> Table | None:
    """Return the table that is kept under `key`, and restore its summary. This never waits for a builder."""
    if not _most_bytes() or (found := _read(_entry(key))) is None:
        return None
    table, summary = found
    source.summary.restore(summary)
    logger.info(f"{source.key}: using the rows that were prepared before, in {_entry(key)}.")
    return table


def find_or_build(
    key: str, source: DataSource, build: Callable[[], Built], is_current: Callable[[], bool]
) -> Built | Table:
    """Return the cached table, or else call `build` and cache its result.

    The result is cached only if it is a `Table`, and if `is_current` says that its inputs did not change during the
    build.
    """
    if not _most_bytes():
        return build()
    if (table := find(key, source)) is not None:
        return table
    entry = _entry(key)
    with contextlib.ExitStack() as held:
        _take_turn(entry, source, held)
        if (table := find(key, source)) is not None:
            return table
        with contextlib.suppress(OSError):
            entry.unlink()  # `find` refused this entry, so if it exists it is damaged.
        records = build()
        if not isinstance(records, Table) or not is_current():
            return records
        try:
            _write(entry, records, source.summary)
        except OSError as error:
            logger.warning(
                f"{source.key}: the prepared rows cannot be kept in {entry.parent}, so each process and each start "
                f"prepares them again: {error.strerror or error}. XDG_CACHE_HOME names another place."
            )
            return records
    # Return the mapped entry and not the scratch table, so that all ranks share one copy in memory.
    return found[0] if (found := _read(entry)) else records


def find_numbers(key: str) -> np.ndarray | None:
    """Return the float32 vector that `keep_numbers` stored under `key`."""
    found = _read(_entry(key)) if _most_bytes() else None
    return None if found is None else found[0].columns[_NUMBERS].values.view("<f4")


def keep_numbers(key: str, numbers: np.ndarray) -> None:
    """Store numbers that were computed from prepared rows. They are evicted as rows are. This may raise an OSError."""
    if _most_bytes() and find_numbers(key) is None:
        _entry(key).unlink(missing_ok=True)  # If it exists, it is damaged.
        bits = np.ascontiguousarray(numbers, "<f4").reshape(-1).view("<i4")
        _write(_entry(key), Table({_NUMBERS: Ragged(np.array([len(bits)]), bits)}), Summary())


def _entry(key: str) -> Path:
    return cache_folder() / "rows" / f"{key}.rows"


def _most_bytes() -> int:
    text = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GIB)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 2**30)
    raise InputError(f"{SIZE_VARIABLE}: it should be a number of GiB, or 0 for no cache, not '{text}'.")


def _make_private(folder: Path) -> None:
    """Make the folder readable by its owner alone, because it holds the user's data.

    This fails if someone else owns it.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)


def _take_turn(entry: Path, source: DataSource, held: contextlib.ExitStack) -> None:
    """Take the build lock, or wait until the process that has it is done.

    Where locks do not work, every process builds.
    """
    with contextlib.suppress(OSError, NotImplementedError):
        _make_private(entry.parent)
        lock = FileLock(entry.with_suffix(".lock"))
        try:
            held.enter_context(lock.acquire(blocking=False))
        except Timeout:
            logger.info(f"{source.key}: waiting for another process, which is preparing the same data.")
            # The lock is released at once. If the builder left no entry, the processes that waited then build in
            # parallel.
            with locked(entry.with_suffix(".lock")):
                pass


def _share(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # Some file systems have no locks.
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def _read(entry: Path) -> tuple[Table, Summary] | None:
    try:
        with entry.open("rb") as file:
            # The mapping keeps the file open, and so keeps the lock.
            _share(file.fileno())
            stored = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        body, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if xxhash.xxh3_128_digest(body) != checksum:
            return None
        index_size = int.from_bytes(body[-_SIZE_BYTES:], "little")
        index = json.loads(bytes(body[-_SIZE_BYTES - index_size : -_SIZE_BYTES]))
        summary = Summary.model_validate(index["summary"])
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    columns = {
        name: Ragged(*(np.frombuffer(stored, "<i4", count, offset) for count, offset in arrays))
        for name, arrays in index["columns"].items()
    }
    return Table(columns), summary


def _parts(table: Table, summary: Summary) -> Iterator[bytes | memoryview]:
    columns: dict[str, list[tuple[int, int]]] = {name: [] for name in table.columns}
    offset = 0
    for name, column in table.columns.items():
        for array in column:
            columns[name].append((len(array), offset))
            offset += 4 * len(array)
            yield np.ascontiguousarray(array, "<i4").data
    index = json.dumps({"columns": columns, "summary": summary.model_dump()}).encode()
    yield index + len(index).to_bytes(_SIZE_BYTES, "little")


def _write(entry: Path, table: Table, summary: Summary) -> None:
    _make_private(entry.parent)
    size = sum(4 * len(array) for column in table.columns.values() for array in column)
    _evict(entry.parent, _most_bytes() - size)
    # Filling the disk, even for a moment, could make another run's checkpoint fail.
    if shutil.disk_usage(entry.parent).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    descriptor, partial = tempfile.mkstemp(".partial", dir=entry.parent)
    try:
        with open(descriptor, "wb") as file:
            _share(descriptor)
            checksum = xxhash.xxh3_128()
            for part in _parts(table, summary):
                checksum.update(part)
                file.write(part)
            file.write(checksum.digest())
            file.flush()
            # On a network file system, replacing another builder's entry would break the runs that have mapped it.
            if not entry.exists():
                os.replace(partial, entry)
    finally:
        Path(partial).unlink(missing_ok=True)


def _evict(folder: Path, room: int) -> None:
    """Delete partial files, long-unused entries, and then the least recently used until the rest fit in `room`."""
    for partial in folder.glob("*.partial"):
        _remove_unless_held(partial)
    statuses = {}
    for path in (*folder.glob("*.rows"), *folder.glob("*.lock")):
        with contextlib.suppress(OSError):
            statuses[path] = path.stat()
    total = sum(status.st_size for status in statuses.values())
    for path, status in sorted(statuses.items(), key=lambda item: item[1].st_mtime_ns):
        is_old = time.time() - status.st_mtime > _MAX_SECONDS_UNUSED
        if (is_old or (total > room and path.suffix == ".rows")) and _remove_unless_held(path):
            total -= status.st_size


def _remove_unless_held(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Where there are no locks at all, the cache must still be bounded.
                if isinstance(error, BlockingIOError | PermissionError):
                    return False
            path.unlink()
    except OSError:
        return False
    return True
