"""Writing MindRecord files in constant memory, into a folder that appears only once it is whole."""

import errno
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain.errors import InputError, MindtrainError

Row = dict[str, Any]
BYTES_A_FILE = 2**30
_BYTES_PER_WRITE = 2**20
_BYTES_PER_ROW = 64  # The writer stores this much for each row, besides its values.
_INDEX_BYTES_PER_ROW = 128
_SMALLEST_PAGE = 2**15


def check_is_new(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists and is not empty. Write to a new folder.")
    if re.search("[\udc80-\udcff]", str(target.resolve())):
        raise InputError(f"MindRecord needs a UTF-8 path, and {target.resolve()} is not one here. Set PYTHONUTF8=1.")


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a draft folder, which becomes `target` if the block ends well, and is removed if not."""
    check_is_new(target)
    target = target.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent)
    except OSError as error:
        raise InputError(f"Cannot create {target}: {error.strerror}.") from None
    with scratch:
        try:
            (draft := Path(scratch.name) / "draft").mkdir()
            yield draft
            draft.replace(target)
        except OSError as error:
            raise MindtrainError(f"Cannot write {target}: {error.strerror or error}.") from None


def write_mindrecords(
    folder: Path, stem: str, schema: dict[str, Any], rows: Iterable[Row], bytes_a_file: int = BYTES_A_FILE
) -> int:
    """Write STEM-00000.mindrecord and so on, and return the number of rows. No rows make no file."""
    chunks, count = _chunks(rows, min(_BYTES_PER_WRITE, bytes_a_file)), 0
    for number, first in enumerate(chunks):
        path = folder / f"{stem}-{number:05d}.mindrecord"
        later = itertools.islice(chunks, max(0, bytes_a_file // _BYTES_PER_WRITE - 1))
        try:
            count += _write_file(path, schema, first, later)
        except RuntimeError as error:
            reason = next((line for line in str(error).splitlines() if "Failed" in line), "")
            raise OSError(f"MindSpore could not write {path.name}; the disk may be full. {reason}".strip()) from error
        # MindSpore makes them private, which would lock out a job that runs as another user.
        for file in (path, Path(f"{path}.db")):
            file.chmod(folder.stat().st_mode & 0o666)
    return count


def _size(row: Row) -> int:
    return _BYTES_PER_ROW + sum(np.asarray(values).nbytes for values in row.values())


def _chunks(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    room = size
    for row in rows:
        chunk.append(row)
        if (room := room - _size(row)) <= 0:
            yield chunk
            chunk, room = [], size
    if chunk:
        yield chunk


def _write_file(path: Path, schema: dict[str, Any], first: list[Row], later: Iterator[list[Row]]) -> int:
    from mindspore.mindrecord import FileWriter

    writer, count = FileWriter(str(path)), 0
    # The default header and page would make the smallest file 48 MiB.
    page = max(_SMALLEST_PAGE, 2 << sum(map(_size, first)).bit_length())
    writer.set_page_size(page)
    writer.set_header_size(page // 2)
    writer.add_schema(schema)
    for chunk in itertools.chain([first], later):
        given = len(chunk)
        _require_room(path, 3 * page)
        writer.write_raw_data(chunk)
        if len(chunk) < given:  # The writer removes invalid rows from the list, and raises no error.
            raise TypeError(f"{given - len(chunk)} row(s) do not match the schema {schema}.")
        count += given
    _require_room(path, page + _INDEX_BYTES_PER_ROW * count)
    writer.commit()
    return count


def _require_room(path: Path, more: int) -> None:
    """MindSpore crashes when a write fails. Reserving the room first turns a full disk or quota into an OSError."""
    with tempfile.TemporaryFile(dir=path.parent) as probe:
        try:
            os.posix_fallocate(probe.fileno(), path.stat().st_size if path.exists() else 0, more)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
