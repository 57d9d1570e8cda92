"""However a run ends, its weights are there; and nothing is deleted unless something healthy supersedes it."""

import errno
import fcntl
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from helpers import metrics
from safetensors.numpy import load_file
from stand_in import ABSURD, HUGE, NONE, NOT_FINITE, WORSE, Killed, StandIn, kill, monitors, saved_steps, stamp_of

from mindtrain import registry
from mindtrain.checkpoint import saving
from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.data.causal import CausalLanguageModelDataset
from mindtrain.errors import InputError
from mindtrain.training.callbacks import Callback
from mindtrain.training.run_folder import RunFolder

RESUME = "--resume_training=True"


@pytest.fixture
def stand_in(monkeypatch):
    return StandIn(monkeypatch)


def exported_serial(source="out"):
    """Return None if the export is refused."""
    shutil.rmtree("exported", ignore_errors=True)
    if code := main(["export", source, "exported"]):
        assert code == 2
        return None
    return int(load_file("exported/model.safetensors")["model.norm.weight"][0])


@registry.register("callback")
class RaiseAt(Callback):
    def __init__(self, step: int, exits: bool = False):
        self.step, self.error = step, SystemExit(0) if exits else ZeroDivisionError("the user's own")

    def on_step_end(self, trainer, metrics):
        if metrics["step"] == self.step:
            raise self.error


def test_a_recipe_without_a_monitor_leaves_its_weights_and_prunes_nothing(stand_in):
    assert stand_in.run("--callbacks=[{type: CheckpointMonitor, save_checkpoint_steps: 1}]", steps=4) == 0
    assert stand_in.run(RESUME, steps=9) == 0
    assert saved_steps("CKP") == [1, 2, 3, 4, 9]
    assert exported_serial() == stamp_of("out/checkpoint/CKP-00000009")[0]


@pytest.mark.parametrize(
    ("callbacks", "prefix", "kept"), [(monitors((2, 2)), "c", [4, 6, 7]), ("--callbacks=[]", "CKP", [5, 7])]
)
def test_an_hour_without_a_save_brings_one_that_displaces_no_other(stand_in, monkeypatch, callbacks, prefix, kept):
    clock, hours = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * len(hours))
    with pytest.raises(Killed):
        stand_in.run(callbacks, steps=9, events=dict.fromkeys((3, 5, 7), lambda: hours.append(1)) | {8: kill})
    assert saved_steps(prefix) == kept


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGXCPU])
def test_a_signal_saves_the_step_under_way(stand_in, capsys, number):
    before = signal.signal(number, signal.SIG_DFL)  # nohup, or a shell, may have switched it off
    try:
        assert stand_in.run(steps=9, events={3: lambda: os.kill(os.getpid(), number)}) == 1
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert f"Stopped by {number.name}, and saved after step 3" in capsys.readouterr().err and saved_steps("CKP") == [3]


@pytest.mark.parametrize(("exits", "error"), [(False, ZeroDivisionError), (True, SystemExit)])
def test_a_callbacks_exception_comes_out_after_a_save(stand_in, exits, error):
    with pytest.raises(error):
        stand_in.run(f"--callbacks=[{{type: RaiseAt, step: 3, exits: {exits}}}]", steps=9)
    assert saved_steps("CKP") == [3] and len(metrics("out")) == 3


def test_rows_that_cannot_be_read_end_the_run_after_a_save(stand_in, monkeypatch, capsys):
    batch = CausalLanguageModelDataset.batch

    def failing(self, slots, step_rows, step):
        if step == 4:
            raise InputError("The fifth step's file has gone.")
        return batch(self, slots, step_rows, step)

    monkeypatch.setattr(CausalLanguageModelDataset, "batch", failing)
    assert stand_in.run(steps=9) == 2
    assert "file has gone" in capsys.readouterr().err and saved_steps("CKP") == [4]


@pytest.mark.parametrize("damage", [ABSURD, NOT_FINITE, HUGE])
def test_a_diverged_run_fails_and_goes_on_from_its_last_good_checkpoint(stand_in, capsys, damage):
    assert stand_in.run(monitors((2, 1)), steps=11, events={6: damage}) == 1
    assert "The last good checkpoint is out/checkpoint/c-00000004." in capsys.readouterr().err
    assert exported_serial() is None and "c-00000004" in capsys.readouterr().err
    assert stand_in.run(monitors((2, 1)), RESUME, steps=11) == 0
    assert saved_steps() == [11] and stamp_of("out/checkpoint/c-00000011")[1] == NONE


def test_a_run_that_was_never_healthy_is_not_resumed_unless_by_name(stand_in, capsys):
    assert stand_in.run(steps=3, events={1: NOT_FINITE}) == 1 and "no good checkpoint" in capsys.readouterr().err
    assert stand_in.run(RESUME, steps=6) == 2 and "had diverged" in capsys.readouterr().err
    assert stand_in.run("--resume_training=CKP-00000003", steps=6, events={4: NONE}) == 0


def test_a_loss_that_only_rises_keeps_the_checkpoint_from_before_until_it_has_recovered(stand_in):
    assert stand_in.run(monitors((5, 2)), steps=60, events={30: WORSE}) == 0
    assert saved_steps() == [25, 55, 60]
    assert stand_in.run(monitors((5, 2)), RESUME, steps=70) == 0
    assert saved_steps() == [25, 65, 70]
    assert stand_in.run(monitors((5, 2)), RESUME, steps=130, events={71: NONE}) == 0
    assert saved_steps() == [125, 130]


def test_two_monitors_with_one_prefix_each_keep_their_own(stand_in):
    assert stand_in.run(monitors((1, 2), (4, 100)), steps=14) == 0
    assert saved_steps() == [4, 8, 12, 13, 14]


def test_only_a_save_that_is_marked_unfinished_is_deleted(stand_in, capsys):
    assert stand_in.run(monitors((1, 9)), steps=4) == 0
    for step in (1, 3, 4):
        Path(f"out/checkpoint/c-0000000{step}/manifest.json").unlink()
    Path("out/checkpoint/c-00000004/.unfinished").touch()
    assert exported_serial() is None and "c-00000003 has no manifest" in capsys.readouterr().err
    assert stand_in.run(monitors((1, 1)), RESUME, steps=3) == 0
    kept = sorted(path.parent.name for path in Path("out/checkpoint").glob("*/rank_0.safetensors"))
    assert kept == ["c-00000001", "c-00000003", "c-00000003.set_aside"]
    Path("out/checkpoint/c-00000003/manifest.json").unlink()
    assert stand_in.run(monitors((1, 1)), RESUME, steps=5) == 2 and "has no manifest" in capsys.readouterr().err


def test_a_damaged_old_manifest_neither_changes_the_prefix_nor_stops_the_pruning(stand_in):
    assert stand_in.run(monitors((1, 3)), steps=3) == 0
    Path("out/checkpoint/c-00000001/manifest.json").write_text("{")
    assert stand_in.run(monitors((1, 3)), RESUME, steps=6) == 0
    assert sorted(path.name[-1] for path in Path("out/checkpoint").iterdir()) == list("456") and saved_steps()


def test_an_edited_manifest_is_damage_but_a_reformatted_one_is_not(stand_in, capsys):
    assert stand_in.run(steps=2) == 0
    manifest = Path("out/checkpoint/CKP-00000002/manifest.json")
    values = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(values, indent=2, sort_keys=True).replace("10000.0", "10000"))
    assert exported_serial()
    values["model"]["settings"]["rope_theta"] = 500
    manifest.write_text(json.dumps(values))
    assert exported_serial() is None and "does not match its checksum" in capsys.readouterr().err


def test_export_does_not_pass_off_an_earlier_runs_or_an_earlier_steps_weights(stand_in, capsys):
    assert stand_in.run(monitors((2, 9)), steps=2) == 0
    for dies_at, complaint in ((2, "c-00000002 is an earlier run's"), (4, "has reached step 3")):
        with pytest.raises(Killed):
            stand_in.run(monitors((2, 9)), steps=9, events={dies_at: kill})
        assert exported_serial() is None and complaint in capsys.readouterr().err
    assert exported_serial("out/checkpoint/c_1-00000002") == stamp_of("out/checkpoint/c_1-00000002")[0]


def test_a_file_system_without_locks_still_takes_one_run_at_a_time(stand_in, monkeypatch, capsys):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with RunFolder(load_recipe(stand_in.recipe, {"output_dir": "out"})).locked():
        claim = Path("out/.claim").read_text()
        assert stand_in.run() == 2 and "another run is using 'out'" in capsys.readouterr().err
    no_such_process = Path("/proc/sys/kernel/pid_max").read_text().strip()
    Path("out/.claim").write_text(claim.replace(str(os.getpid()), no_such_process, 1))
    assert stand_in.run() == 0


@pytest.mark.parametrize("seed", range(6))
def test_after_any_history_the_newest_healthy_weights_are_there_and_export_gives_those_or_refuses(
    stand_in, monkeypatch, seed
):
    rng, history, saves, unseen = random.Random(seed), [], [], set()
    operations_left = float("inf")

    def dying(operation):
        def counted(*arguments, **keywords):
            nonlocal operations_left
            if (operations_left := operations_left - 1) < 0:
                raise Killed
            return operation(*arguments, **keywords)

        return counted

    def noting(path, manifest, save=saving.save_manifest):
        try:
            save(path, manifest)
        finally:
            if path.name == "manifest.json" and path.exists():
                saves.append((manifest.run, *stamp_of(path.parent)))
                # No loss has yet been computed with the weights that this very step damaged.
                if stand_in.events.get(manifest.progress.step) in (ABSURD, NOT_FINITE):
                    unseen.add(saves[-1][1])

    for name in ("replace", "rename", "unlink", "rmdir", "fsync"):
        monkeypatch.setattr(os, name, dying(getattr(os, name)))
    monkeypatch.setattr(saving, "save_manifest", noting)

    for _ in range(12):
        resumes = bool(history) and rng.random() < 0.8
        start = max(saved_steps("*"), default=0) * resumes
        steps = start + rng.randint(4, 9)
        damage = rng.choice([None, None, ABSURD, NOT_FINITE, HUGE])
        ending = rng.choice([None, None, kill, lambda: os.kill(os.getpid(), signal.SIGTERM)])
        events = {rng.randint(start + 2, steps): ending, rng.randint(start + 1, steps - 1): damage}
        callbacks = monitors(*((rng.randint(1, 3), rng.randint(1, 2)) for _ in range(rng.choice([0, 1, 1, 1, 2]))))
        operations_left = rng.choice([float("inf"), rng.randint(0, 50)])
        history.append((resumes, steps, events, callbacks, operations_left))
        try:
            code = stand_in.run(callbacks, f"--resume_training={resumes}", steps=steps, events=events)
        except Killed:
            code = None
        operations_left = float("inf")

        on_disk = {stamp_of(path.parent)[0] for path in Path("out/checkpoint").glob("*/manifest.json")}
        newest_healthy = {run: serial for run, serial, damage in saves if damage == NONE}
        assert set(newest_healthy.values()) <= on_disk, history
        last_run = Path("out/run_id").read_text().strip() if Path("out/run_id").exists() else None
        serial = exported_serial()
        assert serial in (None, newest_healthy.get(last_run), *unseen), history
        if code == 0:
            assert serial == saves[-1][1] and saves[-1][2] == NONE, history
