"""Files of records as people save them: JSON, JSON lines, CSV and Parquet. Values stay as written."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindtrain.data.csv_files import csv_rows
from mindtrain.data.file_options import FileOptions
from mindtrain.data.json_files import as_json_would_hold, json_objects
from mindtrain.errors import InputError
from mindtrain.limits import RECORD_CHARACTERS
from mindtrain.text_files import open_text

_NO_LINE = 0
_PARQUET = b"PAR1"
_PARQUET_ROWS_A_READ = 64
_BYTES_A_CHARACTER = 4


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_PARQUET)) == _PARQUET
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def numbered_records(path: Path, options: FileOptions | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield a file's records, each with its line if the format has lines. The content decides the format."""
    if is_parquet(path):
        yield from ((_NO_LINE, record) for record in _parquet_rows(path))
        return
    with open_text(path) as file:
        starts_as_json = file.read(1024).lstrip().startswith(("{", "["))
    is_json = starts_as_json or {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes[-2:]))
    with open_text(path) as file:
        yield from json_objects(file) if is_json else csv_rows(file)


def json_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's records, for a caller that walks them once."""
    return (record for _, record in numbered_records(path))


def place(path: Path, line: int, number: int) -> str:
    return f"{path}, record {number}" if line == _NO_LINE else f"{path}, line {line}, record {number}"


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20) as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > max(group.num_rows, 1) * RECORD_CHARACTERS * _BYTES_A_CHARACTER:
                    raise InputError(f"{path}: a record is longer than the limit of {RECORD_CHARACTERS:,} characters.")
            for batch in file.iter_batches(_PARQUET_ROWS_A_READ, use_threads=False):
                yield from map(as_json_would_hold, batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged or incomplete Parquet file: {error}") from None
