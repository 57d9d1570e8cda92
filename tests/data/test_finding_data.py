"""No file is read in place of another, in a folder of the recipe's or under `data_url`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from corpus_helpers import dataset_of, everything, megatron, megatron_files, upstream_files
from helpers import ready_job, small_recipe, write_records

from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.config.recipe import load_recipe
from mindtrain.config.sections import Dataset
from mindtrain.data import CausalLanguageModelDataset
from mindtrain.data.files.finding import find_files
from mindtrain.data.source import DataSource
from mindtrain.errors import InputError
from mindtrain.splits import files_for


def make(*names):
    for path in map(Path("in").joinpath, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return [Path("in", name) for name in names]


def under_data_url(train, held_out=None):
    overrides = {"data_url": "in", "train_dataset.data_loader": {"type": "Any", **train}}
    overrides["eval_dataset.data_loader"] = {"type": "Any", **(held_out or {})}
    return with_local_inputs(load_recipe("quickstart", overrides))


def test_files_of_one_name_keep_their_folders():
    expected = make("train/data.jsonl", "test/data.jsonl", "data.jsonl")[:2]
    recipe = under_data_url({"data_files": "/mnt/train/data.jsonl"}, {"data_files": "/mnt/test/data.jsonl"})
    found = [section.data_loader.options["data_files"] for section in (recipe.train_dataset, recipe.eval_dataset)]
    assert found == [str(path.absolute()) for path in expected]


def test_one_file_may_serve_twice_if_the_recipe_says_so():
    make("all.jsonl")
    recipe = under_data_url({"data_files": "sft/all.jsonl"}, {"data_files": "sft/all.jsonl"})
    assert recipe.eval_dataset.data_loader.options["data_files"] == str(Path("in/all.jsonl").absolute())


@pytest.mark.parametrize(
    ("files", "train", "held_out", "message"),
    [
        (["data.jsonl"], {"data_files": "train/data.jsonl"}, {"data_files": "test/data.jsonl"}, "would both be"),
        (["a.jsonl"], {"data_files": ["2023/a.jsonl", "2024/a.jsonl"]}, None, "would both be"),
        (["a.jsonl", "b.jsonl"], {"data_files": "x/*.jsonl"}, {"data_files": "y/b.jsonl"}, "would both be"),
        (["a.jsonl", "test.jsonl"], {"data_files": "train/*.jsonl"}, None, "would take in"),
        (["test.jsonl"], {"data_files": "train.jsonl"}, None, "has nothing that matches"),
        (["other.jsonl"], {"data_files": "train.jsonl"}, None, "has nothing that matches"),
        (["test.jsonl"], {"data_files": "path/to/data.jsonl"}, None, "has nothing that matches"),
        (["other.jsonl"], {"dataset_dir": "pairs/train.jsonl"}, None, "has nothing that matches"),
        (["test/0.mindrecord"], {"dataset_dir": ""}, None, "has nothing that matches"),
        (["books/0.mindrecord", "README.md"], {"dataset_dir": "wiki"}, None, "has nothing that matches"),
    ],
)
def test_data_url_puts_no_file_in_the_place_of_another(files, train, held_out, message):
    make(*files)
    with pytest.raises(InputError, match=f"data_url: .*{message}"):
        under_data_url(train, held_out)


@pytest.mark.parametrize(
    ("key", "names", "chosen"),
    [
        ("train_dataset", ["train-1.json", "train-2.json", "val.json"], ["train-1.json", "train-2.json"]),
        ("train_dataset", ["contest.json", "device.json", "train.json"], ["contest.json", "device.json", "train.json"]),
        ("eval_dataset", ["train/a.json", "testset/a.json"], ["testset/a.json"]),
        ("train_dataset", ["test.json"], None),
        ("train_dataset", ["data.json", "test.json"], None),
        ("eval_dataset", ["train.json"], None),
        ("eval_dataset", ["train.json", "valid.json", "test.json"], None),
    ],
)
def test_a_folder_gives_the_files_of_the_right_split_or_is_refused(key, names, chosen):
    files = make(*names)
    if chosen:
        assert files_for(key, Path("in"), files) == [Path("in", name) for name in chosen]
    else:
        with pytest.raises(InputError, match=f"{key}: 'in' holds {names[0]}"):
            files_for(key, Path("in"), files)


def test_no_loader_trains_on_the_test_files_of_its_folder():
    for name, token in (("train", 5), ("test", 6)):
        stored = upstream_files([[token] * 5], f"data/{name}.mindrecord")
        megatron_files(f"data/{name}", [[token] * 5])
        Path("pairs").mkdir(exist_ok=True)
        write_records(f"pairs/{name}.jsonl", [{"chosen_input_ids": [token], "rejected_input_ids": [9]}])
    for loader in (stored, megatron() | {"dataset_dir": "data"}):
        assert everything(dataset_of(loader, 4)).input_ids.tolist() == [[5] * 4]
    overrides = {"model.arch": {"type": "LlamaRewardModel"}}
    overrides["train_dataset.data_loader"] = {"type": "MindDataset", "dataset_dir": "pairs"}
    pairs = ready_job(small_recipe(".", [], overrides)).datasets["train_dataset"]
    assert everything(pairs).input_ids[:, 0].tolist() == [5, 9]


def test_a_corpus_folder_with_several_splits_must_be_asked_for_whole():
    files = make("wiki.test.raw", "wiki.train.raw")
    with pytest.raises(InputError, match=re.escape("holds both wiki.train.raw and wiki.test.raw")):
        find_files("in", "INPUT")
    assert find_files("in/**", "INPUT") == files


def test_prepared_pairs_that_lost_a_file_are_refused():
    shutil.copytree(Path(__file__).parents[1] / "stored/pairs_v1", "pairs")
    facts = json.loads((path := Path("pairs/pairs.json")).read_text())
    path.write_text(json.dumps(facts | {"pairs": 500}))
    overrides = {"model.arch": {"type": "LlamaRewardModel"}}
    overrides["train_dataset.data_loader"] = {"type": "MindDataset", "dataset_dir": "pairs"}
    with pytest.raises(InputError, match=f"pairs was prepared with 500 pairs, but its files hold {facts['pairs']}"):
        ready_job(small_recipe(".", [], overrides))


def test_minddataset_refuses_the_keys_of_text_files_for_mindrecord_files():
    section = Dataset(data_loader={"type": "MindDataset", "dataset_dir": "rows", "encoding": "gbk"})
    with pytest.raises(InputError, match="train_dataset.data_loader.encoding: it is for files of text"):
        CausalLanguageModelDataset(DataSource("train_dataset", section, vocab_size=10)).load()
