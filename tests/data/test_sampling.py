"""Large data is streamed, and `check` prepares only a sample of it."""

import csv
import gzip
import json
import re
from pathlib import Path

import pyarrow.parquet
import pytest
from cache_helpers import SPELL, Spelling, loaded, words_of, write_words

from mindtrain.data.files.file_records import FileRecords
from mindtrain.data.source import each_record
from mindtrain.errors import InputError
from mindtrain.machine import cache_folder

WORDS = [f"w{number:04}" for number in range(6000)]
RECORDS = [{"word": word} for word in WORDS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
PACK = {"type": "PackingHandler"}


def sampled(*handlers, **keys):
    return loaded(*handlers, sample_size=500, **keys)


def estimated_rows(dataset):
    return len(dataset) / dataset.source.summary.share_read


def test_walking_files_makes_no_copy_and_any_origin_is_known(monkeypatch):
    write_words("ab", "first.jsonl")
    Path("empty.jsonl").touch()
    Path("last.jsonl").write_text('\n{"word": "c"}\n\n{"word": "d"}')
    records = FileRecords([Path(f"{name}.jsonl") for name in ("first", "empty", "last")])
    with monkeypatch.context() as patch:
        patch.setattr("mindtrain.data.files.file_records.ScratchFile", None)
        assert records.origin(2) == "last.jsonl, line 2, record 1"
        assert [record["word"] for record in each_record(records, "Reading")] == list("abcd")
        assert records.origin(3) == "last.jsonl, line 4, record 2"
    assert (len(records), records[-1]) == (4, {"word": "d"})


def test_a_leading_take_reads_no_further():
    Path("words.jsonl").write_text(LINES + "{broken")
    assert words_of(loaded({"type": "take", "n": 2}, SPELL)) == WORDS[:2]


def test_json_lines_are_sampled_from_all_over_and_the_sample_is_not_kept():
    long_words = [word * 9 for word in WORDS]
    write_words(WORDS, "a.jsonl"), write_words(long_words, "b.jsonl")
    loader = {"data_files": ["a.jsonl", "b.jsonl"]}
    dataset = sampled(SPELL, loader=loader)
    assert 400 < len(Spelling.seen) < 600 and words_of(dataset)[:10] == WORDS[:10]
    assert len(set(Spelling.seen)) == len(Spelling.seen) and Spelling.seen[-1] > long_words[5000]
    assert estimated_rows(dataset) == pytest.approx(12000, rel=0.1)
    # A row of 64 holds 12 short words, or one long one.
    assert estimated_rows(sampled(SPELL, PACK, loader=loader)) == pytest.approx(6000 / 12 + 6000, rel=0.1)
    assert not list(cache_folder().glob("rows/*"))


@pytest.mark.parametrize("is_large", [False, True])
def test_rows_that_were_prepared_before_are_used_whole(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("mindtrain.data.cache.file_cache.SMALLEST_CACHED_BYTES", 0)
        monkeypatch.setattr("mindtrain.data.cache.file_cache.SETTLING_SECONDS", 0)
    write_words(WORDS)
    loaded(SPELL)
    dataset = sampled(SPELL)
    assert (len(dataset), dataset.source.summary.share_read, Spelling.seen) == (6000, 1, [])


def test_a_large_file_is_not_hashed_for_a_sample(monkeypatch):
    monkeypatch.setattr("mindtrain.data.cache.file_cache.SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr("mindtrain.data.digests._digest_of_file", None)
    write_words(WORDS)
    assert estimated_rows(sampled(SPELL)) == pytest.approx(6000)


def test_small_data_is_prepared_whole():
    write_words(WORDS[:500])
    dataset = sampled(SPELL)
    assert words_of(dataset) == WORDS[:500] and dataset.source.summary.share_read == 1


def test_a_sampled_record_is_named_by_its_own_line():
    lines = [json.dumps({"word": word if number < 3000 else "!"}) for number, word in enumerate(WORDS)]
    Path("words.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines), newline="")
    with pytest.raises(InputError, match="it shouts") as raised:
        sampled(SPELL)
    line, number = map(int, re.match(r"words.jsonl, line (\d+), record (\d+)", str(raised.value)).groups())
    assert number > 3000 and line == 2 * number - 1
    Path("words.jsonl").write_text(LINES + '{"word": oops}\n' * 3000)
    with pytest.raises(InputError, match="words.jsonl, line 6001: not valid JSON"):
        sampled(SPELL)


def test_the_origin_of_each_sampled_record_is_exact():
    write_words(WORDS)
    dataset = sampled(SPELL)
    dataset.loader.handlers.clear()
    dataset.source.summary.records, dataset.source.summary.share_read = 0, 1
    records = dataset.loader.load()
    for index in (0, 1, 250, len(records) - 1):
        number = WORDS.index(records[index]["word"]) + 1
        assert records.origin(index) == f"words.jsonl, line {number}, record {number}"


def as_csv(path):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([["word", "note"], *([word, "two\nlines"] for word in WORDS)])


def as_parquet(path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path)


@pytest.mark.parametrize(
    ("path", "name", "save"),
    [
        ("json", "a.json", lambda path: path.write_text(json.dumps([each | {"more": {}} for each in RECORDS]))),
        ("json", "a.json", lambda path: path.write_text(json.dumps(RECORDS, indent=2))),
        ("json", "a.jsonl", lambda path: path.write_text(LINES, "utf-16")),
        ("json", "a.jsonl", lambda path: path.write_text(LINES, newline="\r")),
        ("json", "a.jsonl.gz", lambda path: path.write_bytes(gzip.compress(LINES.encode()))),
        ("csv", "a.csv", as_csv),
        ("json", "a.parquet", as_parquet),
        ("parquet", "a.parquet", as_parquet),
    ],
    ids=["one line", "indented", "utf-16", "cr", "gzip", "csv", "parquet", "the library's"],
)
def test_other_forms_give_their_first_records(path, name, save):
    save(Path(name))
    dataset = sampled(SPELL, loader={"path": path, "data_files": name, "cache_dir": "library"})
    assert words_of(dataset) == WORDS[:500] and estimated_rows(dataset) == pytest.approx(6000, rel=0.01)


@pytest.mark.parametrize(
    ("handlers", "rows", "first", "is_sampled"),
    [
        ([{"type": "take", "n": 2000}, SPELL], 2000, 0, True),
        ([{"type": "take", "n": 9000}, SPELL], 6000, 0, True),
        ([{"type": "skip", "n": 4000}, SPELL], 2000, 4000, True),
        ([{"type": "shard", "num_shards": 4, "index": 1}, SPELL], 1500, 1500, True),
        ([{"type": "select", "indices": [5999, 7]}, SPELL], 2, 5999, True),
        ([SPELL, {"type": "take", "n": 100}], 100, 0, True),
        ([SPELL, {"type": "take", "n": 2000}], 2000, 0, True),
        ([SPELL, {"type": "take", "n": 9000}], 6000, 0, True),
        ([SPELL, {"type": "skip", "n": 4000}], 2000, 4000, False),
        ([SPELL, {"type": "select", "indices": [5999, 7]}], 2, 5999, False),
        ([{"type": "remove_columns", "column_names": ["rare"]}, SPELL], 6000, 0, False),
    ],
)
def test_table_methods_keep_the_estimate_true(handlers, rows, first, is_sampled):
    Path("words.jsonl").write_text(LINES[:-2] + ', "rare": 1}\n')
    dataset = sampled(*handlers)
    assert estimated_rows(dataset) == pytest.approx(rows, rel=0.01) and words_of(dataset)[0] == WORDS[first]
    assert (len(Spelling.seen) <= 500) == is_sampled


def test_num_samples_counts_packed_rows():
    write_words(WORDS)
    assert estimated_rows(sampled(SPELL, PACK, loader={"num_samples": 200})) == pytest.approx(200)


def test_the_library_is_given_the_encoding():
    Path("a.csv").write_bytes("word\n春天\n".encode("gbk"))
    loader = {"path": "csv", "data_files": "a.csv", "split": "train[:1]", "cache_dir": "library"}
    with pytest.raises(InputError, match="as train_dataset.data_loader.encoding"):
        loaded(SPELL, loader=loader)
    assert words_of(loaded(SPELL, loader=loader | {"encoding": "gbk"})) == ["春天"]
    with pytest.raises(InputError, match="data_loader.sheet: only a local workbook"):
        loaded(SPELL, loader=loader | {"sheet": "first"})


def test_a_refusal_from_a_sample_says_so():
    write_words([""] * 200 + WORDS)
    with pytest.raises(InputError, match="of a sample of .* Give --all_records"):
        loaded(SPELL, {"type": "take", "n": 5000}, sample_size=500)
