"""Detecting a file's format, and reading its records: JSON, JSON lines, CSV, a workbook or Parquet.

Values keep the form in which they were written, so `1.50` does not become `1.5`.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mindtrain.data import fields
from mindtrain.data.files.column_names import Numbered, each_renamed, require_columns
from mindtrain.data.files.csv_files import csv_records
from mindtrain.data.files.file_options import FileOptions, folded
from mindtrain.data.files.json_files import as_json_would_hold, json_objects
from mindtrain.data.files.library_values import without_filled_nulls
from mindtrain.errors import InputError
from mindtrain.limits import RECORD_CHARACTERS
from mindtrain.text_files import ZIP, open_text

_NO_LINE = 0
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx"}
_CHARACTERS_JUDGED = 2048
_PARQUET = b"PAR1"
_PARQUET_ROWS_PER_READ = 64
_BYTES_PER_CHARACTER = 4
# A table's title may start with a bracket too, as in "[Draft] Answers".
_STARTS_AS_JSON = re.compile(r"""\s*(\{|\[\s*([{\["\]]|$))""")


def _starts_with(path: Path, magic: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(magic)) == magic
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def is_parquet(path: Path) -> bool:
    return _starts_with(path, _PARQUET)


def is_workbook(path: Path) -> bool:
    """Any zip archive counts. One that is not a workbook is refused when it is read."""
    return _starts_with(path, ZIP)


def _suffixes(path: Path) -> set[str]:
    """Return the last two suffixes, because the last may be `.gz`."""
    return set(map(str.lower, path.suffixes[-2:]))


def has_record_format(path: Path, options: FileOptions) -> bool:
    """Whether a file's name or first bytes say that it holds records, and not plain text.

    This suits a corpus, whose records may have any fields, and whose prose may look like a table's header.
    """
    if (_JSON_SUFFIXES | _TABLE_SUFFIXES) & _suffixes(path) or is_parquet(path) or is_workbook(path):
        return True
    with open_text(path, options) as file:
        return "".join(file.read(256).split()).startswith(('{"', '[{"'))


def names_known_fields(path: Path, options: FileOptions) -> bool:
    """Whether a text file starts with JSON records, or with a table's header, whose fields are ones that we read.

    This suits a file of prompts. A prompt may itself be JSON, but records that were read as one prompt a line would
    show the model their answers.
    """
    with open_text(path, options) as file:
        start = file.read(_CHARACTERS_JUDGED)
    known = fields.KNOWN | set(map(folded, options.columns.values()))
    if start.lstrip().startswith(("{", "[")) and known & set(map(folded, re.findall(r'[{,]\s*"([^"]+)"\s*:', start))):
        return True
    rows = ({folded(cell.strip('" ')) for cell in re.split(r"[\t,;|]", line)} for line in start.splitlines())
    return any(len(cells & known) > 1 and len(cells - known) <= len(cells & known) for cells in rows)


def numbered_records(path: Path, options: FileOptions | None = None) -> Numbered:
    """Yield a file's records, each with its line or row if the format has them. The content decides the format."""
    options = options or FileOptions()
    if is_workbook(path):
        from mindtrain.data.files.workbooks import workbook_records

        yield from workbook_records(path, options)
    elif is_parquet(path):
        yield from _by_field(lambda: ((_NO_LINE, record) for record in _parquet_rows(path)), path, options)
    elif _is_json(path, options):
        yield from _by_field(lambda: _json_objects(path, options), path, options)
    else:
        with open_text(path, options) as file:
            yield from csv_records(file, options)


def _is_json(path: Path, options: FileOptions) -> bool:
    if _JSON_SUFFIXES & _suffixes(path):
        return True
    with open_text(path, options) as file:
        return bool(_STARTS_AS_JSON.match(file.read(1024)))


def _json_objects(path: Path, options: FileOptions) -> Numbered:
    with open_text(path, options) as file:
        yield from json_objects(file)


def _by_field(read: Callable[[], Numbered], path: Path, options: FileOptions) -> Numbered:
    """Apply `columns`.

    A mistyped column name is refused first, or the error would blame the first record for lacking a field.
    """
    require_columns((record for _, record in read()), options, path)
    return each_renamed(read(), options) if options.columns else read()


def json_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's records, for a caller that walks them once."""
    return (record for _, record in numbered_records(path))


def place(path: Path, line: int, number: int) -> str:
    unit = "row" if path.suffix.lower() in (".xlsx", ".xlsm") else "line"
    return f"{path}, record {number}" if line == _NO_LINE else f"{path}, {unit} {line}, record {number}"


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20) as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > max(group.num_rows, 1) * RECORD_CHARACTERS * _BYTES_PER_CHARACTER:
                    raise InputError(f"{path}: a record is longer than the limit of {RECORD_CHARACTERS:,} characters.")
            for batch in file.iter_batches(_PARQUET_ROWS_PER_READ, use_threads=False):
                for record in map(as_json_would_hold, batch.to_pylist()):
                    yield {name: without_filled_nulls(value) for name, value in record.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged or incomplete Parquet file: {error}") from None
