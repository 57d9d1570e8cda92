"""A fingerprint changes with any of the data, and with nothing else."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from corpus_helpers import dataset_of, megatron, megatron_files, upstream_files
from helpers import ready_job, small_recipe, write_records

from mindtrain import registry
from mindtrain.data.cache import file_cache
from mindtrain.data.digests import digest_of_files
from mindtrain.data.source import Loader

ROWS = np.arange(300 * 6).reshape(300, 6) % 90 + 10


@registry.register("loader")
class RowsInAnArray(Loader):
    same_length = True

    def __init__(self, source, file: str):
        self.file = file

    def load(self):
        return [{"input_ids": row} for row in np.load(self.file)]


def from_records(records, overrides=None):
    return ready_job(small_recipe(".", records, overrides)).datasets["train_dataset"]


def as_records(rows):
    return from_records([{"input_ids": row} for row in rows.tolist()])


def as_pairs(rows):
    records = [{"chosen_input_ids": row, "rejected_input_ids": [3, 4]} for row in rows.tolist()]
    return from_records(records, {"model.arch": {"type": "LlamaRewardModel"}})


def as_text(rows):
    write_records("text.jsonl", [{"text": "".join(chr(23 + token) for token in row[:5])} for row in rows])
    loader = {"type": "TextCorpusDataLoader", "data_files": "text.jsonl", "tokenizer": {"type": "ByteTokenizer"}}
    return dataset_of(loader, 5)


def as_mindrecords(rows):
    return dataset_of(upstream_files(rows), 5)


def as_shards_named_by_the_other(rows):
    upstream_files(rows[::-1], "data/part", shards=2)
    return dataset_of({"type": "MindDataset", "dataset_dir": "data/part0"}, 5)


def as_megatron(rows):
    megatron_files("web", rows)
    return dataset_of(megatron(data_path="web"), 5)


def as_a_users_own(rows):
    np.save("rows.npy", rows)
    return dataset_of({"type": "RowsInAnArray", "file": "rows.npy"}, 5)


@pytest.mark.parametrize(
    ("make", "in_format_1"),
    [
        (as_records, "32f55c57ea611b8c"),
        (as_pairs, "5105a69baa5c554e"),
        (as_text, "ba57d51833582c8f"),
        (as_mindrecords, "2a949828fc3cae4c"),
        (as_shards_named_by_the_other, "db3df0f00f77b4a1"),
        (as_megatron, "765b1b7487803096"),
        (as_a_users_own, "dae947bc8d83c96e"),
    ],
)
def test_one_token_changes_the_fingerprint_and_the_folder_does_not(make, in_format_1, tmp_path, monkeypatch):
    """The values of format 1 are those that the first release gives."""
    edited, found = ROWS.copy(), []
    edited[2, 3] += 1
    for folder, rows in (("here", ROWS), ("there", ROWS), ("edited", edited)):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        dataset = make(rows)
        found.append(dataset.fingerprint())
        assert dataset.sampled_fingerprint() == in_format_1
    assert found[0] == found[1] != found[2]


def test_labels_and_boundaries_count_as_data():
    usual = {"input_ids": [1, 2, 3, 4], "labels": [-100, 2, 3, 4]}
    changes = [{}, {"labels": [-100, -100, 3, 4]}, {"position_ids": [0, 1, 2, 5]}]
    assert len({from_records([usual, usual | change, *[usual] * 200]).fingerprint() for change in changes}) == 3
    loader = upstream_files(ROWS)
    keys = [{}, {"eod_reset": True, "eod_id": 11}, {"eod_reset": True, "eod_id": 12}]
    assert len({dataset_of(loader, 5, **each).fingerprint() for each in keys}) == 3


def test_a_blends_order_weights_and_split_count_as_data():
    megatron_files("web", ROWS), megatron_files("books", ROWS[::-1])
    changes = [{}, {"seed": 1}, {"split": "9,1"}, {"pad": 10}, {"data_path": [2, "web", 1, "books"]}]
    loaders = [megatron([30], **{"data_path": [1, "web", 1, "books"]} | change) for change in changes]
    assert len({dataset_of(loader, 5).fingerprint() for loader in loaders}) == len(changes)


@pytest.fixture
def cached_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_cache, "SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(file_cache, "SETTLING_SECONDS", 0)
    Path("tokens").write_text("first")
    return Path("tokens")


def test_a_file_is_read_again_only_once_it_is_replaced_even_under_its_old_size_and_time(cached_file):
    def answer(text, question="?"):
        return file_cache.cached_result([cached_file], question, lambda: text)

    assert [answer("a"), answer("b"), answer("c", "another")] == ["a", "a", "c"]
    Path("new").write_text("other")
    shutil.copystat(cached_file, "new")
    os.replace("new", cached_file)
    assert answer("d") == "d"


def test_a_file_that_may_still_be_changing_is_not_cached(cached_file, monkeypatch):
    monkeypatch.setattr(file_cache, "SETTLING_SECONDS", 3600)
    assert [file_cache.cached_result([cached_file], "?", text.lower) for text in "AB"] == ["a", "b"]


def test_a_damaged_or_unusable_cache_changes_nothing(cached_file):
    expected = digest_of_files([cached_file])
    (entry,) = Path("cache").rglob("*.json")
    os.truncate(entry, 9)
    assert digest_of_files([cached_file]) == expected
    shutil.rmtree("cache")
    Path("cache").touch()
    assert digest_of_files([cached_file]) == expected
