"""Each form of record, saved as a table or with other names and encodings, is read as the clean records."""

import csv
import gzip
import io
import json
import re
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
import xlsxwriter
from chat_helpers import chat_dataset

from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.library_values import with_faithful_values, with_field_names
from mindtrain.data.files.record_files import numbered_records
from mindtrain.errors import InputError

KEY = "train_dataset.data_loader."


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


ASKED, ANSWERED = said("user", '几点; "涨潮"?'), said("assistant", "六点,\n十分|")
FORMS = {
    "openai": [
        {
            "messages": [ASKED, said("assistant", None, tool_calls=[call("tide", port="厦门", exact=True)])],
            "tools": [{"name": "tide", "parameters": {"type": "object"}}],
        },
        {"messages": [ASKED, ANSWERED], "tools": None},
    ],
    "messages alone": [{"messages": [ASKED, ANSWERED]}] * 2,
    "sharegpt": [{"conversations": [{"from": "human", "value": "你好"}, {"from": "gpt", "value": "好"}], "id": "7"}],
    "dolly": [
        {"instruction": "门是什么颜色?", "context": "门是绿色的。\n\t墙不是", "response": "007", "category": "history"},
        {"instruction": "Sum", "context": None, "response": "[1, 2]", "category": "tools"},
    ],
    "completion": [
        {"prompt": "写 JSON", "completion": '{"role": "pilot", "content": "x"}', "label": True},
        {"prompt": [ASKED], "completion": [ANSWERED], "label": False},
    ],
    "trl": [{"prompt": "[注意] 选一个", "chosen": [ANSWERED], "rejected": [said("assistant", "不")]}],
    "llama-factory": [
        {
            "conversations": [{"from": "human", "value": "你好"}],
            "chosen": {"from": "gpt", "value": "好"},
            "rejected": {"from": "gpt", "value": "不"},
        }
    ],
    "swift": [{"messages": [ASKED, ANSWERED], "rejected_response": "不知道"}],
    "hh": [{"chosen": "\n\nHuman: 你好\n\nAssistant: 好", "rejected": "\n\nHuman: 你好\n\nAssistant: 不"}],
    "pictures": [{"query": "这是什么?", "images": "[1] a.png"}, {"query": "这是什么?", "images": ["a.png", "b.png"]}],
}


def read(path, **options):
    return [record for _, record in numbered_records(Path(path), FileOptions(KEY, **options))]


def written(content, name="data"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def rows_of(records, spell=lambda value: json.dumps(value, ensure_ascii=False), case=str, title=(), gaps=False):
    rows = [*title, [case(name) for name in records[0]]]
    for record in records:
        rows += [[]] * gaps + [[spell(v) if v is not None and not isinstance(v, str) else v for v in record.values()]]
    return rows


def as_csv(rows, delimiter=",", end="\n"):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue().replace("\n", end)


def as_workbook(rows, corner=0):
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number + corner, corner, row)
    return file.getvalue()


def as_lines(records, case=str, end="\n"):
    return end.join(json.dumps({case(k): v for k, v in each.items()}, ensure_ascii=False) for each in records)


def shouted(name):
    return name if name in ("id", "category") else f" {name.upper()} "


UNTIDY = {"case": shouted, "title": [["[草稿] 三月"], []], "gaps": True}
WAYS = {
    "csv": lambda records: as_csv(rows_of(records)),
    "pandas": lambda records: as_csv(rows_of(records, repr)),
    "untidy semicolons": lambda records: as_csv(rows_of(records, **UNTIDY), ";", "\r\n"),
    "untidy tabs": lambda records: as_csv(rows_of(records, **UNTIDY), "\t", "\r").encode("utf-16"),
    "gbk csv": lambda records: as_csv(rows_of(records, **UNTIDY), ",", "\r\n").encode("gbk"),
    "workbook": lambda records: as_workbook(rows_of(records)),
    "untidy workbook": lambda records: as_workbook(rows_of(records, **UNTIDY), corner=2),
    "untidy lines": lambda records: as_lines(records, shouted, "\r\n\r\n"),
    "gbk lines": lambda records: gzip.compress(as_lines(records).encode("gbk")),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_saved_in_every_way(form, way):
    records = read(written(WAYS[way](FORMS[form])), encoding="gbk" if "gbk" in way else None)
    assert [{name.strip().lower(): value for name, value in record.items()} for record in records] == FORMS[form]


@pytest.mark.parametrize("form", [form for form in FORMS if form != "pictures"])
def test_every_form_gives_the_same_rows_however_it_was_saved(form):
    keys = {"train_dataset.max_dropped_share": 0.5}
    keys |= {"model.arch.type": "LlamaRewardModel"} if form in ("trl", "llama-factory", "swift", "hh") else {}
    clean = chat_dataset(FORMS[form], keys=keys).fingerprint()
    for way, save in WAYS.items():
        where = {f"{KEY}data_files": written(save(FORMS[form])), f"{KEY}encoding": "gbk" if "gbk" in way else None}
        assert chat_dataset([], keys=keys | where).fingerprint() == clean, way


def test_a_header_that_we_do_not_know_is_not_given_up_for_a_record():
    assert read(written("topic,body\nhistory,Rome\n")) == [{"topic": "history", "body": "Rome"}]


def test_joined_files_an_index_and_a_column_with_no_name():
    text = ",prompt,completion,\n0,a,b,\n\ufeff,prompt,completion,\n0,c,d,check this\n"
    first, second = read(written(text))
    assert first == {"prompt": "a", "completion": "b"}
    assert second == {"prompt": "c", "completion": "d", "column 4": "check this"}


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("tools", "tide", "'tools' should hold a JSON list or object, not 'tide'"),
        ("chosen", '[{"role": "assistant", "content": "cut', "'chosen' should hold a JSON list"),
        ("messages", '[{"role": "user", "role": "tool"}]', "in 'messages', the key 'role' is repeated"),
    ],
)
def test_a_damaged_list_is_never_taken_as_text(name, cell, message):
    with pytest.raises(InputError, match=re.escape(f"data, line 2: {message}")):
        read(written(as_csv([[name], [cell]])))


def as_parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


OWN_NAMES = [{"对话": [ASKED], "Better One": "好", "output": "旧", "response": "older"}]
COLUMNS = {"messages": "对话", "response": " better  one"}
MAPPED = [{"messages": [ASKED], "response": "好", "output (replaced)": "旧", "response (replaced)": "older"}]


@pytest.mark.parametrize(
    "save",
    [
        as_lines,
        as_parquet,
        lambda records: as_csv(rows_of(records, title=[["三月"]]), ";"),
        lambda records: as_workbook(rows_of(records, title=[["三月"]])),
    ],
    ids=["json", "parquet", "csv", "workbook"],
)
def test_columns_are_mapped_and_nothing_hides_them_or_vanishes(save):
    assert read(written(save(OWN_NAMES)), columns=COLUMNS) == MAPPED
    with pytest.raises(InputError, match=f"{KEY}columns: data.* has no column 'Beter One'. Did you mean 'Better One'"):
        read("data", columns=COLUMNS | {"response": "Beter One"})


def test_columns_are_mapped_in_the_librarys_tables():
    table = datasets.Dataset.from_list(OWN_NAMES)
    assert list(with_field_names(table, FileOptions(KEY, columns=COLUMNS), "hub/name")) == MAPPED
    with pytest.raises(InputError, match="hub/name has no column 'absent'"):
        with_field_names(table, FileOptions(KEY, columns={"system": "absent"}), "hub/name")


def test_columns_may_swap_and_may_first_appear_late():
    name = written(as_lines([{"chosen": "a", "rejected": "b"}, {"Role": "c"}]))
    columns = {"chosen": "rejected", "rejected": "chosen", "system": "role"}
    assert read(name, columns=columns) == [{"chosen": "b", "rejected": "a"}, {"system": "c"}]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"ouptut": "A"}, "'ouptut' is not a field that is read. Did you mean 'output'?"),
        ({"A": "output"}, "reversed: write the field first, as in `output: A`"),
        ({"question": "instruction"}, "reversed: write the field first, as in `instruction: question`"),
        ({"prompt": "question", "query": "A"}, "What LLaMA-Factory calls 'query' is 'input' here"),
        ({"input": "A", "output": "a"}, "'input' and 'output' both name the column 'a'"),
        ({"output": " a"}, "' a' could be 'A' or 'a'"),
    ],
)
def test_a_mapping_that_cannot_be_meant_is_refused(columns, message):
    with pytest.raises(InputError, match=f"^{KEY}columns: .*{re.escape(message)}"):
        read(written('{"question": "q", "A": "1", "a": "2"}'), columns=columns)


CHINESE = "text\n潮水几点来\n"


@pytest.mark.parametrize(
    ("saved_as", "named"), [("utf-8-sig", "gbk"), ("utf-16", "gbk"), ("utf-16-be", "utf-16"), ("gb18030", "GBK")]
)
def test_a_byte_order_mark_outranks_the_encoding_key(saved_as, named):
    assert read(written(CHINESE.encode(saved_as)), encoding=named) == [{"text": "潮水几点来"}]


@pytest.mark.parametrize(
    ("content", "named", "message"),
    [
        (CHINESE.encode("gbk"), None, f"line 2: it is not UTF-8 or UTF-16 text. Name its encoding, as in `{KEY}enc"),
        (b"text\n" + b"a\n" * 2**20 + "潮水\n".encode(), "gbk", f"{KEY}encoding: it is gbk, but data is valid UTF-8"),
        ("text\n好\n🙂".encode("gb18030"), "gb2312", f"line 3: it is not gb2312 text, as {KEY}encoding says"),
        (b"text\na", "ANSI", f"{KEY}encoding: 'ANSI' is not a text encoding"),
        (b"text\na", "base64", f"{KEY}encoding: 'base64' is not a text encoding"),
        (CHINESE.encode("utf-16")[:-1] + b"\xd8", None, "it starts as UTF-16 text, but is damaged"),
    ],
    ids=range(6),
)
def test_text_is_never_garbled(content, named, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(written(content), encoding=named)


def test_arrow_adds_no_keys_to_nested_objects_and_json_keeps_its_nulls():
    records = [
        {"messages": [ASKED, said("assistant", "", tool_calls=[call("tide", port="厦门")])], "system": None},
        {"messages": [said("assistant", "", tool_calls=[call("wind", height="mast")])], "system": "Be brief."},
    ]
    assert read(written(as_parquet(records))) == records
    assert list(with_faithful_values(datasets.Dataset.from_list(records))) == records
    with_null = [{"tools": [call("tide", port=None)]}]
    assert read(written(as_lines(with_null))) == with_null
