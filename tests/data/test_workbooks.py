"""A workbook gives what its cells show, or is refused by the cell's name. XlsxWriter writes them, as Excel would."""

import datetime
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter

from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.record_files import numbered_records, place
from mindtrain.errors import InputError

PATH = Path("a.xlsx")
MOMENT = datetime.datetime(2024, 3, 5, 14, 7, 9)


@contextmanager
def workbook(**settings):
    """A sheet whose one record lacks its answer, in B2."""
    with xlsxwriter.Workbook(PATH, settings) as book:
        sheet = book.add_worksheet("数据")
        sheet.write_row("A1", ["prompt", "completion"])
        sheet.write("A2", "Q")
        yield book, sheet


def answers(**options):
    return [record["completion"] for _, record in numbered_records(PATH, FileOptions("predict_", **options))]


def refused(message, **options):
    with pytest.raises(InputError, match=re.escape(message)):
        answers(**options)


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (42, "General", "42"),
        (100, "@", "100"),
        (0.1 + 0.2, "General", "0.3"),
        (-0.00001, "General", "-0.00001"),
        (13800138000, "General", "13800138000"),
        (1.5, "0.00", "1.50"),
        (2.675, "0.00_ ", "2.68"),
        (7, "000", "007"),
        (0.5, "#.##", ".5"),
        (0.07, "0%", "7%"),
        (-0.1234, "0.0%", "-12.3%"),
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (-1200, "#,##0_);[Red](#,##0)", "(1,200)"),
        (0, '_ * #,##0.00_ ;_ * -#,##0.00_ ;_ * "-"??_ ;_ @_ ', "-"),
        (9.9, "[$¥-804]#,##0.00", "¥9.90"),
        (3, '0" days"', "3 days"),
        (True, "General", "TRUE"),
        (MOMENT, 14, "2024-03-05"),
        (MOMENT, 31, "2024年3月5日"),
        (MOMENT, 58, "3月5日"),
        (MOMENT, "yyyy/m/d;@", "2024/3/5"),
        (MOMENT, "dd.mm.yy hh:mm:ss", "05.03.24 14:07:09"),
        (MOMENT, "d-mmm", "5-Mar"),
        (MOMENT.time(), "h:mm AM/PM", "2:07 PM"),
        ("007", "0.00", "007"),
        (" one\r\ntwo\x1b ", "General", " one\ntwo\x1b "),
        ("write _x000D_ or x005F_", "General", "write _x000D_ or x005F_"),
        ("#N/A", "General", "#N/A"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(value, code, text):
    with workbook() as (book, sheet):
        sheet.write("B2", value, book.add_format({"num_format": code}))
    assert answers() == [text]


def test_dates_from_1904_rich_text_and_inline_text():
    with workbook(date_1904=True, constant_memory=True) as (book, sheet):
        sheet.write("B2", MOMENT, book.add_format({"num_format": "yyyy-mm-dd"}))
        sheet.write_rich_string("B3", "very ", book.add_format({"bold": True}), "bold")
        sheet.write("B4", "one\r\ntwo")
    assert answers() == ["2024-03-05", "very bold", "one\ntwo"]


@pytest.mark.parametrize(
    ("value", "code", "message"),
    [
        (110101199003071234, "0", "it holds the number 1.10101199003071E+17, of which Excel keeps only 15 digits"),
        (0.5, "# ?/?", "it holds the number 0.5 in the format # ?/?, which is not read"),
        (1500, "0.00E+00", "it holds the number 1500 in the format"),
        (1500, "#,##0,", "it holds the number 1500 in the format"),
        (1.5, "[h]:mm", "it holds the number 1.5 in the format"),
        (12, "[DBNum1]General", "it holds the number 12 in the format"),
        (MOMENT, 55, "its format depends on the computer's language"),
        ("=1+1", "General", "its formula has no saved result"),
        ("长" * 40_000, "General", "it has exactly 32,767 characters"),
    ],
    ids=range(9),
)
def test_a_cell_that_cannot_be_read_as_shown_is_named(value, code, message):
    with workbook() as (book, sheet):
        sheet.write("B2", value, book.add_format({"num_format": code}))
    refused(f"a.xlsx, sheet '数据', cell B2: {message}")


def test_a_formula_gives_its_saved_result():
    with workbook() as (_, sheet):
        sheet.write_formula("B2", "=6*7", None, 42)
        sheet.write_formula("B3", '=A2&"!"', None, "Q!")
    assert answers() == ["42", "Q!"]
    # openpyxl saves formulas without their results.
    openpyxl.load_workbook(PATH).save(PATH)
    refused("cell B2: its formula has no saved result")
    with workbook() as (_, sheet):
        sheet.write_formula("B2", "=1/0", None, "#DIV/0!")
    refused("cell B2: it holds the error #DIV/0!")


def test_a_title_may_be_merged_and_a_cell_merged_downwards_belongs_to_each_record():
    with xlsxwriter.Workbook(PATH) as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:B1", "=TODAY()")
        sheet.write_row("A2", ["prompt", "completion"])
        sheet.write_column("A3", ["a", "b", None, "c"])
        sheet.merge_range("B3:B5", "same")
    rows = [(row, *record.values()) for row, record in numbered_records(PATH)]
    assert rows == [(3, "a", "same"), (4, "b", "same"), (6, "c", None)]
    assert place(PATH, 6, 3) == "a.xlsx, row 6, record 3"


def test_cells_merged_across_columns_and_hidden_rows_are_refused():
    with workbook() as (_, sheet):
        sheet.merge_range("A3:B3", "Part two")
    refused("cells A3:B3: they are merged across columns")
    with workbook() as (_, sheet):
        sheet.set_row(1, options={"hidden": True})
    refused("row 2: it is hidden or filtered out")


def test_a_sheet_is_chosen_only_where_there_is_no_doubt():
    for hides in (True, False):
        with workbook() as (book, sheet):
            sheet.write("B2", "first")
            book.add_worksheet("Empty").write_blank("C3", None, book.add_format({"bold": True}))
            (other := book.add_worksheet("Held out")).write_column("A1", ["completion", "second"])
            if hides:
                other.hide()
        assert answers(sheet="held out") == ["second"]
        if hides:
            assert answers() == ["first"]
    refused("predict_sheet: a.xlsx has data in the sheets '数据', 'Held out'. Name the one to read.")
    refused("predict_sheet: a.xlsx has no sheet 'Heldout'. Did you mean 'Held out'?", sheet="Heldout")


def rewrite(member, change):
    with zipfile.ZipFile(PATH) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(PATH, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, change(content) if name == member else content)


def test_a_wrong_stated_size_loses_no_row():
    with workbook() as (_, sheet):
        sheet.write_column("B2", ["a", "b"])
    rewrite("xl/worksheets/sheet1.xml", lambda xml: xml.replace(b'ref="A1:B3"', b'ref="A1"'))
    assert answers() == ["a", "b"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda xml: xml + b" " * 2**24, "above the limit of 8,388,608 for a workbook of its size"),
        (lambda xml: xml.replace(b"<sst", b'<!DOCTYPE sst [<!ENTITY a "aaaa">]><sst'), "EntitiesForbidden"),
        (lambda xml: xml[:-20], "a.xlsx is a damaged or incomplete workbook"),
    ],
    ids=["compression", "entities", "cut off"],
)
def test_a_workbook_that_swells_or_is_damaged_is_refused(change, message):
    with workbook():
        pass
    rewrite("xl/sharedStrings.xml", change)
    refused(message)


def test_another_archive_is_not_a_workbook():
    with zipfile.ZipFile(PATH, "w") as archive:
        archive.writestr("data.csv", "prompt\nQ")
    refused("a.xlsx is a zip archive, but not an .xlsx workbook")
