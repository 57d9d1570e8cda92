"""The run's length, its best checkpoint and early stopping, on the real loop with scripted evaluations."""

import json
import math
import shutil
import signal
from pathlib import Path

import pytest
from stand_in import Killed, StandIn, kill, monitors, saved_steps

from mindtrain.checkpoint.outcome import read_outcome
from mindtrain.checkpoint.results import result_at
from mindtrain.errors import InputError
from mindtrain.training.trainer import Trainer

OUT = Path("out")
LOSSES = [9, 5, 4, 2, 3, 2, 2.5, 1, 6, 7, 8, 9, 9]
"""The evaluation's loss after each number of steps. Step 5 only equals step 3, and step 7 beats both."""


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stand_in = StandIn(monkeypatch, rows=3)

    def run(*words, losses=LOSSES, steps=12, events=None):
        figures = lambda trainer: {"eval_loss": losses[trainer.step], "eval_perplexity": -losses[trainer.step]}  # noqa: E731
        monkeypatch.setattr(Trainer, "evaluate", figures)
        evaluating = ["--train_dataset.validation_split", 1, "--eval_step_interval", 1]
        return stand_in.run(*evaluating, *words, steps=steps, events=events)

    return run


def lines():
    return [json.loads(line) for line in (OUT / "metrics.jsonl").read_text().splitlines()]


def result_step():
    return int(result_at(OUT, must_be_final=True).name[-8:])


def ending():
    outcome = read_outcome(OUT)
    return outcome.state, outcome.step, outcome.best and outcome.best.step


COSINE = "--lr_schedule={type: CosineWithWarmUpLR, learning_rate: 1, warmup_steps: 0, lr_end: 0}"


@pytest.mark.parametrize(("epochs", "max_steps"), [(12, 4), (1, 6)])
def test_max_steps_replaces_the_epochs_and_the_schedule_spans_it(run, epochs, max_steps):
    assert run(COSINE, "--max_steps", max_steps, steps=epochs) == 0
    rates = [(1 + math.cos(math.pi * update / max_steps)) / 2 for update in range(max_steps)]
    assert [line["lr"] for line in lines()] == pytest.approx(rates, abs=1e-6)
    assert ending() == ("finished", max_steps, None)


def test_stop_step_keeps_the_whole_schedule_and_the_run_can_go_on(run):
    assert run(COSINE, "--runner_config.stop_step", 3, steps=8) == 0
    assert len(lines()) == 3
    assert run(COSINE, "--resume_training", True, steps=8) == 0
    rates = [(1 + math.cos(math.pi * update / 8)) / 2 for update in range(8)]
    assert [line["lr"] for line in lines()] == pytest.approx(rates, abs=1e-6)


def test_a_resume_with_fewer_steps_than_were_done_trains_nothing(run):
    assert run("--max_steps", 4) == 0
    assert run("--max_steps", 2, "--resume_training", True) == 0
    assert (len(lines()), result_step()) == (4, 4)


def test_the_starting_weights_are_evaluated_once_and_apart_from_the_steps(run):
    assert run(steps=2) == 0
    assert run("--resume_training", True, losses=[0, *LOSSES[1:]], steps=3) == 0
    assert json.loads((OUT / "first_evaluation.json").read_text())["eval_loss"] == 9
    assert [line["step"] for line in lines()] == [1, 2, 3]

    assert run("--eval_on_start", False, steps=1) == 0
    assert not (OUT / "first_evaluation.json").exists()
    assert json.loads((OUT / "first_evaluation.1.json").read_text())["eval_loss"] == 9
    assert read_outcome(OUT / "outcome.1.json").step == 3


@pytest.mark.parametrize("is_async", [False, True])
def test_the_best_is_kept_beside_the_newest_and_is_the_result(run, is_async):
    assert run("--keep_best", True, monitors((2, 2)), "--callbacks.0.async_save", is_async) == 0
    assert saved_steps() == [7, 10, 12]
    assert (result_step(), ending()) == (7, ("finished", 12, 7))


@pytest.mark.parametrize(
    ("words", "last", "best"),
    [
        (["--early_stopping", 3], 6, 3),
        (["--early_stopping", 4], 11, 7),
        # Against the marks 5 and 2, only step 3 gains over 1.5. The slightly better step 7 is still the one kept.
        (["--early_stopping", "{patience: 4, min_delta: 1.5}"], 7, 7),
        (["--early_stopping", 2, "--keep_best", "{figure: perplexity, greater_is_better: True}"], 5, 3),
    ],
)
def test_early_stopping_ends_the_run_with_success(run, words, last, best):
    assert run(*words) == 0
    assert ending() == ("stopped_early", last, best)
    assert (saved_steps("CKP"), result_step()) == (sorted({best, last}), best)


@pytest.mark.parametrize("broken_step", range(2, 12))
@pytest.mark.parametrize("event", [kill, lambda: signal.raise_signal(signal.SIGTERM)])
def test_a_resume_stops_at_the_same_step_with_the_same_best(run, broken_step, event):
    words = ["--early_stopping", 4, "--resume_training", True, monitors((2, 1))]
    try:
        code = run(*words, events={broken_step: event})
    except Killed:
        code = 1
    assert code == (0 if broken_step == 11 and event is not kill else 1)
    assert run(*words) == 0
    assert ending() == ("stopped_early", 11, 7)
    assert (saved_steps(), result_step()) == ([7, 11], 7)
    assert [line["step"] for line in lines()] == list(range(1, 12))


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(run):
    assert run("--early_stopping", 3) == 0
    assert run("--early_stopping", 3, "--resume_training", True) == 0
    assert ending() == ("stopped_early", 6, 3)
    assert run("--early_stopping", 4, "--resume_training", True) == 0
    assert ending() == ("stopped_early", 11, 7)


def test_another_figure_is_not_compared_with_the_old_one(run):
    assert run("--keep_best", True, steps=8) == 0
    assert run("--keep_best", "perplexity", "--resume_training", True, steps=10) == 0
    assert (result_step(), saved_steps("CKP")) == (10, [7, 8, 10]), "the earlier figure's best is not deleted"


def test_stop_step_adds_no_evaluation_that_would_use_up_the_patience(run):
    words, losses = ["--early_stopping", 2, "--eval_step_interval", 2], [9, 8, 7, 6, 5, 5.5, 5.6, 5.7, 4, 3, 3, 3, 2]
    assert run(*words, "--runner_config.stop_step", 5, losses=losses) == 0
    assert run(*words, "--resume_training", True, losses=losses) == 0
    assert ending() == ("finished", 12, 12)


def test_a_figure_that_is_not_finite_never_wins(run):
    assert run("--early_stopping", 2, losses=[9, math.nan, 5, -math.inf, math.nan]) == 0
    assert ending() == ("stopped_early", 4, 2)


def test_a_lost_best_checkpoint_is_not_silently_replaced(run, capsys):
    assert run("--keep_best", True, steps=9) == 0
    shutil.rmtree(OUT / "checkpoint" / "CKP-00000007")
    with pytest.raises(InputError, match="that of step 7, is missing"):
        result_at(OUT)
    assert run("--keep_best", True, "--resume_training", True) == 0
    assert "only later evaluations compete" in capsys.readouterr().out
    assert result_step() == 10


def test_a_resume_in_another_folder_must_take_the_best_along_or_give_it_up(run, capsys):
    assert run("--keep_best", True, steps=9) == 0
    OUT.rename("earlier")
    words = ["--keep_best", True, "--resume_training", True, "--load_checkpoint", "earlier"]
    assert run(*words) == 2
    assert "CKP-00000007, is not in output_dir" in capsys.readouterr().err
    assert run(*words, "--accept_changes", "keep_best") == 0 and result_step() == 10

    shutil.rmtree(OUT)
    shutil.copytree("earlier/checkpoint/CKP-00000007", OUT / "checkpoint/CKP-00000007")
    assert run(*words) == 0 and result_step() == 7


def test_a_run_that_only_made_things_worse_says_so(run, capsys):
    assert run("--keep_best", True, losses=[1, 3, 2], steps=1) == 0
    assert run("--keep_best", True, "--resume_training", True, losses=[1, 3, 2], steps=2) == 0
    assert "eval_loss was 1 before it, and 2 at best" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--keep_best", "los"], "has no eval_los. Did you mean 'eval_loss'?"),
        (["--early_stopping", True, "--do_eval", False], "early_stopping: it goes by evaluations"),
        (["--early_stopping", 0], "early_stopping.patience: should be greater than or equal to 1"),
        (["--max_steps", 10**12], "runner_config.max_steps"),
    ],
)
def test_wrong_keys_are_refused_before_the_run_begins(run, capsys, words, message):
    assert run(*words) == 2
    assert message in capsys.readouterr().err
    assert not (OUT / "metrics.jsonl").exists()


def test_the_outcome_tells_a_signal_from_a_failure(run):
    assert run(events={3: lambda: signal.raise_signal(signal.SIGTERM)}) == 1
    assert ending() == ("stopped", 3, None)
    assert "SIGTERM" in read_outcome(OUT).reason
    with pytest.raises(ZeroDivisionError):
        run(events={2: lambda: 1 / 0})
    assert ending() == ("failed", 1, None)
    assert "ZeroDivisionError" in read_outcome(OUT).reason
