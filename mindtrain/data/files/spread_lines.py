"""Sampling JSON lines from evenly spaced byte ranges of the files. The first range begins at their very start.

A line belongs to the range in which it starts, so a long line is no likelier to be sampled than a short one.
"""

import codecs
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from mindtrain.data.files.file_records import FileRecords
from mindtrain.data.files.record_files import numbered_records, place
from mindtrain.data.source import Record
from mindtrain.data.tables import scratch_folder
from mindtrain.errors import InputError
from mindtrain.limits import RECORD_CHARACTERS

_STRETCHES = 25
_LINES_MEASURED = 20
_LONGEST_LINE = 4 * RECORD_CHARACTERS


class _Line(NamedTuple):
    file: Path
    offset: int
    text: bytes


class SpreadRecords:
    def __init__(self, records: list[Record], places: list[tuple[Path, int]]) -> None:
        self._records, self._places = records, places

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        return self._records[index]

    def origin(self, index: int) -> str:
        """Say where a record is, for an error message.

        Its line number is counted only now, because that takes a pass.
        """
        (path, offset), line, number = self._places[index], 1, 1
        with path.open("rb") as file:
            for text in _texts(file):
                if (offset := offset - len(text)) < 0:
                    break
                line, number = line + 1, number + bool(_bare(text))
        return place(path, line, number)


def spread_sample(records: FileRecords, size: int) -> tuple[SpreadRecords, float] | None:
    """Return about `size` records and their share of the bytes, or None unless the files hold an object a line."""
    sizes = [(file, stamp.size) for file, stamp in zip(records.files, records.stamps)]
    if not all(_is_an_object(line) for each in sizes for line in itertools.islice(_lines([each], 0, each[1]), 2)):
        return None
    total = sum(size for _, size in sizes)
    starts = [total * number // _STRETCHES for number in range(_STRETCHES)]
    measured = [
        [len(line.text) for line in itertools.islice(_lines(sizes, at, total), _LINES_MEASURED)] for at in starts
    ]
    lines_a_byte = sum(len(lengths) / sum(lengths) for lengths in measured if lengths)
    width = round(size / lines_a_byte) + 1
    stretches = ((start, min(start + width, following)) for start, following in zip(starts, [*starts[1:], total]))
    lines = [line for start, stop in stretches for line in _lines(sizes, start, stop)]
    if (found := _parsed(lines, records)) is None:
        # If a line is at fault, reading in order names it.
        for _ in records:
            pass
        return None
    places = [(line.file, line.offset) for line in lines]
    return SpreadRecords(found, places), sum(len(line.text) for line in lines) / total


def _parsed(lines: list[_Line], records: FileRecords) -> list[Record] | None:
    """Parse the lines with the reader of whole files, so that a sample is read exactly as the full data would be."""
    if not all(map(_is_an_object, lines)):
        return None
    copy = scratch_folder() / "sample.jsonl"
    copy.write_bytes(b"\n".join(_bare(line.text) for line in lines))
    try:
        found = list(numbered_records(copy, records.options))
    except InputError:
        return None
    finally:
        copy.unlink()
    return [record for _, record in found] if [line for line, _ in found] == list(range(1, len(lines) + 1)) else None


def _texts(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.readline(_LONGEST_LINE), b"")


def _bare(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _is_an_object(line: _Line) -> bool:
    text = _bare(line.text)
    return text.startswith(b"{") and text.endswith(b"}") and b"\r" not in text


def _lines(sizes: list[tuple[Path, int]], start: int, stop: int) -> Iterator[_Line]:
    """Yield the lines that start between these bytes of the files, taken end to end. Blank ones are left out."""
    for path, size in sizes:
        if start < size and stop > 0:
            try:
                with path.open("rb") as file:
                    if start > 0:
                        file.seek(start - 1)
                        file.readline(_LONGEST_LINE)
                    while (offset := file.tell()) < stop and (text := file.readline(_LONGEST_LINE)):
                        if _bare(text):
                            yield _Line(path, offset, text)
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}.") from None
        start, stop = start - size, stop - size
