"""Sampling a few thousand records for `check`, and estimating their share of the data without reading it all."""

import gzip
import itertools
import json
import zlib
from pathlib import Path
from typing import NamedTuple

from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.file_records import FileRecords
from mindtrain.data.files.record_files import is_parquet, is_workbook, numbered_records
from mindtrain.data.files.spread_lines import spread_sample
from mindtrain.data.source import DataSource, Records, is_streamed
from mindtrain.data.table_methods import TableMethod
from mindtrain.text_files import GZIP

_BYTES_SCANNED = 2**28
_BYTES_PER_READ = 2**20
_MIN_RECORDS = 50


class Sampled(NamedTuple):
    records: Records
    share: float


def sample_of(records: Records, source: DataSource, may_spread: bool) -> Sampled | None:
    """Return None if there are no more than `source.sample_size` records."""
    size = source.sample_size
    assert size
    # Reading any part of a workbook parses all of it, so its records are simply counted.
    if isinstance(records, FileRecords) and is_streamed(records) and not any(map(is_workbook, records.files)):
        if next(itertools.islice(records, size, None), None) is None:
            return None
        if may_spread and records.limit is None and (spread := spread_sample(records, size)):
            return Sampled(*spread)
        total = min(max(_estimated_total(records, size), size + 1), records.limit or float("inf"))
    elif (total := len(records)) <= size:
        return None
    return Sampled(TableMethod("take", {"n": size}, source.key, source)(records), size / total)


def _estimated_total(records: FileRecords, size: int) -> float:
    """Estimate the number of records.

    The reading budget is divided among the files, so that many take no longer than one.
    """
    files = records.files
    parsed, scanned = max(size // len(files), _MIN_RECORDS), max(_BYTES_SCANNED // len(files), _BYTES_PER_READ)
    return sum(_estimated_count(file, records.options, parsed, scanned) for file in files)


def _estimated_count(file: Path, options: FileOptions | None, parsed: int, scanned: int) -> float:
    """Estimate a file's records from its count of line ends or braces, and how many the first few records have."""
    walk = numbered_records(file, options)
    head = list(itertools.islice(walk, parsed + 1))
    if len(head) <= parsed:
        return len(head)
    if is_parquet(file):
        import pyarrow.parquet

        return pyarrow.parquet.read_metadata(file).num_rows
    marks, taken = [b"\n", b"\r"], head[-1][0] - head[0][0]
    if taken < parsed:
        marks, taken = [b"{"], sum(json.dumps(record).count("{") for _, record in head[:-1])
    # In GBK and its like, a brace's byte may be half of another character.
    is_countable = marks != [b"{"] or not (options and options.encoding)
    if is_countable and (found := _estimated_marks(file, marks, scanned)):
        return found * parsed / taken
    return len(head) + sum(1 for _ in walk)


def _estimated_marks(file: Path, marks: list[bytes], scanned: int) -> float | None:
    """Count the commonest of `marks`. Return None for a workbook or UTF-16, where a byte is not a character."""
    counts = dict.fromkeys(marks, 0)
    try:
        with file.open("rb") as raw:
            stream = gzip.open(raw) if raw.peek(len(GZIP)).startswith(GZIP) else raw  # noqa: SIM115
            while scanned > 0 and (part := stream.read(_BYTES_PER_READ)):
                if b"\0" in part:
                    return None
                scanned -= len(part)
                counts = {mark: count + part.count(mark) for mark, count in counts.items()}
            return max(counts.values()) * file.stat().st_size / raw.tell()
    except (OSError, EOFError, zlib.error):
        # Reading the records will say what is wrong with the file.
        return None
