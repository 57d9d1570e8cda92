"""Reading an .xlsx file's cells as text, through openpyxl.

openpyxl's public readers cannot tell a formula that was never calculated from an empty cell. They also read the date
formats of Chinese Excel as plain numbers, and undo only some of the escapes in text. So this module, and no other,
subclasses two of its internal classes.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils.cell import get_column_letter, range_boundaries
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from mindtrain.data.fields import BadRecord
from mindtrain.data.files.cell_formats import shown
from mindtrain.errors import InputError
from mindtrain.limits import WORKBOOK_BYTES, WORKBOOK_COMPRESSION

_CELL_CHARACTERS = 32_767
_BYTES_NEVER_A_BOMB = 2**23
# A file gives only the numbers of these formats. The short dates follow the computer's settings, so they are ISO here.
_FORMATS = BUILTIN_FORMATS | {
    14: "yyyy-mm-dd",
    22: "yyyy-mm-dd h:mm",
    31: "yyyy年m月d日",
    32: "h时mm分",
    33: "h时mm分ss秒",
    57: "yyyy年m月",
    58: "m月d日",
}


def cell_name(row: int, column: int) -> str:
    return f"{get_column_letter(column)}{row}"


@dataclass
class Sheet:
    """Rows and columns count from 1. Only cells that hold something are kept."""

    rows: dict[int, dict[int, str]] = field(default_factory=dict)
    problems: dict[tuple[int, int], str] = field(default_factory=dict)
    """Why each unreadable cell is so, by row and column. These are errors only outside the title rows."""
    hidden_rows: list[int] = field(default_factory=list)
    merged: list[tuple[int, int, int, int]] = field(default_factory=list)
    """The left, top, right and bottom of each merged range."""


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                for _, node in iterparse(source):
                    if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(Text.from_tree(node).content)
                        node.clear()


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> dict[str, Any]:
        return super().parse_cell(element) | {"is_formula": element.find(FORMULA_TAG) is not None}


class Workbook:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        with self._reading():
            self._check_archive(file)
            # Given a file rather than a name, openpyxl does not insist on a suffix.
            self._reader: Any = _Reader(file, read_only=True, data_only=True, keep_links=False)
            self._reader.read()
            self._book = self._reader.wb
            settings = self._reader.archive.read(self._reader.parser.workbook_part_name)
        self._awaits_calculation = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))
        self.names: list[str] = [sheet.title for sheet in self._book.worksheets]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn any failure into an InputError, because openpyxl has no exception class of its own.

        Its warnings are hidden. They are about parts that hold no data, such as a missing style.
        """
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except InputError:
            raise
        except Exception as error:
            reason = str(error.__cause__ or error).partition("\n")[0]
            raise InputError(f"{self.path} is a damaged or incomplete workbook or zip archive: {reason}") from None

    def _check_archive(self, file: IO[bytes]) -> None:
        """Refuse a zip bomb, or an archive that is no workbook.

        The stated sizes can be trusted, because zipfile never unpacks more.
        """
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
        if not any(re.fullmatch(r"xl/workbook\d*\.xml", member.filename) for member in members):
            raise InputError(
                f"{self.path} is a zip archive, but not an .xlsx workbook. Unpack it, or save it as .xlsx."
            )
        size, packed = sum(member.file_size for member in members), self.path.stat().st_size
        if size > (limit := min(WORKBOOK_BYTES, max(_BYTES_NEVER_A_BOMB, packed * WORKBOOK_COMPRESSION))):
            raise InputError(
                f"{self.path} unpacks to {size:,} bytes, above the limit of {limit:,} for a workbook of its size. "
                "Save it as CSV."
            )

    def shows_data(self, name: str) -> bool:
        if self._book[name].sheet_state != "visible":
            return False
        with self._parsing(name) as parser:
            return any(cell["is_formula"] or _holds_value(cell) for _, cells in parser.parse() for cell in cells)

    @contextmanager
    def _parsing(self, name: str) -> Iterator[_Parser]:
        with self._reading(), self._book[name]._get_source() as source:
            yield _Parser(source, self._reader.shared_strings, data_only=True)

    def sheet(self, name: str) -> Sheet:
        """Read a whole sheet, since its merged ranges are listed after its last row."""
        sheet = Sheet()
        with self._parsing(name) as parser:
            for number, cells in parser.parse():
                for cell in cells:
                    try:
                        text = self._text(cell)
                    except BadRecord as problem:
                        text, sheet.problems[number, cell["column"]] = "?", str(problem)
                    if text:
                        sheet.rows.setdefault(number, {})[cell["column"]] = text
                if parser.row_dimensions.pop(str(number), {}).get("hidden") in ("1", "true"):
                    sheet.hidden_rows.append(number)
            for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
                left, top, right, bottom = range_boundaries(merged.ref)
                sheet.merged.append((left, top, right, bottom))
        return sheet

    def _text(self, cell: dict[str, Any]) -> str:
        value, kind = cell["value"], cell["data_type"]
        # Programs that write a formula without calculating it leave no result, or 0.
        is_stand_in = (value is None and kind != "str") or (value == 0 and kind == "n" and self._awaits_calculation)
        if cell["is_formula"] and is_stand_in:
            raise BadRecord("its formula has no saved result. Open the workbook in Excel and save it, or enter text")
        if kind == "e":
            raise BadRecord(f"it holds the error {value}. If text starts with =, + or -, put ' before it")
        if value is None or isinstance(value, str):
            return _unescaped(value or "")
        if isinstance(value, bool):
            return str(value).upper()
        number = to_excel(value, self._book.epoch) if kind == "d" else value
        return shown(number, self._format(cell["style_id"] or 0), self._book.epoch)

    def _format(self, style: int) -> str:
        number = self._book._cell_styles[style].numFmtId
        if number >= BUILTIN_FORMATS_MAX_SIZE:
            return self._book._number_formats[number - BUILTIN_FORMATS_MAX_SIZE]
        if number not in _FORMATS:
            raise BadRecord("its format depends on the computer's language. Enter what it should say as text")
        return _FORMATS[number]


def _holds_value(cell: dict[str, Any]) -> bool:
    return cell["value"] is not None and bool(str(cell["value"]).strip())


def _unescaped(stored: str) -> str:
    text = unescape(stored)
    units = text.encode("utf-16-le", "surrogatepass")
    if _CELL_CHARACTERS in (len(text), len(units) // 2):
        raise BadRecord(
            f"it has exactly {_CELL_CHARACTERS:,} characters, the most that Excel keeps, so it was probably cut short. "
            "Keep such records in JSON lines"
        )
    # An emoji may be escaped as two halves. Line ends become newlines, as they do in a CSV file.
    return units.decode("utf-16-le", "surrogatepass").replace("\r\n", "\n").replace("\r", "\n")
