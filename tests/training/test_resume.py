"""Stopping and going on: after a request, a crash, damage, or a change to the recipe."""

import errno
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import metrics, random_samples, save_recipe, small_recipe
from kill_and_resume import kill_and_resume

from mindtrain import registry
from mindtrain.checkpoint import saving
from mindtrain.checkpoint.manifest import Health
from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.data.sampler import Position, Sampler
from mindtrain.errors import InputError
from mindtrain.training.callbacks import Callback
from mindtrain.training.divergence import DivergenceWatch
from mindtrain.training.resume import resume_candidates
from mindtrain.training.run_folder import RunFolder
from mindtrain.training.throughput import TIMED


@registry.register("callback")
class Terminate(Callback):
    def __init__(self, at: int):
        self.at = at

    def on_step_end(self, trainer, metrics):
        if metrics["step"] == self.at:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Three shuffled epochs of five steps, with dropout and a checkpoint at every step."""
    folder = tmp_path_factory.mktemp("unbroken")
    overrides = {
        "model.model_config.attention_dropout": 0.1,
        "train_dataset.data_loader.shuffle": True,
        "runner_config": {"epochs": 3, "batch_size": 2},
        "lr_schedule": {"type": "cosine", "learning_rate": 0.01, "warmup_steps": 2},
        "callbacks": [
            {"type": "CheckpointMonitor", "prefix": "run", "save_checkpoint_steps": 1, "keep_checkpoint_max": 7}
        ],
    }
    recipe = save_recipe(small_recipe(folder, random_samples(range(4, 14)), overrides), folder / "recipe.yaml")
    assert main(["run", "--config", recipe]) == 0
    return recipe, folder / "output"


def run(unbroken, *words):
    return main(["run", "--config", unbroken[0], "--output_dir", "out", *map(str, words)])


def saved(output="out"):
    return sorted(folder.name for folder in Path(output, "checkpoint").iterdir())


def assert_ends_like(expected):
    assert [step | dict.fromkeys(TIMED) for step in metrics("out")] == [
        step | dict.fromkeys(TIMED) for step in metrics(expected)
    ]
    last = "checkpoint/run-00000015/rank_0.safetensors"
    assert Path("out", last).read_bytes() == (expected / last).read_bytes()


def copy_up_to(step, output):
    shutil.copytree(output, "out")
    for later in range(step + 1, 16):
        shutil.rmtree(f"out/checkpoint/run-{later:08d}")


def test_only_the_newest_checkpoints_are_kept(unbroken):
    assert saved(unbroken[1]) == [f"run-{step:08d}" for step in range(9, 16)]


def test_sigterm_saves_and_the_resumed_run_is_the_unbroken_one(unbroken, capsys):
    resuming = ("--resume_training", True, "--callbacks.0.save_checkpoint_steps", 100, "--callbacks.0.async_save", True)
    assert run(unbroken, *resuming, "--callbacks.1", "{type: Terminate, at: 7}") == 1
    printed = capsys.readouterr()
    assert "starts afresh" in printed.out and "saved after step 7" in printed.err and saved() == ["run-00000007"]
    assert run(unbroken, *resuming) == 0
    assert_ends_like(unbroken[1])


def test_a_truncated_step_10_falls_back_on_9_and_a_good_one_is_used(unbroken, capsys):
    copy_up_to(10, unbroken[1])
    os.truncate("out/checkpoint/run-00000010/rank_0.safetensors", 5000)
    assert run(unbroken, "--resume_training", True, "--callbacks.1", "{type: Terminate, at: 10}") == 1
    printed = capsys.readouterr().out
    assert "WARNING - Cannot resume from out/checkpoint/run-00000010" in printed and "truncated" in printed
    assert "Resuming from out/checkpoint/run-00000009" in printed and "run-00000010.set_aside" in saved()
    assert run(unbroken, "--resume_training", True, "--load_checkpoint", "out/checkpoint") == 0
    assert "Resuming from out/checkpoint/run-00000010" in capsys.readouterr().out
    assert_ends_like(unbroken[1])


def test_nothing_that_verifies_is_an_error_and_not_a_fresh_start(unbroken, capsys):
    copy_up_to(9, unbroken[1])
    Path("out/checkpoint/run-00000009/manifest.json").write_text("{")
    assert run(unbroken, "--resume_training", True) == 2
    assert "no checkpoint verifies" in capsys.readouterr().err and saved() == ["run-00000009"]


def test_with_another_batch_the_rate_goes_on_from_the_same_rows(unbroken):
    assert run(unbroken, "--load_checkpoint", unbroken[1], "--resume_training", "run-00000012", "--batch_size", 1) == 0
    rates = [step["lr"] for step in metrics(unbroken[1])[12:]]
    assert [step["lr"] for step in metrics("out")] == np.repeat(rates, 2).tolist()


def test_after_a_batch_change_no_row_is_repeated():
    before = Sampler(20, 4, shuffle=True)
    after = Sampler(20, 6, shuffle=True, start=before.position(2))
    assert before.position(2) == Position(2, 0, 8) and after.total_steps(epochs=2) == 2 + 2 + 3
    seen = np.concatenate([before.indices(0), before.indices(1), after.indices(2), after.indices(3)])
    assert sorted(seen) == list(range(20)) and after.place_in_epoch(4) == (2, 1)


def test_a_fresh_run_keeps_the_earlier_runs_files_and_a_full_disk_its_own_last_good_one(unbroken, capsys, monkeypatch):
    shutil.copytree(unbroken[1], "out")
    write = saving.write_tensors

    def fill_up_at_step_3(path, *arguments):
        checksums = write(path, *arguments)
        if path.parent.name.endswith("3"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return checksums

    monkeypatch.setattr(saving, "write_tensors", fill_up_at_step_3)
    assert run(unbroken, "--callbacks.0.keep_checkpoint_max", 1, "--model.model_config.attention_dropout", 0) == 1
    assert (
        "No space left on device. The last good checkpoint is out/checkpoint/run_1-00000002" in capsys.readouterr().err
    )
    assert saved() == [*saved(unbroken[1]), "run_1-00000002"]
    assert Path("out/metrics.1.jsonl").read_bytes() == (unbroken[1] / "metrics.jsonl").read_bytes()
    assert metrics("out")[0]["loss"] != metrics(unbroken[1])[0]["loss"], "dropout had no effect"


def test_where_a_resumed_run_looks(unbroken):
    shutil.copytree(unbroken[1], "out")

    def newest(**overrides):
        found = resume_candidates(load_recipe(unbroken[0], {"resume_training": True, "output_dir": "out"} | overrides))
        return found[0].name if found else None

    assert newest() == newest(load_checkpoint="out/checkpoint/run-00000009") == "run-00000015"
    assert newest(output_dir=".", load_checkpoint="out/checkpoint") == "run-00000015"
    assert newest(resume_training="run-00000009") == "run-00000009"
    Path("out/run_id").write_text("a later run, which saved nothing")
    with pytest.raises(InputError, match="run-00000015 is an earlier run's"):
        newest()
    assert newest(load_checkpoint="out") == "run-00000015"


def test_two_live_runs_cannot_share_a_folder(unbroken, capsys):
    with RunFolder(load_recipe(unbroken[0], {"output_dir": "out"})).locked():
        assert run(unbroken) == 2
    assert "another run is using 'out'" in capsys.readouterr().err


def test_a_run_of_non_finite_losses_stops(unbroken, capsys):
    words = ("--lr_schedule", "{type: constant, learning_rate: 1e38}", "--runner_config.max_non_finite_steps", 3)
    words += ("--callbacks", "[]")  # a save would see the weights, and stop the run sooner
    assert run(unbroken, *words) == 1
    assert "not finite for 3 steps in a row" in capsys.readouterr().err
    assert [step["overflow"] for step in metrics("out")][-4:] == [False, True, True, True]


def test_a_falling_loss_scale_is_not_divergence_until_it_stops_falling():
    watch = DivergenceWatch(limit=2, vocab_size=100, health=Health())
    for power in [*range(32, -1, -1), 0]:
        watch.see({"step": 1, "loss": 3.0, "overflow": True, "loss_scale": 2.0**power})
    assert not watch.has_diverged
    watch.see({"step": 2, "loss": 3.0, "overflow": True, "loss_scale": 1.0})
    assert watch.is_hopeless and "2 steps in a row" in watch.cause


def test_a_killed_run_ends_bit_identical(tmp_path):
    """test_cluster.py has two workers go on from a save that was cut short."""
    result = kill_and_resume(tmp_path, kills=2, workers=1)
    assert result["same_metrics"] and result["same_state"]
