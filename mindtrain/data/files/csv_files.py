"""Reading CSV as spreadsheets save it. Cells stay text, so `007` and `1.50` reach the model as they were typed."""

import csv
import itertools
import re
from collections.abc import Iterator

from mindtrain.data.files.column_names import Numbered
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.table_rows import Cells, Table, filled
from mindtrain.limits import RECORD_CHARACTERS
from mindtrain.text_files import TextFile

_DELIMITERS = ",\t;|"
_STATES_DELIMITER = re.compile(r"sep=.\n", re.IGNORECASE)  # Such a line tells Excel the delimiter.
_CHARACTERS_BEFORE_HEADER = 2048


def csv_records(file: TextFile, options: FileOptions) -> Numbered:
    """Yield each row by the header's names, with the line on which it starts."""
    table = Table(str(file.path), "line", options)
    return table.records(_Rows(file, table).from_header())


def _rough_cells(line: str, delimiters: str) -> list[str]:
    """Split one line roughly, before the file's delimiter is known.

    Quoted text is kept in one piece, even if it has a comma.
    """
    cells = re.findall(f'(?: *"[^"]*"|[^{re.escape(delimiters)}])+', line[:_CHARACTERS_BEFORE_HEADER])
    return [cell.strip(' "\n') for cell in cells]


class _Rows:
    def __init__(self, file: TextFile, table: Table) -> None:
        self.file, self.table, self.line, self._size = file, table, 1, 0

    def from_header(self) -> Iterator[tuple[int, Cells]]:
        """Yield the header, and then the rows that are not blank."""
        start: list[str] = []
        lines: dict[int, str] = {}
        while (self._size < _CHARACTERS_BEFORE_HEADER or not lines) and (text := self._read_line()):
            start.append(text)
            if text.strip(f' "\n{_DELIMITERS}') and not _STATES_DELIMITER.fullmatch(text):
                lines[len(start)] = text
        if not lines:
            return
        first = self.table.find_header({number: _rough_cells(text, _DELIMITERS) for number, text in lines.items()})
        header = re.sub('"[^"]*"', "x", lines[first])
        stated = [text[4] for text in start[:first] if _STATES_DELIMITER.fullmatch(text)]
        delimiter = stated[0] if stated else max(_DELIMITERS, key=header.count)
        titles = {number: _rough_cells(text, delimiter) for number, text in lines.items() if number < first}
        self.table.check_titles(titles, _rough_cells(header, delimiter), first)
        csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
        reader = csv.reader(
            itertools.chain(start[first - 1 :], iter(self._read_line, "")),
            delimiter=delimiter,
            # A space after a delimiter is skipped only if the header has one after each. Otherwise it is part of the
            # cell.
            skipinitialspace=header.count(f"{delimiter} ") == header.count(delimiter) > 0,
            strict=True,
        )
        width = 0
        while True:
            self.line, self._size = first + reader.line_num, 0
            try:
                cells = next(reader, None)
            except csv.Error as error:
                problem = f"not valid CSV: {error}. Inside quotes, a quote is written twice"
                raise self.table.refusal(self.line, problem) from None
            if cells is None:
                return
            if filled(cells[(width := width or len(cells)) :]):
                raise self.table.refusal(
                    self.line,
                    f"it has {len(cells)} cells, but the header on line {first} has {width}. "
                    f"The header must come first, and a cell that holds {delimiter!r} needs quotes",
                )
            if any(map(str.strip, cells)):
                yield self.line, cells

    def _read_line(self) -> str:
        line, text = self.file.line, self.file.readline(RECORD_CHARACTERS + 1)
        self._size += len(text)
        if self._size > RECORD_CHARACTERS:
            problem = f"the record is longer than the limit of {RECORD_CHARACTERS:,} characters"
            raise self.table.refusal(line if len(text) > RECORD_CHARACTERS else self.line, problem)
        return text
