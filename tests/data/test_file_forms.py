"""Recipes and records as people save them: the clean file's result, or a message with the file and line."""

import csv
import gzip
import io
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import yaml
from helpers import ready_job, small_recipe

from mindtrain import limits
from mindtrain.config.files import SHIPPED, read_recipe, shipped_recipes
from mindtrain.config.recipe import load_recipe
from mindtrain.data.files.record_files import numbered_records
from mindtrain.errors import InputError
from mindtrain.training.job import prepare_job

SAVED_AS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "blank lines around": lambda text: f"\n \n{text}\n\n".encode(),
}
RECORDS = [
    {"instruction": '你好, "a"; b', "input": None, "output": "007"},
    {"instruction": "two\nlines", "input": "1.50", "output": "2024-01-02"},
    {"instruction": "NA", "input": None, "output": "true"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def as_csv(delimiter=",", header=("instruction", "input", "output")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *map(dict.values, RECORDS)])
    return text.getvalue()


def read(path):
    return [record for _, record in numbered_records(path)]


def saved(name, content):
    (path := Path("我的 文件 [1]") / name).parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_recipe_in_any_encoding(save):
    text = (SHIPPED / "quickstart.yaml").read_text().replace("${recipe_dir}", str(SHIPPED)) + "# 注释\n"
    assert load_recipe(saved("配方.yaml", save(text))) == load_recipe("quickstart")


def test_values_as_people_type_them():
    text = (
        "base_config: quickstart\nseed:\t010\t# ten\n\t\noutput_dir: 2024.10\nload_checkpoint: 'None'\n"
        "do_eval: 'false'\nrun_mode: Train\neval_step_interval: '1e3'\n"
        "model: {model_config: {compute_dtype: torch.FP16}}\n---\n"
    )
    recipe = load_recipe(saved("a.yaml", text))
    assert (recipe.seed, recipe.output_dir, recipe.load_checkpoint) == (10, "2024.10", "")
    assert (recipe.do_eval, recipe.eval_step_interval) == (False, 1000)
    assert prepare_job(recipe, None, reads_inputs=False).choice.config.compute_dtype == "float16"


def quoted(value):
    if isinstance(value, dict):
        return {key: quoted(item) for key, item in value.items()}
    return [quoted(item) for item in value] if isinstance(value, list) else str(value)


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if name.endswith("/tiny") and "base/" not in name])
def test_quoting_every_value_changes_nothing(name):
    path = saved("quoted.yaml", yaml.safe_dump(quoted(read_recipe(shipped_recipes()[name]))))
    clean, job = (prepare_job(load_recipe(each), None, reads_inputs=False) for each in (name, path))
    assert not job.problems.found
    assert (job.layout, job.rows, job.choice.config) == (clean.layout, clean.rows, clean.choice.config)
    assert (job.rates() == clean.rates()).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\ncontext:\n\tmode: 0", "a.yaml, line 3: it is indented with a tab"),
        ("seed: 1\n\nseed: 2", "a.yaml, line 3: the key 'seed' is repeated from line 1"),
        ("seed: 1\nrun_mode：train\ndo_eval: True", "a.yaml, line 2: the colon is a full-width"),
        ("context:\n\u00a0\u00a0mode: 0", "a.yaml, line 2: the key has the invisible character U+00A0"),
        ("seed: 1\n# 注释".encode("gbk"), "a.yaml, line 2: it is not UTF-8"),
        ("seed:\u00a01\ndo_eval: True", "a.yaml, line 1: the space after the colon"),
        ("seed: 1\n---\nseed: 2", "a.yaml, line 3: a second YAML document"),
        ("seed: !!int x", "a.yaml, line 1: 'x' is not a valid int"),
        ("seed: 1\nbase_config: b.yaml", "b.yaml, line 1: base_config forms a cycle"),
        ("base_config: quickstart\nrunner_config:\n  epochs: 1,5", "not '1,5'. (FOLDER/a.yaml, line 3)"),
        ("base_config: quickstart\n\nsede: 1", "Did you mean 'seed'? (FOLDER/a.yaml, line 3)"),
    ],
)
def test_an_ambiguous_recipe_is_named_with_its_line(content, message):
    folder = saved("b.yaml", "base_config: a.yaml").parent.resolve()
    with pytest.raises(InputError, match=re.escape(message.replace("FOLDER", str(folder)))):
        load_recipe(saved("a.yaml", content))


def test_an_overridden_value_is_not_blamed_on_the_file():
    with pytest.raises(InputError, match=r"not -1\.$"):
        load_recipe("quickstart", {"seed": -1})


def refusal_and_peak(reader, path):
    tracemalloc.start()
    try:
        with pytest.raises(InputError) as refused:
            reader(path)
        return str(refused.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def doubling(form):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {form.format(f'*a{i - 1}')}\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "# " + "x" * 40 * limits.RECIPE_BYTES, "larger than the limit of 1,048,576 bytes"),
        (lambda: "a: " + "[" * 100_000, "line 1: it is nested more than 32 deep"),
        (lambda: doubling("[[[{0}]]]"), "nested more than 32 deep"),
        (lambda: doubling("[{0}, {0}, {0}]"), "its aliases expand to more than 100,000 values"),
        (lambda: doubling("{{<<: [{0}, {0}, {0}]}}"), "its aliases expand to more than 100,000 values"),
        (lambda: f"a: &a {'x' * 20_000}\nb: [{'*a,' * 2000}]", "expand to more than 16,777,216 characters"),
        (lambda: "a: &a [*a]", "line 1: an alias contains itself"),
        (lambda: f"base_config: [{'b.yaml,' * 101}]", "more than the limit of 100"),
    ],
)
def test_a_recipe_past_a_limit_is_refused_in_bounded_memory(make, message):
    saved("b.yaml", "seed: 1")
    said, peak = refusal_and_peak(load_recipe, saved("a.yaml", make()))
    assert message in said and peak < 8 * limits.RECIPE_BYTES


@pytest.mark.parametrize("start", [b'{"a": 1}\n{"output": "', b'[{"a": 1},\n{"output": "', b'output\n"'])
def test_a_record_past_the_limit_is_refused_in_bounded_memory(start):
    content = gzip.compress(start) + gzip.compress(b"x" * limits.RECORD_CHARACTERS, 1) * 30
    said, peak = refusal_and_peak(read, saved("data", content))
    assert "line 2: the record is longer than the limit" in said and peak < 8 * limits.RECORD_CHARACTERS


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lines.json", LINES.replace("}\n", "}\n\n")),
        ("array.jsonl", json.dumps(RECORDS, indent=2, ensure_ascii=False)),
        ("one line.json", json.dumps(RECORDS).replace("null", "NaN")),
        ("joined.json", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("commas.csv", as_csv() + ",,\n"),
        ("semicolons.csv", "sep=;\n" + as_csv(";", ["Instruction", " INPUT ", "output"])),
        ("titled.csv", "Export, March\n\n" + as_csv()),
        ("spaced.csv", as_csv("|").replace("|", ", ")),
        ("tabs.txt", as_csv("\t")),
    ],
    ids=lambda value: value[:14],
)
def test_records_in_any_form(name, text, save):
    assert read(saved(name, save(text))) == RECORDS


@pytest.mark.parametrize(("indent", "gap", "lines_each"), [(None, "\n", 1), (None, "\n\n", 2), (1, ",\n", 5)])
def test_records_that_straddle_reads_keep_their_lines(indent, gap, lines_each):
    records = [{"text": "字" * (number * 997 % 9000), "flag": True, "n": -1.5e-3} for number in range(60)]
    path = saved("a.json", gap.join(json.dumps(record, indent=indent) for record in records))
    assert list(numbered_records(path)) == [(1 + n * lines_each, record) for n, record in enumerate(records)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "a.jsonl, line 2: not valid JSON: Expecting ',' delimiter"),
        ("a.jsonl", '{"a": 1}\n\n{"a": 2, "a": 3}', "a.jsonl, line 3: the key 'a' is repeated"),
        ("a.jsonl", '{"a": 1}\n{"a": 1}\n{"b": [{"c": 1, "c": 2}]}\n', "a.jsonl, line 3: the key 'c' is repeated"),
        ("a.json", '[\n{"a": 1},\n', "a.json, line 1: the array that starts here never ends"),
        ("a.json", '[\n{"a": 1},\n"text"]', "a.json, line 3: a record should be a JSON object"),
        ("a.json", '{"a":' * 100_000, "a.json, line 1: the record is nested too deeply"),
        ("a.csv", "a,b\n1,2\n1,2,3", "a.csv, line 3: it has 3 cells, but the header on line 1 has 2"),
        ("a.csv", 'a,b\n1,"open\n2,3\n', "a.csv, line 2: not valid CSV"),
        ("a.csv", "Hi,Hello\ninput,output\n", "a.csv, line 1: it fills every column, but line 2 looks like"),
        ("a.csv", "a,a\n1,2", "a.csv, line 1: the header has two columns called 'a'"),
        ("a.csv", "a\n1\n你好".encode("gbk"), "a.csv, line 3: it is not UTF-8"),
        ("a.csv", b"PK\x03\x04", "a.csv is a damaged or incomplete workbook or zip archive"),
        ("a.parquet", b"PAR1 cut off", "a.parquet is a damaged or incomplete Parquet file"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "a.jsonl.gz is a damaged or incomplete gzip file"),
    ],
    ids=range(14),
)
def test_ambiguous_records_are_named(name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(saved(name, content))


@pytest.mark.parametrize(("path", "name"), [("csv", "a.csv"), ("parquet", "a.parquet"), ("json", "a.parquet")])
def test_every_format_trains_on_the_same_text(tmp_path, path, name):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), saved("a.parquet", ""))
    handlers = [
        {"type": "take", "n": "2"},
        {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}},
    ]
    saved("a.csv", as_csv())
    loader = {"type": "HFDataLoader", "path": path, "data_files": f"我的 文件 [1]/{name}", "handler": handlers}
    overrides = {"train_dataset.data_loader": loader | {"cache_dir": "cache"}, "model.model_config.seq_length": 64}
    dataset = ready_job(small_recipe(tmp_path, [], overrides)).datasets["train_dataset"]
    texts = [dataset.loader.tokenizer().decode(dataset.sample(row).input_ids) for row in np.arange(len(dataset))]
    assert texts == [
        '<|user|>你好, "a"; b<|end|><|assistant|>007<|end|>',
        "<|user|>two\nlines\n\n1.50<|end|><|assistant|>2024-01-02<|end|>",
    ]


def trained_texts(loader, *methods):
    chat = {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}}
    loader = {"type": "HFDataLoader", "handler": [*methods, chat], "cache_dir": "cache"} | loader
    overrides = {"train_dataset.data_loader": loader, "model.model_config.seq_length": 64}
    dataset = ready_job(small_recipe(".", [], overrides)).datasets["train_dataset"]
    rows = [dataset.sample(row).input_ids for row in range(len(dataset))]
    return [dataset.loader.tokenizer().decode(ids, skip_special_tokens=True) for ids in rows]


def test_a_json_number_trains_as_it_was_written_even_after_table_methods():
    numbers = ["1.50", "4", "1e3", "-0.0", "0.1000000000000000000001", "Infinity"]
    lines = [f'{{"instruction": "=", "sum": {number}, "rank": {9.5 + n}}}' for n, number in enumerate(numbers)]
    methods = [
        {"type": "rename_column", "original_column_name": "sum", "new_column_name": "output"},
        {"type": "shuffle"},
        {"type": "sort", "column_names": "rank", "reverse": True},
    ]
    loader = {"path": "json", "data_files": str(saved("a.jsonl", "\n".join(lines)))}
    assert trained_texts(loader, *methods) == [f"={number}" for number in reversed(numbers)]
    with pytest.raises(InputError, match="handler.0: sort failed"):
        trained_texts(loader, {"type": "sort", "column_names": "absent"})


@pytest.mark.parametrize("path", ["parquet", "json"], ids=["the library's reader", "ours"])
def test_nan_in_parquet_is_a_missing_value(path):
    table = pyarrow.table({"instruction": ["a", "b"], "input": [float("nan")] * 2, "output": ["c", "d"]})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert trained_texts({"path": path, "data_files": "a.parquet"}, {"type": "skip", "n": 1}) == ["bd"]


@pytest.mark.parametrize(
    ("path", "content"), [("json", '{"instruction": "a", "output": 1.50}'), ("csv", "instruction,output\na,007")]
)
def test_a_number_whose_spelling_the_library_lost_is_not_trained_on(path, content):
    Path(f"a.{path}").write_text(content)
    with pytest.raises(InputError, match="record 1: the datasets library read 'output' as the number (1.5|7),"):
        trained_texts({"path": path, "data_files": f"a.{path}", "split": "train[:1]"})
