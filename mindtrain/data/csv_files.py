"""CSV as spreadsheets save it. Cells stay text, so `007` and `1.50` reach the model as they were typed."""

import ast
import csv
import itertools
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from mindtrain.errors import InputError
from mindtrain.limits import RECORD_CHARACTERS
from mindtrain.text_files import TextFile

logger = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_STATES_DELIMITER = re.compile(r"sep=.\n", re.IGNORECASE)  # how Excel is told
_CHARACTERS_BEFORE_HEADER = 2048
_TEXT_COLUMNS = {"instruction", "input", "output", "system", "prompt", "pos_resp", "neg_resp", "chosen", "rejected"}
_LIST_COLUMNS = {
    "messages", "conversations", "history", "input_ids", "labels", "loss_mask", "attention_mask", "position_ids",
}  # fmt: skip
_KNOWN_COLUMNS = _TEXT_COLUMNS | _LIST_COLUMNS | {"text"}


def csv_rows(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row by the header's names, with the line on which it starts. An empty cell is None."""
    rows = _Rows(file)
    names = [name.lower() if name.lower() in _KNOWN_COLUMNS else name for name in map(str.strip, next(rows, []))]
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise rows.refusal(f"the header has two columns called '{repeated}'")
    header_line = rows.line
    for cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise rows.refusal(
                f"it has {len(cells)} cells, but the header on line {header_line} has {len(names)}. "
                f"The header must come first, and a cell that holds {rows.delimiter!r} needs quotes"
            )
        cells += [""] * (len(names) - len(cells))
        yield rows.line, {name: _value(name, cell, rows) for name, cell in zip(names, cells) if name}


def _value(name: str, cell: str, rows: "_Rows") -> Any:
    if not cell or name not in _LIST_COLUMNS:
        return cell or None
    for read in (json.loads, ast.literal_eval):  # pandas writes a list as Python prints it
        try:
            return read(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise rows.refusal(f"'{name}' should hold a JSON list, not {cell[:60]!r}")


def _lines_before_header(lines: list[str]) -> int:
    """A title is passed over only where a later line plainly is the header."""
    known = [
        len({cell.strip(' "\n').lower() for cell in re.split(f"[{_DELIMITERS}]", line)} & _KNOWN_COLUMNS)
        for line in lines
    ]
    filled = [number for number, line in enumerate(lines) if line.strip() and not _STATES_DELIMITER.fullmatch(line)]
    if not filled:
        return len(lines)
    return filled[0] if known[filled[0]] else next((number for number in filled if known[number] > 1), filled[0])


class _Rows:
    """The rows that are not blank."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.line, self._size = file, 1, 0
        start: list[str] = []
        while self._size < _CHARACTERS_BEFORE_HEADER and (text := self._read_line()):
            start.append(text)
        skipped = _lines_before_header(start)
        header = start[skipped] if skipped < len(start) else ""
        stated = [line[4] for line in start[:skipped] if _STATES_DELIMITER.fullmatch(line)]
        self.delimiter = stated[0] if stated else max(_DELIMITERS, key=header.count)
        self._check_titles(start[:skipped], header)
        csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
        self._skipped = skipped
        self._reader = csv.reader(
            itertools.chain(start[skipped:], iter(self._read_line, "")),
            delimiter=self.delimiter,
            # Only a file that spaces its header spaces its cells. In any other, a leading space is text.
            skipinitialspace=header.count(f"{self.delimiter} ") == header.count(self.delimiter) > 0,
            strict=True,
        )

    def _check_titles(self, lines: list[str], header: str) -> None:
        """A line with a cell for every column may be a record, or the real header, so it is not passed over."""
        titles = {number: line for number, line in enumerate(lines, 1) if not _STATES_DELIMITER.fullmatch(line)}
        for number, line in titles.items():
            if sum(bool(cell.strip()) for cell in line.split(self.delimiter)) > header.count(self.delimiter):
                self.line = number
                raise self.refusal(
                    f"it fills every column, but line {len(lines) + 1} looks like the header. Put the header first"
                )
        if any(map(str.strip, titles.values())):
            logger.info(f"{self.file.path}: the header is on line {len(lines) + 1}, under a title.")

    def _read_line(self) -> str:
        line, text = self.file.line, self.file.readline(RECORD_CHARACTERS + 1)
        self._size += len(text)
        if self._size > RECORD_CHARACTERS:
            self.line = line if len(text) > RECORD_CHARACTERS else self.line
            raise self.refusal(f"the record is longer than the limit of {RECORD_CHARACTERS:,} characters")
        return text

    def __iter__(self) -> "_Rows":
        return self

    def __next__(self) -> list[str]:
        while True:
            self.line, self._size = self._skipped + self._reader.line_num + 1, 0
            try:
                cells = next(self._reader)
            except csv.Error as error:
                raise self.refusal(f"not valid CSV: {error}. Inside quotes, a quote is written twice") from None
            if any(cell.strip() for cell in cells):
                return cells

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.file.path}, line {self.line}: {problem}.")
