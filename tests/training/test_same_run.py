"""A run trains on, and tests, what its recipe means: the same run after a resume, and the weights that were named."""

import math
import os
import shutil
from pathlib import Path

import pytest
from helpers import metrics, random_samples, ready_job, small_recipe, torch_model, write_records
from stand_in import Killed, StandIn, kill, monitors, saved_steps

from mindtrain import registry
from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe, with_overrides
from mindtrain.errors import InputError
from mindtrain.training.callbacks import Callback
from mindtrain.training.job import prepare_job
from mindtrain.training.run_record import task_record
from mindtrain.training.same_run import _task_settings

RESUME, SETTINGS = "--resume_training=True", "model.model_config"


@pytest.fixture
def begun(monkeypatch):
    """One epoch of 100 steps, killed with a checkpoint at step 40."""
    stand_in = StandIn(monkeypatch, rows=200)
    with pytest.raises(Killed):
        stand_in.run(monitors((40, 1)), events={42: kill})
    return stand_in


def test_every_difference_is_listed_by_check_and_run_and_can_be_accepted_by_name(begun, capsys):
    records = random_samples([8] * 200)
    records[101]["labels"][-1] = records[101]["input_ids"][-1] = 7
    write_records("data.jsonl", records)
    changes = [f"--{SETTINGS}.rope_theta=500", "--optimizer.weight_decay=0.1", "--seed=3", RESUME]
    expected = [
        f"{SETTINGS}.rope_theta: it was 10000.0, and is now 500.0",
        "optimizer.weight_decay: it was 0.0, and is now 0.1",
        "seed: it was 0, and is now 3",
        "train_dataset: its rows",
        "--accept_changes '[rope_theta, weight_decay, seed, train_dataset]'",
    ]
    capsys.readouterr()
    assert main(["check", "--config", begun.recipe, "--output_dir=out", *changes]) == 2 == begun.run(*changes)
    complaints = capsys.readouterr().err
    assert [complaints.count(text) for text in expected] == [2] * 5 and len(metrics("out")) == 41

    assert begun.run(*changes, "--accept_changes=[rope_theta, optimizer, train_dataset]") == 2
    assert "rope_theta:" not in capsys.readouterr().err
    assert begun.run(*changes, "--accept_changes=[rope_theta, optimizer, train_dataset, seed]") == 0
    assert begun.run(*changes, "--epochs=2") == 0, "the changed run is now the same run"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--optimizer.type=AdamWeightDecay", "optimizer.type: it was AdamW, and is now FP32StateAdamWeightDecay"),
        ("--task.z_loss=0.0001", "task.z_loss: it was 0.0, and is now 0.0001"),
        ("--runner_wrapper.use_clip_grad=True", "runner_wrapper.use_clip_grad"),
        (f"--{SETTINGS}.rope_scaling={{rope_type: linear, factor: 2}}", "rope_scaling.factor"),
        ("--train_dataset.data_loader.shuffle=True", "train_dataset: its rows"),
        ("--num_samples=60", "train_dataset: its rows"),
    ],
)
def test_a_resume_of_another_run_is_refused(begun, capsys, change, named):
    assert begun.run(RESUME, change) == 2 and named in capsys.readouterr().err


def test_turning_off_the_dropout_of_a_reward_class_is_a_change():
    recipe = load_recipe("bloom/tiny")
    before = prepare_job(recipe, None, reads_inputs=False)
    after = prepare_job(with_overrides(recipe, {"task.disable_dropout": True}), None, reads_inputs=False)
    assert ("task.disable_dropout", False, True) in _task_settings(task_record(before), task_record(after), after)


@pytest.mark.parametrize("name", ["reward", "mindrlhf_reward"])
def test_naming_the_task_of_a_reward_class_is_no_change(name):
    job = prepare_job(load_recipe("bloom/tiny", {"task.type": name}), None, reads_inputs=False)
    assert not job.problems.found and "token_weights" in job.task.columns
    assert all(before == after for _, before, after in _task_settings(None, task_record(job), job))


def test_accepted_data_that_leaves_nothing_to_train_on_is_refused(begun, capsys):
    assert begun.run(RESUME, "--num_samples=60", "--accept_changes=train_dataset") == 2
    assert "nothing is left of it after row 80" in capsys.readouterr().err


def test_what_leaves_it_the_same_run_needs_no_accepting(begun):
    shutil.move("data.jsonl", "moved.jsonl")
    changes = {
        "train_dataset.data_loader.data_files": "moved.jsonl",
        "lr_schedule": "{type: cosine, learning_rate: 0.1}",
        "optimizer.betas": "[0.9, 0.999]",
        "recompute_config.recompute": True,
        f"{SETTINGS}.use_flash_attention": False,
        f"{SETTINGS}.top_k": 3,
        "epochs": 2,
    }
    assert begun.run(RESUME, *(f"--{key}={value}" for key, value in changes.items())) == 0
    assert [step["step"] for step in metrics("out")] == list(range(1, 201))


def test_the_top_level_length_is_a_change_only_if_the_rows_change(begun, capsys):
    length = load_recipe(begun.recipe).model.settings["seq_length"]
    assert begun.run(RESUME, f"--seq_length={2 * length}") == 2
    assert f"seq_length: it was {length}, and is now {2 * length}" in capsys.readouterr().err
    assert begun.run(RESUME, f"--seq_length={length}", f"--{SETTINGS}.max_position_embeddings={length}") == 0
    assert [step["step"] for step in metrics("out")] == list(range(1, 101))


def test_the_schedule_follows_the_rows_through_changes_of_batch(monkeypatch):
    stand_in = StandIn(monkeypatch, rows=240)
    common = [RESUME, monitors((5, 1)), "--lr_schedule={type: cosine, learning_rate: 0.01, warmup_steps: 6}"]
    for batch, stop in ((8, 5), (2, 25), (2, 35), (20, 40)):
        with pytest.raises(Killed):
            stand_in.run(*common, f"--batch_size={batch}", events={stop + 1: kill})
    assert stand_in.run(*common, "--batch_size=4") == 0
    batches = [8] * 5 + [2] * 30 + [20] * 5 + [4] * 10
    of_first_batch = [sum(batches[:step]) // 8 for step in range(len(batches))]
    expected = [0.01 * (n / 6 if n < 6 else (1 + math.cos(math.pi * (n - 6) / 24)) / 2) for n in of_first_batch]
    assert [step["lr"] for step in metrics("out")] == pytest.approx(expected, rel=1e-5)


def test_a_mistyped_load_checkpoint_is_refused_unless_the_run_will_write_it(monkeypatch, capsys):
    stand_in = StandIn(monkeypatch)
    Path("empty").mkdir()
    for mistyped in ("./earlier/chekpoint", "empty"):
        assert stand_in.run(RESUME, f"--load_checkpoint={mistyped}") == 2
        assert f"no weights, at '{mistyped}'" in capsys.readouterr().err
    for steps in (1, 2):
        assert stand_in.run(RESUME, "--load_checkpoint=out/checkpoint", steps=steps) == 0
    assert saved_steps("CKP") == [1, 2]


def test_a_run_that_started_from_another_runs_checkpoint_resumes_as_itself(monkeypatch):
    stand_in = StandIn(monkeypatch)
    assert (
        stand_in.run("--output_dir=pretrained", steps=9) == 0 == stand_in.run("--load_checkpoint=pretrained", steps=2)
    )
    assert stand_in.run("--load_checkpoint=pretrained", RESUME, steps=4) == 0
    assert [step["step"] for step in metrics("out")] == [1, 2, 3, 4]


def test_a_model_folders_own_weights_win_and_a_test_run_is_asked_which_it_means(monkeypatch):
    torch_model("llama", "model")
    stand_in = StandIn(monkeypatch)
    assert stand_in.run("--output_dir=model") == 0

    def weights(**overrides):
        return ready_job(stand_in.recipe, {"output_dir": "model"} | overrides).weights

    assert (
        weights().is_pretrained
        and weights(output_dir="new", load_checkpoint="model", resume_training=True).is_pretrained
    )
    testing = {"run_mode": "eval", "eval_dataset": load_recipe(stand_in.recipe).train_dataset.model_dump()}
    for mode in ("eval", "predict"):
        with pytest.raises(InputError, match=r"which weights are meant.*--load_checkpoint model/checkpoint for"):
            weights(**testing | {"run_mode": mode})
    assert weights(**testing, load_checkpoint="model/checkpoint").folder.name == "CKP-00000001"
    assert (
        weights(**testing, load_checkpoint="model").is_pretrained and weights(**testing, output_dir="new").is_pretrained
    )


def test_evaluation_data_is_evaluated_unless_it_is_a_placeholder_or_switched_off():
    recipe = small_recipe(".", random_samples([8]))
    with_data = with_overrides(recipe, {"eval_dataset": recipe.train_dataset.model_dump()})
    assert "eval_dataset" in ready_job(with_data).samplers and not recipe.evaluates
    assert not with_overrides(with_data, {"do_eval": False}).evaluates
    assert not with_overrides(with_data, {"eval_dataset.data_loader.data_files": ""}).evaluates


@registry.register("callback")
class WrittenForMindSpore(Callback):
    def on_train_step_end(self, run_context):
        pass

    def begin(self, run_context):
        pass

    def on_step_end(self, trainer, metrics):
        self.on_new_loss(metrics["loss"])

    def on_new_loss(self, loss):
        pass


def test_a_hook_that_would_never_be_called_is_refused_naming_ours():
    with pytest.raises(InputError) as refusal:
        ready_job(small_recipe(".", random_samples([8]), {"callbacks": [{"type": "WrittenForMindSpore"}]}))
    step_end, begin = refusal.value.problems
    assert "callbacks.0: WrittenForMindSpore.on_train_step_end" in step_end and "Use on_step_end(" in step_end
    assert "Use on_train_begin(" in begin


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("recipe", "key", "value", "named"),
    [
        ("llama/tiny", f"{SETTINGS}.seq_length", 10**9, "seq_length"),
        ("qwen3/tiny", "train_dataset.data_loader.handler.1.seq_length", 10**9, "seq_length"),
        ("pangu_alpha/tiny", f"{SETTINGS}.num_layers", 10**6, "num_hidden_layers"),
        ("mllama/tiny", f"{SETTINGS}.vision_model.model_config.num_global_layers", 10**6, "num_global_layers"),
        ("qwen3_moe/tiny", f"{SETTINGS}.num_experts", 10**8, "num_experts"),
        ("bloom/tiny", f"{SETTINGS}.vocab_size", 10**10, "vocab_size"),
        ("llama/tiny", "epochs", 10**9, "runner_config.epochs"),
        ("llama/tiny", "epochs", 10**7, "steps"),
        ("llama/tiny", "batch_size", 10**9, "runner_config.batch_size"),
    ],
)
def test_an_absurd_size_is_refused_against_its_limit(capsys, command, recipe, key, value, named):
    assert main([command, f"--config={recipe}", "--device_target=CPU", f"--{key}={value}"]) == 2
    assert any(named in line and "the limit is" in line for line in capsys.readouterr().err.splitlines())


@pytest.mark.parametrize("command", ["check", "run"])
def test_an_output_dir_that_cannot_be_written_is_refused(capsys, command):
    Path("read_only").mkdir(0o555)
    folder = "/proc/self" if os.geteuid() == 0 else "read_only"  # permissions do not bind root
    for output in (folder, f"{folder}/new"):
        assert main([command, "--config=llama/tiny", "--device_target=CPU", f"--output_dir={output}"]) == 2
        assert "output_dir: cannot write to" in capsys.readouterr().err
