"""The records of an .xlsx workbook: which sheet holds them, and what its merged and hidden cells mean."""

import bisect
import itertools
from collections.abc import Iterator
from pathlib import Path

from mindtrain.data.files.column_names import Numbered
from mindtrain.data.files.file_options import FileOptions, folded
from mindtrain.data.files.table_rows import Cells, Table
from mindtrain.data.files.workbook_cells import Sheet, Workbook, cell_name
from mindtrain.errors import InputError, suggestion

_ROWS_BEFORE_HEADER = 32


def workbook_records(path: Path, options: FileOptions) -> Numbered:
    """Yield each row by the header's names, with its number in the sheet."""
    with path.open("rb") as file:
        book = Workbook(path, file)
        name = _chosen_sheet(book, options)
        sheet = book.sheet(name)
    table = Table(f"{path}, sheet '{name}'", "row", options)
    return table.records(_from_header(sheet, table))


def _chosen_sheet(book: Workbook, options: FileOptions) -> str:
    key = f"{options.prefix}sheet"
    if options.sheet:
        if options.sheet in book.names:
            return options.sheet
        if len(alike := [name for name in book.names if folded(name) == folded(options.sheet)]) != 1:
            advice = suggestion(options.sheet, book.names)
            raise InputError(f"{key}: {book.path} has no sheet '{options.sheet}'. {advice}".strip())
        return alike[0]
    if not (names := list(filter(book.shows_data, book.names))):
        raise InputError(f"{book.path} has no visible sheet with data.")
    if len(names) > 1:
        listed = ", ".join(f"'{name}'" for name in names)
        raise InputError(f"{key}: {book.path} has data in the sheets {listed}. Name the one to read.")
    return names[0]


def _from_header(sheet: Sheet, table: Table) -> Iterator[tuple[int, Cells]]:
    """Yield the header, and then the rows that are not blank."""
    rows = {number: row for number, row in sorted(sheet.rows.items()) if any(map(str.strip, row.values()))}
    if not rows:
        return
    start = {number: list(row.values()) for number, row in itertools.islice(rows.items(), _ROWS_BEFORE_HEADER)}
    first = table.find_header(start)
    table.check_titles({number: cells for number, cells in start.items() if number < first}, start[first], first)
    rows = {number: row for number, row in rows.items() if number >= first}
    for (number, column), problem in sheet.problems.items():
        if number in rows:
            raise InputError(f"{table.where}, cell {cell_name(number, column)}: {problem}.")
    if hidden := next((number for number in sheet.hidden_rows if number > first and number in rows), None):
        raise table.refusal(hidden, "it is hidden or filtered out, but holds data. Show such rows, or delete them")
    _fill_merged(sheet, rows, table)
    width = max(map(max, rows.values()))
    for number, row in rows.items():
        cells = [""] * (width if number == first else max(row))
        for column, text in row.items():
            cells[column - 1] = text
        yield number, cells


def _fill_merged(sheet: Sheet, rows: dict[int, dict[int, str]], table: Table) -> None:
    """Copy a cell that is merged down a column into each of its records.

    One that is merged across columns is refused as unclear.
    """
    numbers = list(rows)
    for left, top, right, bottom in sheet.merged:
        covered = numbers[bisect.bisect_left(numbers, top) : bisect.bisect_right(numbers, bottom)]
        if not covered or not (text := sheet.rows.get(top, {}).get(left)):
            continue
        spans_columns = any(left < column <= right for column in rows[numbers[0]])
        if spans_columns or (top <= numbers[0] and covered[-1] > numbers[0]):
            raise InputError(
                f"{table.where}, cells {cell_name(top, left)}:{cell_name(bottom, right)}: they are merged across "
                f"{'columns' if spans_columns else 'the header and a record'}. Unmerge them."
            )
        for number in covered:
            rows[number][left] = text
