"""What `mindtrain finetune` chooses, writes and refuses. tests/test_tutorial.py runs it through to a chat."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from helpers import ROOT, ready_job, torch_model, write_records
from hypothesis import given
from hypothesis import strategies as st

from mindtrain import registry
from mindtrain.cli import finetune_devices, main
from mindtrain.config.commented import commented_yaml
from mindtrain.config.recipe import load_recipe
from mindtrain.config.yaml_text import parse_yaml
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.planning.finetuning import choices
from mindtrain.planning.finetuning.choices import Bounds
from mindtrain.planning.finetuning.survey import Survey
from mindtrain.planning.fit import fit_of
from mindtrain.training.callbacks import Callback
from mindtrain.training.job import EVAL, TRAIN, prepare_job

DATA, RECIPE = ROOT / "configs/data", Path("output/recipe.yaml")
QWEN3_8B = dict(
    hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8,
    head_dim=128, vocab_size=151936, max_position_embeddings=40960,
)  # fmt: skip


def questions(count, words=1):
    return [{"instruction": f"Say {number}.", "output": f"It is {number}. " * words} for number in range(count)]


@pytest.fixture
def written():
    """Return a function that writes the recipe for a tiny model, and gives back its job with the data loaded."""
    torch_model("qwen3", "model", max_position_embeddings=2048)
    ByteTokenizer().load().save_pretrained("model")
    write_records("my.jsonl", questions(40))

    def write(data="my.jsonl", *words):
        assert main(["finetune", "model", str(data), "--write_only", *map(str, words)]) == 0
        return ready_job(load_recipe(RECIPE))

    return write


def test_every_sample_is_whole_and_is_either_trained_on_or_held_out(written, monkeypatch):
    records = [*questions(39), *questions(1, words=20)]
    write_records("my.jsonl", records)
    job, tokenizer = written("my.jsonl", "--lora"), ByteTokenizer().load()
    turns = [{"role": "user", "content": "Say 0."}, {"role": "assistant", "content": records[-1]["output"]}]
    longest = len(tokenizer.apply_chat_template(turns))
    assert longest <= job.rows.seq_length < longest + 32

    sampler = job.samplers[TRAIN]
    assert sum(len(sampler.indices(step)) for step in range(sampler.steps_per_epoch)) == 38
    assert len(job.datasets[EVAL]) == 2 and job.recipe.pet_config and job.recipe.context.device_target == "CPU"
    text = RECIPE.read_text()
    assert f"About {job.total_steps} steps" in text and len(text.splitlines()) < 45

    recipe = RECIPE.absolute()
    monkeypatch.chdir("model")
    assert ready_job(load_recipe(recipe)).total_steps == job.total_steps, "it works from any folder"


def test_many_short_samples_are_packed_unless_that_is_turned_off(written):
    write_records("many.jsonl", questions(3000))
    packed, apart = written("many.jsonl"), written("many.jsonl", "--packing", "false")
    assert len(apart.datasets[TRAIN]) + len(apart.datasets[EVAL]) == 3000
    assert len(packed.datasets[TRAIN]) < 1000 and packed.samplers[TRAIN].steps_per_epoch > 50
    assert Path("output/recipe.1.yaml").read_text().count("PackingHandler") == 1, "the earlier recipe is kept"


@pytest.mark.parametrize("task", ["dpo", "orpo", "simpo", "reward", "{type: dpo, beta: 0.3}"])
def test_pairs_take_a_task_and_lose_nothing(written, task):
    job = written(DATA / "preferences/train.jsonl", "--task", task)
    assert job.recipe.task.type in task
    (dataset,) = job.datasets[TRAIN].loader.datasets.values()
    assert (dataset.pair_count, dataset.source.summary.cut) == (96, 0)


@pytest.mark.parametrize(
    ("words", "held_out"), [([], 0), (["--early_stopping", 2], 1), (["--do_eval", True], 1), (["--do_eval", False], 0)]
)
def test_of_very_few_rows_one_is_held_out_only_on_request(written, words, held_out):
    write_records("few.jsonl", questions(8))
    job = written("few.jsonl", *words)
    assert (len(job.datasets[TRAIN]), job.recipe.evaluates) == (8 - held_out, bool(held_out))


@pytest.mark.parametrize("words", [["my.jsonl"], [DATA / "preferences/train.jsonl", "--task", "dpo"]])
def test_a_model_with_no_chat_template_gets_alpacas_prompt(written, words):
    Path("model/chat_template.jinja").unlink()
    assert "### Response:" in written(*words).datasets[TRAIN].show(0)


def test_one_long_sample_does_not_fill_the_rows_with_padding(written):
    write_records("my.jsonl", [*questions(300), *questions(1, words=200)])
    assert written().rows.seq_length <= 64 and "Longer ones are cut" in RECIPE.read_text()


def test_the_rows_hold_the_evaluation_data_too(written):
    write_records("held.jsonl", questions(3, words=10))
    job = written("my.jsonl", "--eval_dataset_dir", "held.jsonl", "--lr_schedule.warmup_steps", 30)
    assert job.datasets[EVAL].source.summary.cut == 0 and job.rates().argmax() == 30


def test_running_text_is_recognised(written):
    job = written(DATA / "corpus.txt")
    assert job.recipe.train_dataset.data_loader.type == "TextCorpusDataLoader" and job.total_steps >= 50


def test_overrides_win_and_the_other_choices_follow_them(written):
    Path("my.csv").write_text("Frage,Antwort\n" + "Wie süß?,Sehr.\n" * 64, encoding="cp1252")
    Path("held.csv").write_text("Frage,Antwort\nWie süß?,Gar nicht.\n", encoding="cp1252")
    loader = "--train_dataset.data_loader"
    job = written(
        *("my.csv", f"{loader}.encoding", "cp1252", f"{loader}.columns", "{instruction: Frage, output: Antwort}"),
        *("--eval_dataset_dir", "held.csv", "--max_steps", 200, "--learning_rate", "3e-4", "--lora_rank", 4),
        *("--seq_length", 96, "--global_batch_size", 6, "--batch_size", 2, "--early_stopping", 2),
    )
    recipe = job.recipe
    assert (len(job.datasets[TRAIN]), len(job.datasets[EVAL]), job.rows.seq_length) == (64, 1, 96)
    assert (job.total_steps, recipe.eval_step_interval, recipe.early_stopping.patience) == (200, 20, 2)
    assert (job.layout.micro_rows, job.layout.global_batch, recipe.pet_config.lora_rank) == (2, 6, 4)
    assert job.rates().max() == pytest.approx(3e-4) and "at a width of" not in RECIPE.read_text()


@registry.register("callback")
class Pager(Callback):
    def __init__(self, api_key: str = "") -> None:
        self.api_key = api_key


def test_a_credential_reaches_the_run_but_not_the_file(written, monkeypatch, capsys):
    started = []
    monkeypatch.setattr("mindtrain.runner.run", lambda recipe, _: started.append(recipe))
    assert main(["finetune", "model", "my.jsonl", "--callbacks", "[{type: Pager, api_key: hunter2}]"]) == 0
    printed = capsys.readouterr()
    assert "hunter2" not in RECIPE.read_text() + printed.out + printed.err and "--callbacks again" in printed.err
    assert started[0].callbacks[0].options == {"api_key": "hunter2"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model"], "Name a model and then the data"),
        (["my.jsonl", "model"], "The model comes first"),
        (["model", "mine.jsonl"], "DATA: there is no file"),
        (["model", str(DATA / "preferences/train.jsonl")], "--task: the data holds pairs"),
        (["model", "my.jsonl", "--task", "dpo"], "my.jsonl, line 1"),
        (["model", "my.jsonl", "--task", "dop"], "Did you mean 'dpo'?"),
        (["model", "tokens.jsonl"], "is tokenised already"),
        (["model", "my.jsonl", "--seq_lenght", "64"], "Did you mean 'seq_length'?"),
        (["model", "my.jsonl", "--seq_length", "4096"], "2048 positions"),
        (["model", "my.jsonl", "--train_dataset.data_loader", "{path: json}"], "DATA names the data"),
        (["model", "my.jsonl", "--train_dataset.data_loader.handler", "null"], "input_ids"),
        (["model", "my.jsonl", "--optimizer.learning_rate", "1e-3"], "Give --learning_rate"),
        (["model", "my.jsonl", "--devices", "8"], "Add --write_only"),
        (["model", "my.jsonl", "--global_batch_size", "5", "--batch_size", "2"], "cannot be shared out evenly"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(written, capsys, words, message):
    write_records("tokens.jsonl", [{"input_ids": [1, 2, 3]}])
    assert main(["finetune", *words]) == 2
    assert message in capsys.readouterr().err and not Path("output").exists()


def test_the_cards_present_are_used_and_unusable_ones_are_not_passed_over(written, monkeypatch, capsys):
    monkeypatch.setattr(finetune_devices, "find_driver", lambda _: SimpleNamespace(has_npu=True))
    assert main(["finetune", "model", "my.jsonl"]) == 2
    assert "MindSpore cannot use them" in capsys.readouterr().err

    started = []
    monkeypatch.setattr(finetune_devices, "ascend_count", lambda: 4)
    monkeypatch.setattr(finetune_devices, "known_chip", lambda: "Ascend910A")
    monkeypatch.setattr("mindtrain.cli.launch.main", lambda _, words: started.extend(words) or 0)
    assert main(["finetune", "model", "my.jsonl"]) == 0
    job = prepare_job(load_recipe(RECIPE), 4, "Ascend910A")
    assert started[:2] == ["--workers", "4"] and not job.problems.found
    assert (job.layout.ranks, job.choice.config.compute_dtype) == (4, "float16")


@pytest.mark.parametrize(
    ("words", "chip", "devices"),
    [
        (["--devices", "8", "--batch_size", "4"], "Ascend910B1", 8),
        (["--devices", "1", "--lora", "--chip", "910b4"], "Ascend910B4", 1),
        (["--devices", "8", "--parallel_config.model_parallel", "4"], "Ascend910B1", 8),
    ],
)
def test_a_config_alone_is_enough_to_write_for_cards_that_are_not_here(capsys, words, chip, devices):
    transformers.Qwen3Config(**QWEN3_8B).save_pretrained("qwen")
    Path("long.jsonl").write_text((json.dumps(questions(1, words=600)[0]) + "\n") * 100)
    assert main(["finetune", "qwen", "long.jsonl", "--write_only", *words]) == 0
    assert "estimated from their bytes" in capsys.readouterr().err
    job = prepare_job(load_recipe(RECIPE), devices, chip, reads_inputs=False)
    assert not job.problems.found and job.layout.ranks == devices and fit_of(job, chip, devices).fits


def test_a_model_that_cannot_fit_is_refused_with_a_way_out(capsys):
    transformers.Qwen3Config(**QWEN3_8B).save_pretrained("qwen")
    assert main(["finetune", "qwen", str(DATA / "eval.jsonl"), "--write_only", "--devices", "1"]) == 1
    assert "lora, it would fit on 1" in capsys.readouterr().err


@given(
    samples=st.integers(1, 10**7),
    mean=st.integers(4, 3000),
    spread=st.integers(1, 40),
    sides=st.sampled_from([1, 2]),
    devices=st.sampled_from([1, 2, 3, 8, 256]),
    positions=st.sampled_from([1000, 2048, 131072]),
)
def test_the_rows_suit_any_data(samples, mean, spread, sides, devices, positions):
    data = Survey(samples, mean, mean * math.isqrt(spread), mean * spread, sides)
    rows = choices.rows_of_samples(data, Bounds(devices, False, positions))
    room = rows.seq_length / (sides if rows.is_packed else 1)
    assert min(data.nearly_all, positions) <= room and rows.seq_length <= positions
    assert data.longest <= room or data.longest > min(4096, positions, 4 * data.nearly_all - 128)
    assert rows.global_batch % devices == 0 and rows.count >= min(samples, 100)


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
_MISREAD = st.sampled_from(["1e5", "None", "010", "no", "a: b", "# x", "2024-01-01", "1_000", ".5", "名字"])
_LEAVES = _SCALARS | _MISREAD | st.text()


@given(st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_MISREAD, inner), max_leaves=8))
def test_a_commented_recipe_reads_back_as_it_was(value):
    text = commented_yaml({"key": value, "other": 1}, {"key": "A reason.", "key.0": "Another."})
    assert parse_yaml(text) == {"key": value, "other": 1}
