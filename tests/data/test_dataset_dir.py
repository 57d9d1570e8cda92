"""`--train_dataset_dir` names the data, whichever loader the recipe has; and MindFormers' own forms of rows."""

import json
from pathlib import Path

import numpy as np
import pytest
from corpus_helpers import dataset_of, everything, megatron, recipe_of, upstream_files
from helpers import ready_job, write_records

from mindtrain.config.recipe import with_overrides
from mindtrain.data.mindrecord_writing import write_mindrecords
from mindtrain.errors import InputError

BYTES = {"type": "ByteTokenizer"}
ON_THE_HUB = {"type": "HFDataLoader", "path": "someone/their-data", "name": "zh", "shuffle": False}
ALPACA = [{"type": "take", "n": 2000}, {"type": "AlpacaInstructDataHandler", "template": "chat"}]
RECORD = {"instruction": "Price?", "output": "1.50"}


def taught(dataset):
    labels = everything(dataset).labels
    return dataset.loader.tokenizer().decode(labels[labels >= 0])


@pytest.mark.parametrize("given", ["data/my.json", "data/my.csv", "data/my", "data", "data/*.json"])
def test_the_files_replace_a_hub_dataset(given):
    Path("data").mkdir()
    file = Path(given if "my" in given else "data/my.json")
    file.write_text("instruction,output\nPrice?,1.50\n" if file.suffix == ".csv" else json.dumps([RECORD]))
    dataset = dataset_of(ON_THE_HUB | {"dataset_dir": given, "handler": ALPACA}, 32, tokenizer=BYTES)
    assert taught(dataset) == "1.50<|end|>"


def test_a_file_stands_for_whichever_split_the_recipe_named():
    loader = {"dataset_dir": write_records("my.jsonl", [RECORD]), "split": "train_sft", "load_func": "load_from_disk"}
    assert taught(dataset_of(ON_THE_HUB | loader | {"handler": ALPACA}, 32, tokenizer=BYTES)) == "1.50<|end|>"


def test_a_mistyped_file_is_not_looked_for_on_the_hub():
    with pytest.raises(InputError, match="dataset_dir: there is no file 'mine.json'"):
        dataset_of(ON_THE_HUB | {"dataset_dir": "mine.json"}, 32)


def test_minddataset_gives_way_to_the_loader_that_suits_the_records():
    def pointed_at(records, seq_length):
        loader = {"type": "MindDataset", "dataset_dir": write_records("my.jsonl", records), "shuffle": False}
        return dataset_of(loader, seq_length, tokenizer=BYTES, input_columns=["input_ids", "labels"])

    answer = taught(pointed_at([RECORD | {"text": "Price? 1.50"}], 512))
    assert answer.endswith("1.50<|end|>") and "Price" not in answer
    assert taught(pointed_at([{"text": "abcd"}], 4)) == "bcd<|end|>"
    assert everything(pointed_at([{"input_ids": [5, 6, 7]}], 2)).labels.tolist() == [[6, 7]]
    with pytest.raises(InputError, match=r"has \['summary'\], so it is not clear how to train on it"):
        pointed_at([{"summary": "abcd"}], 4)


def test_megatrons_loader_gives_way_only_to_running_text():
    Path("my.txt").write_text("abcd")
    assert taught(dataset_of(megatron() | {"dataset_dir": "my.txt"}, 4, tokenizer=BYTES)) == "bcd<|end|>"
    with pytest.raises(InputError, match="config.split cannot divide"):
        dataset_of(megatron(split="9,1") | {"dataset_dir": "my.txt"}, 4, tokenizer=BYTES)
    with pytest.raises(InputError, match="holds instructions or conversations.* a HFDataLoader"):
        dataset_of(megatron() | {"dataset_dir": write_records("my.jsonl", [RECORD])}, 4, tokenizer=BYTES)


@pytest.mark.parametrize("columns", [["input_ids", "target_ids", "attention_mask"], ["input_ids", "labels"]])
def test_target_ids_are_the_labels_and_their_padding_is_not_taught(columns):
    row = {"input_ids": [5, 6, 7, 9, 9], "target_ids": [5, -100, 7, 9, 9], "attention_mask": [1, 1, 1, 0, 0]}
    schema = {name: {"type": "int32", "shape": [-1]} for name in row}
    Path("rows").mkdir()
    write_mindrecords(Path("rows"), "qwen", schema, [{name: np.array(row[name], np.int32) for name in row}])
    dataset = dataset_of({"type": "MindDataset", "dataset_dir": "rows"}, 4, input_columns=columns)
    assert everything(dataset).labels.tolist() == [[-100, 7, -100, -100]]


@pytest.mark.parametrize("key", ["model.model_config.is_dynamic", "train_dataset.dynamic_batch"])
def test_rows_of_varying_length_are_padded(key):
    recipe = with_overrides(recipe_of(upstream_files([[5, 6], [7, 8, 9, 10]]), 3), {key: True})
    assert everything(ready_job(recipe).datasets["train_dataset"]).labels.tolist() == [[6, -100, -100], [8, 9, 10]]
