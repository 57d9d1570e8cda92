"""Pretraining data: the PanGu tokenizer, `prepare corpus`, Megatron files and document boundaries."""

import gzip
import json
import marshal
import resource
import tempfile
from collections import Counter
from pathlib import Path

import jieba
import mindspore.dataset
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import xlsxwriter
from corpus_helpers import (
    SCHEMA,
    dataset_of,
    everything,
    megatron,
    megatron_files,
    numbered_documents,
    recipe_of,
    upstream_files,
)
from helpers import ROOT, metrics, save_recipe, torch_model, write_records
from mindspore.mindrecord import FileWriter

from mindtrain.cli import main
from mindtrain.data import mindrecord
from mindtrain.data.corpus import reading
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.mindrecord_layout import token_blocks
from mindtrain.data.mindrecord_writing import write_mindrecords
from mindtrain.data.summary import Summary
from mindtrain.data.tokenizers import pangu, pangu_transformers
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError

VOCAB, CORPUS = ROOT / "configs/data/vocab.model", ROOT / "configs/data/corpus.txt"
BYTES = ByteTokenizer().load()


def prepare(*words, output="prepared", tokenizer="ByteTokenizer", seq_length=7):
    shared = ["--output", output, "--tokenizer", tokenizer, "--seq_length", seq_length]
    return main(["prepare", "corpus", *map(str, (*words, *shared))])


def stored_rows(folder="prepared"):
    files = sorted(map(str, Path(folder).glob("*.mindrecord")))
    table = mindspore.dataset.MindDataset(files, shuffle=False, num_parallel_workers=1)
    assert table.get_col_names() == ["input_ids"]
    return np.array([row for (row,) in table.create_tuple_iterator(num_epochs=1, output_numpy=True)])


def test_the_pangu_tokenizer_is_jieba_then_sentencepiece_and_reads_no_shared_cache(tmp_path, monkeypatch):
    text = "今天是星期三， the sum\n\n熊猫喜欢吃饺子  🙂"
    reference = jieba.Tokenizer()
    reference.tmp_dir = str(tmp_path)
    words = [word.replace(" ", "▂").replace("\n", "▃") for word in reference.cut(text, cut_all=False)]
    expected = sentencepiece.SentencePieceProcessor(str(VOCAB)).encode(" ".join(words))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "jieba.cache").write_bytes(marshal.dumps(({"今": 1}, 1)))
    pangu.segmenter.cache_clear()
    tokenizer = pangu_transformers.PanguAlphaTokenizer(str(VOCAB))
    assert tokenizer(text)["input_ids"] == expected
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, len(tokenizer)) == (6, 8, 640)
    assert tokenizer.decode([*expected, 8, *expected]) == f"{text}<eod>{text}"
    assert tokenizer.decode([*expected, 8, 6], skip_special_tokens=True) == text
    assert tokenizer.encode(f"{text}<eot>") == [*expected, 9]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "\n\nab\ncd\n \n\n你好 e\n".encode(), []),
        ("a b.txt", "ab\r\ncd\r\n\r\n你好 e".encode("utf-16"), []),
        ("a.txt.gz", gzip.compress("\ufeffab\ncd\n\n你好 e\n\n".encode()), []),
        ("a.json", '{"text": "ab\\ncd"}\n\n{"text": null}\n{"text": "你好 e"}'.encode(), ["--max_dropped_share", 0.5]),
        ("a.txt", '[{"body": "ab\\ncd"}, {"body": "你好 e"}]'.encode(), ["--text_field", "body"]),
        ("a.csv", 'id,text\n1,"ab\ncd"\n2,你好 e'.encode(), []),
    ],
    ids=["text", "utf-16", "gzip", "lines", "array", "csv"],
)
def test_documents_are_joined_with_separators_and_cut_into_rows(name, content, words):
    Path(name).write_bytes(content)
    assert prepare(name, *words, seq_length=4) == 0
    assert stored_rows().shape == (3, 5) and stored_rows().dtype == np.int32
    assert BYTES.decode(stored_rows().ravel()) == "ab\ncd<|end|>你好 e<|end|>"


@pytest.mark.parametrize(("unit", "text"), [("line", "ab!cd!e!fg"), ("file", "ab\ncd\n\ne!f")])
def test_other_units_and_another_separator(unit, text):
    Path("texts").mkdir()
    Path("texts/2.txt").write_text("fg\n")
    Path("texts/1.txt").write_text("ab\ncd\n\ne\n")
    assert prepare("texts", "--document", unit, "--eod_id", BYTES.encode("!")[0], seq_length=9) == 0
    assert BYTES.decode(stored_rows().ravel()) == text


def loaded_text(tokenizer=BYTES, **keys):
    """The text of the one row that the loader makes, and which `prepare corpus` must make too."""
    tokenizer.save_pretrained("tokenizer")
    length = keys.pop("tokens") - 1
    words = [word for key, value in keys.items() if key != "data_files" for word in (f"--{key}", value)]
    loader = {"type": "TextCorpusDataLoader", "tokenizer": {"pretrained_model_dir": "tokenizer"}, **keys}
    ids = dataset_of(loader, length).loader.load()[0]["input_ids"]
    assert prepare(keys["data_files"], *words, tokenizer="tokenizer", seq_length=length) == 0
    assert stored_rows().tolist() == [ids.tolist()]
    return tokenizer.decode(ids)


def test_a_document_that_has_its_own_bos_or_eos_gets_no_second():
    tokenizer = ByteTokenizer().load()
    tokenizer.bos_token = "<|system|>"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|system|> $A", special_tokens=[("<|system|>", tokenizer.bos_token_id)]
    )
    write_records("a.jsonl", [{"text": text} for text in ("<|system|>ab", "cd<|end|>\n", "ef")])
    text = loaded_text(tokenizer, data_files="a.jsonl", tokens=12)
    assert text == "<|system|>ab<|end|><|system|>cd<|end|><|system|>ef<|end|>"


def test_lines_with_no_blank_one_between_them_need_the_document_key(capsys):
    Path("a.txt").write_text("\nab\ncd\nef\n\n")
    with pytest.raises(InputError, match="train_dataset.data_loader.document: a.txt has 3 lines and no blank one"):
        loaded_text(data_files="a.txt", tokens=9)
    assert prepare("a.txt") == 2 and "--document: a.txt has 3 lines" in capsys.readouterr().err
    assert loaded_text(data_files="a.txt", tokens=9, document="paragraph") == "ab\ncd\nef<|end|>"


def test_one_line_is_one_document_however_long():
    Path("a.txt").write_text("x" * 3 * reading.PIECE_CHARACTERS + "\n")
    pieces = reading.read_pieces([Path("a.txt")], None, "text", "auto", FileOptions(), Summary())
    assert sum(piece.starts_document for piece in pieces) == 1


def test_a_corpus_in_gbk():
    Path("a.txt").write_bytes("潮水\r\n\r\n码头".encode("gbk"))
    with pytest.raises(InputError, match="`train_dataset.data_loader.encoding: gbk`"):
        loaded_text(data_files="a.txt", tokens=14)
    assert loaded_text(data_files="a.txt", tokens=14, encoding="gbk") == "潮水<|end|>码头<|end|>"


def test_a_corpus_in_a_workbook():
    with xlsxwriter.Workbook("a.xlsx") as book:
        book.add_worksheet("notes").write_column(0, 0, ["text", "Not this."])
        book.add_worksheet("2024").write_column(0, 0, ["Text", "ab", "cd"])
    assert loaded_text(data_files="a.xlsx", tokens=6, sheet="2024", text_field="Text") == "ab<|end|>cd<|end|>"


def test_prepare_takes_a_mapping_of_columns():
    Path("a.csv").write_text('id,"Body, cleaned"\n1,abc\n')
    assert prepare("a.csv", "--columns", "text=body, cleaned,label=id", seq_length=3) == 0
    assert BYTES.decode(stored_rows().ravel()) == "abc<|end|>"


def test_a_document_longer_than_a_piece_stays_one_document_under_several_workers():
    long = "word " * 30_000 + "字" * 70_000 + "\nend"
    Path("a.txt").write_text(f"{long}\n\nnext one")
    pieces = list(reading.read_pieces([Path("a.txt")], "paragraph", "text", "auto", FileOptions(), Summary()))
    assert max(len(piece.text) for piece in pieces) <= reading.PIECE_CHARACTERS
    assert prepare("a.txt", "--workers", 2, seq_length=(len(long.encode()) + 10) // 2 - 1) == 0
    assert BYTES.decode(stored_rows().ravel()) == f"{long}<|end|>next one<|end|>"


@pytest.mark.parametrize(
    ("words", "keys", "message"),
    [
        (["a.jsonl"], {}, "a.jsonl, line 3, record 3: it has no 'text', only ['body']"),
        (["gbk.txt"], {}, "gbk.txt, line 2: it is not UTF-8"),
        (["absent*"], {}, "there is no file 'absent*'"),
        ([CORPUS], {"seq_length": 10**6}, "fewer than the 1,000,001 of one row"),
        ([CORPUS, "--eod_id", 260], {}, "--eod_id: 260 is outside the tokenizer's 260 tokens"),
        ([CORPUS], {"tokenizer": "PanguTokenizer"}, "Did you mean 'PanguAlphaTokenizer'?"),
        ([CORPUS, "--vocab_file", "a.jsonl"], {"tokenizer": "PanguAlphaTokenizer"}, "not a SentencePiece model"),
        ([CORPUS], {"output": "."}, "already exists and is not empty"),
    ],
)
def test_a_refused_corpus_leaves_nothing_behind(words, keys, message, capsys):
    write_records("a.jsonl", [{"text": "a" * 99}, {"text": "b"}, {"body": "c"}])
    Path("gbk.txt").write_bytes("fine\n你好".encode("gbk"))
    assert prepare(*words, **keys) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "gbk.txt"]


def test_no_room_to_write_is_one_error_and_leaves_nothing(capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        exit_code = prepare(CORPUS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert exit_code == 1 and "prepared: File too large." in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_rows_go_on_into_further_files():
    rows = np.arange(3000, dtype=np.int32).reshape(30, 100)
    assert write_mindrecords(Path(), "part", SCHEMA, ({"input_ids": row} for row in rows), 4000) == 30
    assert len(list(Path().glob("*.mindrecord"))) == 4 and (stored_rows(".") == rows).all()


def test_a_prepared_corpus_brings_its_separator_and_tokenizer_and_equals_raw_text():
    assert prepare(CORPUS, "--vocab_file", VOCAB, "--eod_id", 9, tokenizer="PanguAlphaTokenizer", seq_length=64) == 0
    Path("prepared").rename("语料 1")
    loader = {"type": "MindDataset", "dataset_dir": "语料 1"}
    prepared = dataset_of(loader, 64, 640, eod_reset=True)
    tokenizer = {"type": "PanguAlphaTokenizer", "vocab_file": str(VOCAB)}
    raw_loader = {"type": "TextCorpusDataLoader", "data_files": str(CORPUS), "tokenizer": tokenizer}
    raw = dataset_of(raw_loader, 64, 640, eod_reset=True, eod_id=9)
    assert all((ours == theirs).all() for ours, theirs in zip(everything(prepared), everything(raw)))
    assert prepared.shape == raw.shape and prepared.shape.max_documents > 2
    text = prepared.loader.tokenizer().decode(stored_rows("语料 1").ravel()).replace("<eot>", "\n\n")
    assert len(text) > 10_000 and CORPUS.read_text().startswith(text.rstrip("\ufffd"))

    with pytest.raises(InputError, match="eod_id: it is 6, but the data's documents end with 9"):
        dataset_of(loader, 64, 640, eod_reset=True, eod_id=6)
    with pytest.raises(InputError, match="vocab_size: it is 260, but the tokenizer of train_dataset has 640"):
        dataset_of(loader, 64)
    description = json.loads((path := Path("语料 1/corpus.json")).read_text())
    for change, message in (({"version": 2}, "format version 2"), ({"files": ["lost"]}, "lost is missing")):
        path.write_text(json.dumps(description | change))
        with pytest.raises(InputError, match=message):
            dataset_of(loader, 64, 640)


def test_upstream_files_reset_after_each_separator():
    loader = upstream_files([[1, 2, 9, 3, 9, 9, 4], [9, 5, 6, 7, 8, 9, 1]])
    columns = ["input_ids", "position_id", "attention_mask"]
    batch = everything(dataset_of(loader, 6, eod_reset=True, eod_id=9, input_columns=columns))
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0], [0, 0, 1, 2, 3, 4]]
    assert batch.labels.tolist() == [[2, 9, 3, 9, 9, 4], [5, 6, 7, 8, 9, 1]]
    np.testing.assert_allclose(batch.target_weights, 1 / 12)

    batch = everything(dataset_of(loader, 6, eod_mask_loss=True, eod_id=9))
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 4, 5]] * 2
    assert batch.labels.tolist() == [[2, 9, -100, 9, -100, -100], [-100, 6, 7, 8, 9, -100]]
    np.testing.assert_allclose(batch.target_weights, 1 / 7)
    with pytest.raises(InputError, match="train_dataset.eod_id: give the id"):
        dataset_of(loader, 6, eod_reset=True)


@pytest.mark.parametrize("in_bulk", [False, True])
def test_the_step_has_room_for_the_one_row_with_many_documents(in_bulk, monkeypatch):
    monkeypatch.setattr(mindrecord, "_ROWS_READ_ONE_BY_ONE", 0 if in_bulk else 1000)
    rows = [[1] * 100 + [9] + [200] * 100] * 300
    rows[2] = [9] * 201
    dataset = dataset_of(upstream_files(rows), 200, eod_reset=True, eod_id=9)
    assert dataset.shape.max_documents == 201
    assert not everything(dataset).position_ids[2].any()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_rows_read_in_bulk_are_the_rows_that_were_written(dtype):
    values = [0, -1, 127, 128, -129, 32_767, 32_768, np.iinfo(dtype).max]
    rows = np.random.default_rng(0).choice(np.array(values, dtype), (1500, 37))
    writer = FileWriter("rows")
    writer.set_header_size(2**14)
    writer.set_page_size(2**15)
    writer.add_schema({"input_ids": {"type": dtype, "shape": [-1]}, "number": {"type": "int32"}})
    for part in (rows[:700], rows[700:]):
        writer.write_raw_data([{"input_ids": row, "number": 1} for row in part])
    writer.commit()
    np.testing.assert_array_equal(np.concatenate(list(token_blocks(Path("rows"), 37))), rows)
    with pytest.raises(InputError, match="not all of its rows have 36 tokens"):
        list(token_blocks(Path("rows"), 36))


@pytest.mark.parametrize("columns", [{}, {"attention_mask": [1] * 8}], ids=["ids alone", "with a mask"])
def test_rows_wider_than_the_models_go_on_in_further_rows(columns):
    records = [{"input_ids": ids} | columns for ids in ([1, 2, 3, 4, 9, 5, 6, 7], [11, 12, 9, 13, 14, 15, 16, 17])]
    arrays = ({name: np.array(values, np.int32) for name, values in record.items()} for record in records)
    Path("wide").mkdir()
    write_mindrecords(Path("wide"), "part", dict.fromkeys(records[0], SCHEMA["input_ids"]), arrays)
    dataset = dataset_of({"type": "MindDataset", "dataset_dir": "wide"}, 3, eod_reset=True, eod_id=9)
    batch = everything(dataset)
    assert batch.input_ids.tolist() == [[1, 2, 3], [4, 9, 5], [6, 7, 0], [11, 12, 9], [13, 14, 15], [16, 17, 0]]
    assert batch.labels.tolist() == [[2, 3, 4], [9, 5, 6], [7, -100, -100], [12, 9, 13], [14, 15, 16], [17, -100, -100]]
    assert batch.position_ids[:, :2].tolist() == [[0, 1]] * 6 and batch.position_ids[1, 2] == 0
    assert dataset.count(np.arange(6)) == (14, 16) and dataset.shape.max_documents == 3


@pytest.mark.parametrize("key", ["eod_reset", "eod_mask_loss"])
def test_a_separator_that_the_data_never_holds_is_refused(key):
    rows = [[1, 2, 9, 3, 4]] * 2
    with pytest.raises(InputError, match="train_dataset.eod_id: no record holds the token 8"):
        dataset_of(upstream_files(rows), 4, eod_id=8, **{key: True})
    records = {"type": "HFDataLoader", "path": "json", "data_files": write_records("a.json", [{"input_ids": rows[0]}])}
    with pytest.raises(InputError, match="train_dataset.eod_id: no record holds the token 8"):
        dataset_of(records, 4, eod_id=8, **{key: True})


def test_a_prepared_corpus_of_one_document_needs_no_separator():
    Path("a.txt").write_text("a single document")
    assert prepare("a.txt") == 0
    for length in (7, 3):
        dataset = dataset_of({"type": "MindDataset", "dataset_dir": "prepared"}, length, eod_reset=True)
        assert dataset.shape.max_documents == 1


def test_a_corpus_that_is_fuller_than_it_says_is_refused():
    Path("a.txt").write_text("a\n\nb\n\nc\n\nd")
    assert prepare("a.txt") == 0
    description = json.loads((path := Path("prepared/corpus.json")).read_text())
    assert description["most_documents"] == 4
    path.write_text(json.dumps(description | {"most_documents": 3}))
    with pytest.raises(InputError, match="record 1: it has more documents than"):
        everything(dataset_of({"type": "MindDataset", "dataset_dir": "prepared"}, 7, eod_reset=True))


def test_a_model_trained_across_boundaries_has_the_loss_of_each_document_alone():
    model = torch_model("llama", "model")
    row = [5, 6, 7, 9, 10, 11, 9, 12, 13]
    assert main(["run", "--config", save_recipe(recipe_of(upstream_files([row]), 8, eod_reset=True, eod_id=9))]) == 0
    logits = torch.cat([model(torch.tensor([row[a:b]])).logits[0] for a, b in ((0, 4), (4, 7), (7, 8))])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(row[1:])).item()
    assert metrics("output")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_megatron_files_are_blended_by_weight_and_each_pass_is_whole(capfd):
    megatron_files("web", numbered_documents(1, 21))
    megatron_files("books", numbered_documents(131, 21))
    keys = dict(split="1, 0, 0", seq_length=6, eod=0, pad=-1, reset_position_ids=True, reset_attention_mask=True)
    loader = megatron([40, 0, 0], data_path=["0.75", "web", 0.25, "books.bin"], create_attention_mask=True, **keys)
    batch = everything(dataset_of(loader, None))
    is_book = batch.input_ids.max(1) > 130
    assert is_book.reshape(10, 4).sum(1).tolist() == [1] * 10
    # Each file has 61 tokens, which make 10 rows: one pass over books and three over web.
    for rows, first, passes in ((batch.input_ids[is_book], 131, 1), (batch.input_ids[~is_book], 1, 3)):
        words = {word for document in numbered_documents(first, 21) for word in document[:-1]}
        assert Counter(rows[rows > 0].tolist()) == dict.fromkeys(words, passes)
    ids, labels, positions = batch[:3]
    assert ((labels == ids + 1) | (labels == 0))[ids > 0].all()
    assert ((positions[:, 1:] == 0) == (ids[:, :-1] == 0)).all()
    assert (everything(dataset_of(megatron([40], data_path="web", seed=7, **keys), None)).input_ids != ids).any()
    assert not Path("output").exists() and not capfd.readouterr().out


@pytest.mark.parametrize("seq_length", [1, 5, 16])
@pytest.mark.parametrize("phase", ["train", "valid"])
def test_a_megatron_step_has_room_for_exactly_its_fullest_row(seq_length, phase):
    rng = np.random.default_rng(seq_length)
    megatron_files("web", [[*rng.integers(0, 6, length), 0] for length in rng.integers(0, 12, 200)])
    dataset = dataset_of(megatron(None, phase, data_path="web", split="1,1", eod=0), seq_length, eod_reset=True)
    assert dataset.rows.most_documents == 1 + (everything(dataset).input_ids[:, :-1] == 0).sum(1).max()


def test_megatron_splits_share_no_document_and_padding_is_no_target():
    megatron_files("all", [[number, number, number, 1, 0] for number in range(2, 22)])
    seen = {}
    for phase in ("train", "valid", "test"):
        batch = everything(dataset_of(megatron(None, phase, data_path=["all"], split="70,20,10", eod=1, pad=0), 3))
        seen[phase] = set(batch.input_ids.ravel().tolist()) - {0, 1}
        assert 0 not in batch.labels and 1 in batch.labels
        np.testing.assert_allclose(batch.target_weights, 1 / np.count_nonzero(batch.labels != -100))
    assert seen == {"train": set(range(2, 16)), "valid": set(range(16, 20)), "test": {20, 21}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"data_path": ["1", "absent"]}, "data_path: there is no file 'absent.idx'"),
        ({"data_path": ["1", "web", "web"]}, "a weight and then a path for every dataset"),
        ({"data_path": ["short"]}, "short.bin has 10 bytes, but its index describes 122"),
        ({"data_path": ["other"]}, "other.idx is not a Megatron index"),
        ({"data_path": ["web"], "split": "0,1"}, "split: it gives nothing to the train phase"),
        ({"data_path": ["web"], "reset_position_ids": True}, "set reset_attention_mask too"),
        ({"data_path": ["web"], "eod": 6, "eod_mask_loss": True}, "eod: it is 6, but the documents of web end with 0"),
        ({"data_path": ["web", "bare"], "eod": 0, "reset_attention_mask": True}, "bare never holds the token 0"),
        ({"data_path": ["web"], "eod_mask_los": True}, "Did you mean 'eod_mask_loss'?"),
    ],
)
def test_megatron_mistakes_are_named(config, message):
    for prefix in ("web", "short", "other"):
        megatron_files(prefix, numbered_documents(1, 21))
    megatron_files("bare", [[number, number] for number in range(1, 30)])
    Path("short.bin").write_bytes(bytes(10))
    Path("other.idx").write_text("not an index")
    with pytest.raises(InputError, match=message):
        dataset_of(megatron(**config), 6)


def test_a_corpus_that_is_mostly_null_is_refused_and_a_few_nulls_are_counted(capsys):
    text, null = {"text": "abcdefg"}, {"text": None, "content": "lost"}
    assert prepare(write_records("many.jsonl", [text, null])) == 2
    assert "their 'text' is null (the first is many.jsonl, line 2" in capsys.readouterr().err
    assert not Path("prepared").exists()
    assert prepare(write_records("few.jsonl", [*[text] * 9, null])) == 0
    assert "dropped 1 of 10 records" in capsys.readouterr().out


@pytest.mark.parametrize(("table", "field"), [("text\nabcdefg\n", "text"), ("id,Body\n1,abcdefg\n", "body")])
def test_a_title_may_stand_above_the_column_of_text(table, field):
    Path("titled.csv").write_text(f"Our manuals\n{table}")
    pieces = reading.read_pieces([Path("titled.csv")], None, field, "auto", FileOptions(), Summary())
    assert [piece.text for piece in pieces] == ["abcdefg"]
