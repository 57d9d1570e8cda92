"""Turning rows of text cells into records. CSV files and workbooks both use this, so that they are read alike."""

import ast
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mindtrain.data import fields
from mindtrain.data.fields import BadRecord
from mindtrain.data.files.column_names import Numbered, field_names, require_columns
from mindtrain.data.files.file_options import FIELD_NAMES, TOKEN_COLUMNS, FileOptions, folded
from mindtrain.data.files.json_files import as_json_would_hold, json_value
from mindtrain.errors import InputError

logger = logging.getLogger(__name__)

Cells = Sequence[str]

_STRUCTURED = frozenset((*fields.STRUCTURED, *TOKEN_COLUMNS))
_LOWERED = frozenset((
    "instruction", "input", "output", "system", "history", "messages", "conversations", "prompt", "text",
    *fields.CHOSEN, "neg_resp", "rejected", *TOKEN_COLUMNS,
))  # fmt: skip
"""These are put in lower case, because spreadsheets capitalise headers and a user's handler looks them up exactly."""
_MESSAGE_KEY = r"""["'](role|content|from|value|tool_calls)["']\s*:"""
_STARTS_AS_MESSAGES = re.compile(rf"\s*\[\s*\{{\s*{_MESSAGE_KEY}")
_NAMES_A_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE)
_TRUTH = {"true": True, "false": False}


def filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class Table:
    """`where` is the file or sheet, and `unit` is what its rows are called in a message."""

    def __init__(self, where: str, unit: str, options: FileOptions) -> None:
        self.where, self.unit, self.options = where, unit, options
        mapped = set(map(folded, (*options.columns.values(), *options.wanted)))
        self._known = FIELD_NAMES | mapped
        self._never_data = _STRUCTURED | mapped

    def refusal(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.where}, {self.unit} {number}: {problem}.")

    def find_header(self, rows: Mapping[int, Cells]) -> int:
        """Return the number of the header row.

        It is the first row, unless a later one clearly holds the fields' names.
        """
        named = {number: self._known & set(map(folded, cells)) for number, cells in rows.items()}
        first, widest = next(iter(rows)), 0
        # One of our names, alone in the first row, may be a title or the only column.
        if named[first] and (filled(rows[first]) > 1 or all(len(names) < 2 for names in named.values())):
            return first
        for number, names in named.items():
            if len(names) > 1 or (number > first and names and filled(rows[number]) > widest):
                return number
            if names & self._never_data and filled(rows[number]) == 1 and not named[first]:
                return number
            widest = max(widest, filled(rows[number]))
        return first

    def check_titles(self, titles: Mapping[int, Cells], header: Cells, header_number: int) -> None:
        """Check the rows above the header.

        One that fills every column is refused, because it may be a record or the real header.
        """
        for number, cells in titles.items():
            if filled(cells) >= filled(header) > 1:
                problem = f"it fills every column, but {self.unit} {header_number} looks like the header"
                raise self.refusal(number, f"{problem}. Put the header first")
        if titles:
            logger.info(f"{self.where}: the header is on {self.unit} {header_number}, under a title.")

    def records(self, rows: Iterator[tuple[int, Cells]]) -> Numbered:
        """Yield the records.

        The first of `rows` is the header, and no row is wider than it. An empty cell becomes None.
        """
        header_number, header = next(rows, (1, ()))
        header = [cell.replace("\ufeff", "").strip() for cell in header]
        counts = Counter(folded(name) if folded(name) in FIELD_NAMES else name for name in header if name)
        if repeated := next((name for name, count in counts.items() if count > 1), None):
            raise self.refusal(header_number, f"the header has two columns called '{repeated}'")
        require_columns([header], self.options, self.where)
        names = [folded(name) if folded(name) in _LOWERED else name for name in field_names(header, self.options)]
        columns = [(index, name, _reader(folded(name))) for index, name in enumerate(names) if name]
        # A first column with no name is the index that pandas writes.
        nameless = [index for index, name in enumerate(names) if index and not name]
        for number, cells in rows:
            cells = [*cells, *[""] * (len(names) - len(cells))]
            # Files that were joined repeat their header.
            if len(columns) > 1 and all(cell.lstrip("\ufeff").strip() == name for cell, name in zip(cells, header)):
                continue
            try:
                record = {name: read(name, cells[index]) if cells[index] else None for index, name, read in columns}
            except BadRecord as problem:
                raise self.refusal(number, str(problem)) from None
            yield number, record | {f"column {index + 1}": cells[index] for index in nameless if cells[index].strip()}


def _reader(name: str) -> Callable[[str, str], Any]:
    if name in _STRUCTURED:
        return _structure
    if name in fields.TEXT_OR_MESSAGES:
        return _text_or_messages
    if name in fields.LABEL:
        return lambda _, cell: _TRUTH.get(folded(cell), cell)
    return _path_or_paths if name in (*fields.IMAGES, *fields.OTHER_MEDIA) else lambda _, cell: cell


def _structure(name: str, cell: str) -> Any:
    if cell.isspace():
        return None
    try:
        return json_value(cell)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"in '{name}', {error}") from None
    try:
        # pandas writes a list as Python prints it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return as_json_would_hold({name: ast.literal_eval(cell.strip())})[name]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRecord(f"'{name}' should hold a JSON list or object, not {cell[:60]!r} ({reason})") from None


def _text_or_messages(name: str, cell: str) -> Any:
    if not cell.lstrip().startswith(("[", "{")) or not _NAMES_A_SPEAKER.search(cell):
        return cell
    try:
        value = _structure(name, cell)
    except BadRecord:
        # Malformed messages are an error, or the model would be trained on them as text, brackets included.
        if _STARTS_AS_MESSAGES.match(cell):
            raise
        return cell
    return value if all(map(_is_message, value if isinstance(value, list) else [value])) else cell


def _is_message(value: Any) -> bool:
    shapes = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return isinstance(value, dict) and any(keys <= value.keys() for keys in shapes)


def _path_or_paths(name: str, cell: str) -> Any:
    return _structure(name, cell) if re.match(r"""\s*\[\s*["'{\]]""", cell) else cell
