"""Several datasets as one, rows held out of training, and what `check` says of the data."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    metrics,
    random_samples,
    ready_job,
    save_recipe,
    small_recipe,
    stored_tensors,
    torch_loss,
    torch_model,
    write_records,
)
from vision_helpers import picture, talk, vision_recipe

from mindtrain import registry
from mindtrain.cli import main
from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.config.mixing import member_sections
from mindtrain.config.recipe import dump_recipe, load_recipe, with_overrides
from mindtrain.data.causal import FILLER
from mindtrain.data.source import DataSource, Loader
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError
from mindtrain.rows import RowShape
from mindtrain.training.callbacks import Callback
from mindtrain.training.feed import Feed
from mindtrain.training.job import EVAL, TRAIN, prepare_job

SHARED_FILE, SPLIT = "train_dataset.data_loader.data_files", "train_dataset.validation_split"
SHUFFLED = {"train_dataset.data_loader.shuffle": True}


def numbered(member, size):
    """A row starts with its member and its number, and has `member` + 2 targets."""
    return [{"input_ids": [member, number, *[7] * (member + 1)]} for number in range(size)]


def member(name, records, weight=None):
    return {"weight": weight, "data_loader": {"data_files": write_records(Path(name).absolute(), records)}}


def mixed(sizes, weights=None, overrides=None):
    weights = weights or [None] * len(sizes)
    mix = [member(f"{index}.jsonl", numbered(index, size), weights[index]) for index, size in enumerate(sizes)]
    return small_recipe(".", [], {SHARED_FILE: None, "train_dataset.mix": mix} | (overrides or {}))


def seen(job, key=TRAIN):
    """Return the member and the number of each row, in the order in which the run meets them."""
    feed = Feed(job.datasets[key], job.samplers[key], job.layout, 0)
    steps = job.total_steps if key == TRAIN else job.samplers[key].steps_per_epoch
    batches = [feed.columns(step) for step in range(steps)]
    return [tuple(ids[:2].tolist()) for each in batches for ids in each.input_ids[each.lengths[:, 0] > 0]]


def checked(capfd, recipe, *words):
    capfd.readouterr()
    code = main(["check", "--config", save_recipe(recipe), *map(str, words)])
    output = capfd.readouterr().out
    return code, json.loads(output) if "--json" in words else output


@registry.register("loader")
class Counted(Loader):
    """It keeps to `sample_size`, counts its loads, and has a tokenizer that may be changed."""

    loads = 0

    def __init__(self, source: DataSource, size: int = 4, template: str = "", jinja: str = "", token: str = ""):
        self.source, self.size, self.changes = source, size, (template, jinja, token)

    def load(self):
        Counted.loads += 1
        summary = self.source.summary
        summary.records = min(self.size, self.source.sample_size or self.size)
        summary.share_read, summary.forms["numbers"] = summary.records / self.size, summary.records
        return [{"input_ids": [1, number % 256, 7]} for number in range(summary.records)]

    def tokenizer(self):
        tokenizer, (template, jinja, token) = ByteTokenizer().load(), self.changes
        tokenizer.add_tokens([token] * bool(token))
        tokenizer.chat_template = jinja or tokenizer.chat_template
        tokenizer.init_kwargs |= {"taught_with": {"template": template}} if template else {}
        return tokenizer


def counted(*members, **overrides):
    mix = [{"weight": keys.pop("weight", None), "data_loader": keys} for keys in map(dict, members)]
    return small_recipe(".", [], {TRAIN: {"data_loader": {"type": "Counted"}, "mix": mix, **overrides}})


def test_an_epoch_has_every_row_and_every_stretch_has_the_shares():
    # 30 rows at half of the epoch make it 60 long. The others then get 20 and 10.
    rows = seen(ready_job(mixed([30, 8, 4], [3, 2, 1], SHUFFLED)))
    times = [sorted(count for (own, _), count in Counter(rows).items() if own == index) for index in range(3)]
    assert times == [[1] * 30, [2] * 4 + [3] * 4, [2, 2, 3, 3]]
    for start in range(len(rows) - 11):
        in_stretch = Counter(own for own, _ in rows[start : start + 12])
        assert [in_stretch[index] for index in range(3)] == [6, 4, 2]


def test_without_weights_each_row_comes_once_and_without_shuffle_in_order():
    rows = seen(ready_job(mixed([6, 3], overrides={"train_dataset.mix.0.data_loader.shuffle": True})))
    first, second = ([number for own, number in rows if own == index] for index in range(2))
    assert second == [0, 1, 2] and first != sorted(first) == list(range(6))


def test_a_subsampled_member_brings_new_rows_in_each_epoch(caplog):
    caplog.set_level("INFO", "mindtrain")
    keys = SHUFFLED | {"train_dataset.rows_per_epoch": 10, "runner_config.epochs": 4}
    rows = seen(ready_job(mixed([20, 5], [1, 1], keys)))
    assert Counter(rows) == {(0, number): 1 for number in range(20)} | {(1, number): 4 for number in range(5)}
    assert "train_dataset.mix.0: 20 rows, which make 50.0% of an epoch in 0.25 pass(es)." in caplog.text


def test_the_order_depends_on_the_seed_and_not_on_the_layout():
    recipe = mixed([12, 4], [1, 1], SHUFFLED | {"runner_config.batch_size": 4, "runner_config.epochs": 2})
    alone = seen(ready_job(recipe))
    keys = {"use_parallel": True, "parallel.full_batch": False, "parallel_config.data_parallel": 2}
    job = ready_job(with_overrides(recipe, keys | {"runner_config.batch_size": 3}), devices=2)
    feeds = [Feed(job.datasets[TRAIN], job.samplers[TRAIN], job.layout, rank) for rank in range(2)]
    batches = [feed.columns(step) for step in range(job.total_steps) for feed in feeds]
    assert [tuple(ids[:2]) for batch in batches for ids in batch.input_ids] == alone
    assert alone[:24] != alone[24:] and alone != seen(ready_job(with_overrides(recipe, {"seed": 1})))


def test_weights_are_of_the_whole_step_and_a_repeated_row_has_another_seed():
    dataset = ready_job(mixed([3, 1], [1, 1])).datasets[TRAIN]
    batch = dataset.batch([0, 1, 2, 3, 4, 5, FILLER], np.arange(6), step=0)
    assert batch.input_ids[:6, 0].tolist() == [1, 0] * 3 and dataset.count(np.arange(6)) == (15, 21)
    assert batch.target_weights[:, 0] == pytest.approx([1 / 15] * 6 + [0])
    assert batch.row_weights[:, 0] == pytest.approx([1 / 6] * 6 + [0])
    assert len(set(batch.seeds[:6, 0])) == 6 and batch.seeds[6] == 0
    # A rank may hold rows of one member alone.
    assert dataset.batch([1, 3], np.arange(6), step=0).target_weights[:, 0] == pytest.approx([1 / 15] * 2)
    assert not dataset.batch([0, 1], np.arange(6)).seeds.any()


def test_pairs_stay_together():
    def pairs(letter, size):
        path = write_records(f"{letter}.jsonl", [{"prompt": "?", "chosen": letter, "rejected": "no"}] * size)
        return {"weight": 1, "data_loader": {"dataset_dir": path}}

    keys = {"train_dataset.data_loader.dataset_dir": None, "train_dataset.mix": [pairs("x", 9), pairs("y", 3)]}
    keys |= {"context.device_target": "CPU", "use_parallel": False, "runner_config.batch_size": 1}
    job = ready_job("bloom/tiny", keys | {EVAL: None, SPLIT: 0.3})
    dataset = job.datasets[TRAIN]
    assert (len(dataset), len(job.datasets[EVAL])) == (12, 4) and dataset.shape.sequences == 2
    batch, tokenizer = dataset.batch([0, 1, 2, FILLER], np.arange(3), step=0), dataset.loader.tokenizer()
    texts = [tokenizer.decode(ids[:length]) for ids, (length,) in zip(batch.input_ids[:6], batch.lengths)]
    assert [text.removesuffix("<|end|>")[-1] for text in texts] == list("yoxoyo")
    assert batch.row_weights[:, 0] == pytest.approx([1 / 6] * 6 + [0] * 2)
    assert batch.token_weights.sum(1) == pytest.approx([1 / 3] * 6 + [0] * 2)
    assert (batch.seeds[::2] == batch.seeds[1::2]).all() and len(set(batch.seeds[:6, 0])) == 3


def test_pictures_follow_their_rows_and_the_shape_is_the_widest():
    one, two = picture("one.png", 9, 9, 1), picture("two.png", 9, 9, 2)
    Path("both.json").write_text(json.dumps([talk("<image><image>Which?", "Both.", images=[one, two])]))
    keys = {"train_dataset.modal_to_text_transform.model_transform_template.max_num_images": None}
    single = vision_recipe(".", [talk("<image>What?", "One.", image=two)], keys)
    mix = [{}, {"data_loader": {"annotation_file": "both.json"}}]
    job = ready_job(with_overrides(single, {"train_dataset.mix": mix, "runner_config.batch_size": 2}))
    feed = Feed(job.datasets[TRAIN], job.samplers[TRAIN], job.layout, 0)
    batch = feed.columns(0)
    assert feed.reads_files and job.rows.images == 2 and (batch.aspect_ratio_ids > 0).sum(1).tolist() == [2, 1]
    assert (batch.pixel_values[0, 1] == batch.pixel_values[1, 0]).all()
    assert (batch.pixel_values[0, 0] != batch.pixel_values[1, 0]).any()
    assert all(list(each.decoder.expected) == [0] for each in job.datasets[TRAIN].loader.datasets.values())


def test_chats_mix_with_running_text_in_training_and_in_evaluation():
    Path("text.txt").write_text("abc\n\n" * 400)
    loader = {"type": "TextCorpusDataLoader", "data_files": "text.txt", "tokenizer": {"type": "ByteTokenizer"}}
    mix = [{"weight": 1}, {"weight": 1, "data_loader": loader, "eod_reset": True}]
    job = ready_job("quickstart", {"train_dataset.mix": mix, "train_dataset.max_passes": 50, "eval_dataset.mix": mix})
    for dataset in job.datasets.values():
        # A row that starts inside a document of four tokens touches 65, and there is room for a tail of padding.
        assert dataset.shape.max_documents == 66
        assert "bc<|end|>" in dataset.show(0) and "<|assistant|>[[" in dataset.show(1)
        assert dataset.batch([0, 1], np.arange(2)).position_ids[0, :6].tolist() == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize(
    "first, second, refusal",
    [
        ({}, {"token": "<new>"}, "another vocabulary than that of train_dataset.mix.0"),
        ({"template": "chat"}, {"template": "alpaca"}, "template 'alpaca', and train_dataset.mix.0 with 'chat'"),
        ({"template": "chat"}, {"template": "chat", "jinja": "x"}, "another chat_template"),
        ({"template": "alpaca"}, {"template": "alpaca", "jinja": "x"}, None),
        ({"jinja": "x", "size": 9}, {"template": "alpaca"}, None),
    ],
)
def test_members_share_one_tokenizer(first, second, refusal):
    if refusal:
        with pytest.raises(InputError, match=f"^train_dataset.mix.1: .*{refusal}"):
            ready_job(counted(first, second))
    else:
        tokenizer = ready_job(counted(first, second)).datasets[TRAIN].loader.tokenizer()
        assert tokenizer.init_kwargs["taught_with"] == {"template": "alpaca"}


@pytest.mark.parametrize(
    "keys, refusal",
    [
        ({"mix.1.wieght": 2}, "mix.1.wieght: unknown key. Did you mean 'weight'?"),
        ({"mix.1.data_files": "x"}, "mix.1.data_files: it is a key of the loader, so give it as"),
        ({"mix.1.repeat": 2}, "mix.1.repeat: it is the same for every member"),
        ({"mix.1.eod_id": -1}, "mix.1.eod_id: should be greater than or equal to 0"),
        ({"mix.1.weight": None}, "mix.1.weight: give every member a weight"),
        ({"mix.1.weight": 0}, "mix.1.weight: should be greater"),
        ({"mix.1.weight": 50}, "mix.1.weight: its 4 row(s) would come 100.0 times"),
        ({"mix.1.weight": 0.01, "rows_per_epoch": 8}, "mix.1.weight: it would get none of the 8 rows"),
        ({"mix.1.data_loader.shufle": True}, "mix.1.data_loader.shufle: unknown key"),
        ({"data_loader.shufle": True}, "data_loader.shufle: unknown key"),
        ({"data_loader.dataset_dir": "x"}, "data_loader.dataset_dir: this path (which --train_dataset_dir sets)"),
        ({"mix.1.data_loader.data_files": "x", "validation_split": 2}, "mix.1.data_loader.data_files: there is no"),
        ({"mix.1.data_loader.data_files": "0.jsonl", "validation_split": 2}, "validation_split: train_dataset.mix.0"),
        ({"validation_split": 11}, "validation_split: it is 11, but of 12 row(s), one of each member"),
        ({"validation_split": 2.5}, "validation_split: should be a share below 1, or a whole number"),
    ],
)
def test_a_mistake_gets_one_error_that_names_its_key(keys, refusal):
    with pytest.raises(InputError) as caught:
        ready_job(mixed([8, 4], [1, 1], {f"{TRAIN}.{key}": value for key, value in keys.items()}))
    (problem,) = caught.value.problems
    assert problem.startswith(f"{TRAIN}.{refusal}")


def test_members_inherit_keys_but_not_another_members_path():
    shared = {"type": "HFDataLoader", "path": "json", "dataset_dir": "mine", "shuffle": False, "split": "a"}
    loaders = [{}, {"data_files": "b", "split": None}, {"type": "MindDataset", "dataset_files": "c"}]
    mix = [{"data_loader": loaders[0]}, {"data_loader": loaders[1]}, {"data_loader": loaders[2], "eod_id": 2}]
    recipe = small_recipe(".", [], {TRAIN: {"data_loader": shared, "eod_id": 1, "mix": mix}})
    Path("dumped.yaml").write_text(dump_recipe(recipe))
    sections = list(member_sections(load_recipe("dumped.yaml").train_dataset, TRAIN).values())
    assert [section.eod_id for section in sections] == [1, 1, 2]
    assert [section.data_loader.model_dump() for section in sections] == [
        shared,
        {"type": "HFDataLoader", "path": "json", "data_files": "b", "shuffle": False},
        {"type": "MindDataset", "dataset_files": "c", "shuffle": False},
    ]
    for paths, evaluates in ((["", ""], False), (["", "held"], True)):
        mix = [{"data_loader": {"type": "MindDataset", "dataset_dir": path}} for path in paths]
        assert with_overrides(recipe, {EVAL: {"mix": mix}}).evaluates == evaluates


def test_data_url_is_searched_for_each_member(tmp_path):
    recipe = mixed([2, 2], overrides={"data_url": "given"})
    Path("given").mkdir()
    Path("given/other.jsonl").write_text("{}")
    with pytest.raises(InputError, match="nothing that matches train_dataset.mix.0.data_loader.data_files"):
        with_local_inputs(recipe)
    for name in ("0.jsonl", "1.jsonl"):
        Path(name).rename(f"given/{name}")
    paths = [each.data_loader["data_files"] for each in with_local_inputs(recipe).train_dataset.mix]
    assert paths == [str(tmp_path / "given" / name) for name in ("0.jsonl", "1.jsonl")]


@pytest.mark.parametrize("size, counts", [(0.25, [10, 2]), (6, [5, 1])])
def test_held_out_rows_are_never_trained_on_whatever_the_seed(size, counts):
    keys = SHUFFLED | {SPLIT: size, "train_dataset.data_loader.handler": [{"type": "shuffle"}]}
    recipe = mixed([40, 8], [1, 1], keys | {"runner_config.epochs": 2})
    job = ready_job(recipe)
    held_out, everything = seen(job, EVAL), {(own, number) for own in (0, 1) for number in range((40, 8)[own])}
    assert [sum(own == index for own, _ in set(held_out)) for index in (0, 1)] == counts
    assert len(held_out) == sum(counts) and set(seen(job)) == everything - set(held_out)
    assert seen(ready_job(with_overrides(recipe, {"seed": 5, "runner_config.batch_size": 5})), EVAL) == held_out
    unevaluated = ready_job(with_overrides(recipe, {"do_eval": False}))
    assert list(unevaluated.datasets) == [TRAIN] and seen(unevaluated) == seen(job)


def test_the_data_is_prepared_once_and_a_rehearsal_needs_none():
    recipe, Counted.loads = counted(validation_split=1), 0
    without_inputs = prepare_job(recipe, None, reads_inputs=False)
    assert Feed(without_inputs.datasets[EVAL], None, without_inputs.layout, 0).columns(None).input_ids.shape == (1, 16)
    assert [len(dataset) for dataset in ready_job(recipe).datasets.values()] == [3, 1] and Counted.loads == 1


def test_validation_split_is_refused_beside_other_held_out_data():
    with pytest.raises(InputError, match="--eval_dataset None") as caught:
        load_recipe("bloom/tiny", {SPLIT: 0.1})
    assert len(caught.value.problems) == 1
    base = ROOT / "configs" / "bloom" / "tiny.yaml"
    Path("own.yaml").write_text(f"base_config: {base}\neval_dataset: null\ntrain_dataset: {{validation_split: 0.1}}")
    assert load_recipe("own.yaml").evaluates
    loader = {"type": "BlendedMegatronDatasetDataLoader", "config": {"data_path": "x"}}
    with pytest.raises(InputError, match="validation_split: train_dataset is a Megatron blend"):
        ready_job(small_recipe(".", [], {"train_dataset.data_loader": loader, SPLIT: 0.1}))


def test_check_scales_a_sample_up_and_raises_no_false_error(capfd):
    # Judged by the 5,000 rows that are read, the split and the batch are too large and the first member is repeated.
    recipe = counted({"size": 150_000, "weight": 49}, {"size": 3000, "weight": 1}, validation_split=51_000)
    recipe = with_overrides(recipe, {"runner_config.gradient_accumulation_steps": 10_000})
    code, report = checked(capfd, recipe, "--json", "--samples", 1)
    assert (code, report["errors"], report["notes"], report["is_estimated"]) == (0, [], [], True)
    assert (report["rows"], report["steps"], report["held_out_rows"]) == (102_041, 10, 51_000)
    assert {key: data["records"] for key, data in report["data"].items()} == {
        TRAIN: 8000,
        f"{TRAIN}.mix.0": 5000,
        f"{TRAIN}.mix.1": 3000,
    }
    assert report["data"][TRAIN]["share_read"] == pytest.approx(8000 / 153_000)
    text = checked(capfd, recipe)[1]
    assert "Data: about 102,041 rows of 16 tokens; about 10 steps" in text and "--all_records" in text
    assert "train_dataset.mix.1: read as numbers (3,000)." in text and "Row 1 of train_dataset.mix.1," in text


def test_check_leaves_a_doubtful_size_to_all_records(capfd):
    recipe = small_recipe(".", [], {"train_dataset.data_loader": {"type": "Counted", "size": 5500}})
    recipe = with_overrides(recipe, {"runner_config.gradient_accumulation_steps": 5501})
    code, report = checked(capfd, recipe, "--json")
    assert code == 0 and any("do not fill one global batch" in note for note in report["notes"])
    code, report = checked(capfd, recipe, "--json", "--all_records")
    assert code == 2 and "its 5500 row(s) do not fill" in report["errors"][0]


@registry.register("dataset")
class WithoutSource:
    loader, shape = Loader(), RowShape(16)

    def load(self):
        pass

    def __len__(self):
        return 10

    def show(self, row):
        return f"row {row}"


@pytest.mark.parametrize("held_out", [0, 2])
def test_check_takes_a_dataset_class_that_keeps_no_source(capfd, held_out):
    recipe = small_recipe(".", [], {"train_dataset_task.type": "WithoutSource", SPLIT: held_out})
    code, report = checked(capfd, recipe, "--json", "--samples", 10)
    assert (code, report["rows"], report["data"], len(set(report["samples"]))) == (0, 10 - held_out, {}, 10 - held_out)


def test_check_shows_prompts_and_end_tokens(capfd):
    torch_model("llama", "model", eos_token_id=257)
    keys = {"run_mode": "predict", "predict_template": "none", "processor.tokenizer": {"type": "ByteTokenizer"}}
    recipe = small_recipe(".", [], keys | {"predict_data": ["a\x1b[0m\n", "b", "c"]})
    report = checked(capfd, recipe, "--json")[1]
    assert report["samples"] == [r"a\x1b[0m\n", "b"] and report["end_tokens"] == ["<|end|>", "<|system|>"]
    text = checked(capfd, recipe)[1]
    assert "Prompt 2:\n  b\n" in text and "End tokens: <|end|>, <|system|>\n" in text


@registry.register("callback")
class StopAfterFourSteps(Callback):
    def on_step_end(self, trainer, metrics):
        if metrics["step"] == 4:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_mixed_run_matches_pytorch_resumes_exactly_and_evaluates_later(capfd):
    model = torch_model("llama", "model", num_hidden_layers=1)
    records = [random_samples([15, 14, 13, 12, 11, 10, 9], 1), random_samples([4, 5, 6], 2)]
    mix = [member(f"{index}.jsonl", own, 1) for index, own in enumerate(records)]
    keys = {SHARED_FILE: None, "train_dataset.mix": mix, SPLIT: 0.1, "runner_config": {"epochs": 2, "batch_size": 4}}
    recipe = small_recipe(".", [], keys | SHUFFLED)
    job, path = ready_job(recipe), save_recipe(recipe)
    by_start = {tuple(record["input_ids"][:2]): record for own in records for record in own}

    def run(*words):
        return main(["run", "--config", path, *map(str, words)])

    assert run("--output_dir", "whole") == 0
    with torch.no_grad():
        expected = torch_loss(model, [by_start[start] for start in seen(job)[:4]])
    whole = metrics("whole")
    assert len(whole) == 6 and whole[0]["loss"] == pytest.approx(float(expected), rel=1e-5)

    assert run("--callbacks", "[{type: StopAfterFourSteps}]") == 1
    for change in (["--train_dataset.mix.1.weight", 2], [f"--{SPLIT}", 0.3]):
        code, report = checked(capfd, recipe, "--json", "--resume_training", True, *change)
        assert code == 2 and report["errors"][0].startswith("train_dataset: its rows, or their order")
    assert run("--resume_training", True) == 0
    assert [step["loss"] for step in metrics("output")] == [step["loss"] for step in whole]
    resumed, unbroken = (stored_tensors(f"{folder}/checkpoint/CKP-00000006") for folder in ("output", "whole"))
    assert all((resumed[name] == unbroken[name]).all() for name in unbroken)

    later = ["--run_mode", "eval", "--load_checkpoint", "whole", "--output_dir", "later", "--seed", 9]
    assert run(*later) == 0
    assert json.loads(Path("later/eval.json").read_text())["eval_loss"] == pytest.approx(whole[-1]["eval_loss"])
    code, report = checked(capfd, recipe, "--json", *later, f"--{SPLIT}", 0.3)
    assert code == 2 and "may have seen the held-out ones" in report["errors"][0]
    assert checked(capfd, recipe, *later, f"--{SPLIT}", 0.3, "--accept_changes", TRAIN)[0] == 0
