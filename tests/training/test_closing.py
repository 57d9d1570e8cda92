"""The lines with which a run ends, when its output is not a terminal."""

import json
import shlex
import signal
from pathlib import Path

import pytest
from helpers import ready_job
from stand_in import NOT_FINITE, StandIn, monitors

from mindtrain.checkpoint.description import Description
from mindtrain.cli import closing, main
from mindtrain.training.describing import description_record


def commands(printed):
    return [shlex.split(line)[1:] for line in printed.partition("\nNext:\n")[2].splitlines()]


def stop():
    signal.raise_signal(signal.SIGTERM)


def test_every_command_that_is_offered_works_whatever_the_folder_is_called(monkeypatch, capsys):
    job, folder = StandIn(monkeypatch), "-it's $(a) run"
    assert job.run(f"--output_dir={folder}", steps=3, events={2: stop}) == 1
    resume, report = commands(capsys.readouterr().out)
    job.events = {}
    assert main(report) == 0 and main(resume) == 0
    printed = capsys.readouterr().out
    assert "after step 2 of 3" in printed and "\nFinished 3 steps.\n" in printed and "\r" not in printed
    assert "{ Epoch:[  3/  3], step:[    1/    1], loss" in printed and not Path(folder, "run.log").exists()
    chat, report, export = commands(printed)
    assert chat == ["chat", f"./{folder}"] and main(report) == 0 and main(export) == 0
    assert json.loads(Path(folder, "exported/config.json").read_text())["model_type"] == "llama"
    assert job.run(f"--output_dir={folder}", steps=1) == 0 and main(commands(capsys.readouterr().out)[2]) == 0


def test_a_diverged_run_is_offered_only_its_report_and_a_refused_one_nothing(monkeypatch, capsys):
    job = StandIn(monkeypatch)
    assert job.run("--runner_config.max_non_finite_steps=1", steps=9, events={1: NOT_FINITE}) == 1
    printed = capsys.readouterr().out
    assert "\nFailed at step " in printed and commands(printed) == [["report", "out"]]
    assert job.run("--load_checkpoint=absent") == 2 and "Results" not in capsys.readouterr().out


def test_a_run_that_ends_in_a_traceback_still_says_how_to_resume(monkeypatch, capsys):
    with pytest.raises(ZeroDivisionError):
        StandIn(monkeypatch).run(monitors((1, 1)), steps=3, events={3: lambda: 1 / 0})
    assert commands(capsys.readouterr().out)[0][-2:] == ["--resume_training", "True"]


@pytest.mark.parametrize("word", ["--download_dir=unused://me:hunter2@place", "--download_dir=api_key=hunter2"])
def test_a_command_that_may_hold_a_credential_is_not_repeated(monkeypatch, capsys, word):
    assert StandIn(monkeypatch).run(word, steps=3, events={2: stop}) == 1
    printed = capsys.readouterr().out
    assert "give the same command with --resume_training True" in printed and "hunter2" not in printed


def test_a_reward_model_is_offered_no_chat(monkeypatch, capsys):
    record = description_record(ready_job("bloom/tiny"))
    assert (record["model"]["family"], record["model"]["task"]) == ("Bloom", "reward")
    monkeypatch.setattr(closing, "read_description", lambda _: Description(**record["model"]))
    assert StandIn(monkeypatch).run(steps=1) == 0
    assert [command[0] for command in commands(capsys.readouterr().out)] == ["report", "export"]
