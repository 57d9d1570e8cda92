"""Weights & Biases and SwanLab: what the real clients store offline, and clients that fail in every way."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import psutil
import pytest
import yaml
from helpers import metrics
from stand_in import StandIn

from mindtrain import load_recipe
from mindtrain.cli import main
from mindtrain.errors import InputError
from mindtrain.training.trainer import Trainer

pytestmark = pytest.mark.slow

SECRET = "hf_notForAnyTracker"
EVALUATED = ("--do_eval=True", "--eval_step_interval=2", "--eval_dataset.data_loader.type=HFDataLoader")
EVALUATED += ("--eval_dataset.data_loader.path=json", "--eval_dataset.data_loader.data_files=data.jsonl")


@pytest.fixture(autouse=True)
def _stay_on_this_machine(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "SWANLAB_"))]:
        monkeypatch.delenv(name)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline"}
    for name, value in (offline | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)


def entries(path):
    """Both clients write LevelDB's log format after a header of seven bytes."""
    data, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := -place % 32768) and room < 7:
            place += room
            continue
        checksum, size, kind = struct.unpack_from("<IHB", data, place)
        part, place = data[place + 7 : place + 7 + size], place + 7 + size
        assert zlib.crc32(bytes([kind]) + part) == checksum
        pending += part
        if kind in (1, 4):
            yield pending
            pending = b""


def stored(client, path):
    """Decode in another process, because the clients are kept out of the one that trains."""
    module = {"wandb": "wandb.proto.wandb_internal_pb2", "swanlab": "swanlab.proto.swanlab.record.v1.record_pb2"}
    code = (
        f"import json, sys; from {module[client]} import Record; from google.protobuf import json_format as f\n"
        "print(json.dumps([[f.MessageToDict(Record.FromString(bytes.fromhex(e))) for e in file] "
        "for file in json.load(sys.stdin)]))"
    )
    files = json.dumps([[entry.hex() for entry in entries(file)] for file in path])
    return json.loads(subprocess.run([sys.executable, "-c", code], input=files, text=True, stdout=-1).stdout)


def wandb_runs():
    for records in stored("wandb", sorted(Path("out/wandb").glob("offline-run-*/*.wandb"))):
        (run,), (ending,) = ([record[kind] for record in records if kind in record] for kind in ("run", "exit"))
        rows = [wandb_items(record["history"]["item"]) for record in records if "history" in record]
        summary = wandb_items(item for record in records for item in record.get("summary", {}).get("update", []))
        assert any(record.get("metric", {}).get("stepMetric") == "step" for record in records)
        values = {(name, row["step"]): value for row in rows for name, value in row.items()}
        config = wandb_items(run["config"]["update"]) | {"outcome": summary["outcome"]}
        yield (run["runId"], run["project"], run["displayName"]), config, values, ending.get("exitCode", 0)


def wandb_items(items):
    return {item.get("key") or ".".join(item["nestedKey"]): json.loads(item["valueJson"]) for item in items}


def swanlab_runs():
    files = sorted(Path("out/swanlab").glob("run-*/*.swanlab"))
    for file, records in zip(files, stored("swanlab", files)):
        (run,), (ending,) = ([record[kind] for record in records if kind in record] for kind in ("start", "finish"))
        scalars = [record["scalar"] for record in records if "scalar" in record]
        values = {(each["key"], int(each.get("step", 0))): each["value"].get("number", 0) for each in scalars}
        config = yaml.safe_load((file.parent / "files/config.yaml").read_text())
        config = {name: entry["value"] for name, entry in config.items()}
        yield (run["id"], run["project"], run["name"]), config, values, ending["state"]


def fail():
    raise OSError("The card fell out.")


def test_a_run_that_is_stopped_fails_and_finishes_is_one_run_in_both_trackers(monkeypatch, capsys):
    job, losses = StandIn(monkeypatch), iter([3.0, 2.5, 2.25])
    monkeypatch.setattr(Trainer, "evaluate", lambda _: {"eval_loss": next(losses)})
    words = (*EVALUATED, "--wandb.project=trial", "--swanlab={project: trial, mode: offline}", "--resume_training=True")
    words += (f"--download_dir=unused://me:{SECRET}@place",)
    handlers, streams = [signal.getsignal(signal.SIGINT)], (sys.stdout, sys.stderr, sys.excepthook)
    assert job.run(*words, steps=4, events={2: lambda: signal.raise_signal(signal.SIGTERM)}) == 1
    with pytest.raises(OSError, match="fell out"):
        job.run(*words, steps=4, events={4: fail})
    first_try = metrics("out")[2]
    assert job.run(*words, steps=4) == 0
    assert [signal.getsignal(signal.SIGINT)] == handlers and (sys.stdout, sys.stderr, sys.excepthook) == streams
    printed = capsys.readouterr().out
    assert "WARNING" not in printed and "wandb sync /" in printed and "swanlab sync /" in printed

    steps, run_id = metrics("out"), Path("out/run_id").read_text().strip()
    by_attempt = ([{"step": 0, "eval_loss": 3.0}, *steps[:2]], [first_try], steps[2:])
    states = ("RUN_STATE_ABORTED", "RUN_STATE_CRASHED", "RUN_STATE_FINISHED")
    for runs, endings in ((list(wandb_runs()), (255, 1, 0)), (list(swanlab_runs()), states)):
        assert [(names, ending) for names, *_, ending in runs] == [((run_id, "trial", "out"), e) for e in endings]
        assert [config["outcome"]["state"] for _, config, *_ in runs] == ["stopped", "failed", "finished"]
        for (_, config, values, _), lines in zip(runs, by_attempt):
            assert config["lr_schedule"]["learning_rate"] == 1e-3
            for name in ("loss", "lr", "tokens_per_second", "eval_loss"):
                expected = {(name, line["step"]): line[name] for line in lines if name in line}
                assert {key: value for key, value in values.items() if key[0] == name} == pytest.approx(expected)
    kept = [path for client in ("wandb", "swanlab") for path in Path("out", client).rglob("*") if path.is_file()]
    assert not [path for path in kept if SECRET.encode() in path.read_bytes() or path.name == "requirements.txt"]


MOCK = """
import json, os, time, types
Settings = dict
open("pid", "w").write(str(os.getpid()))

def reach(place):
    if os.environ["AT"] == place:
        exec(os.environ["DO"])

def init(mode, **_):
    reach("init")
    if mode != "offline":
        reach("online")
    return types.SimpleNamespace(
        offline=True,
        dir="kept/files",
        summary={},
        define_metric=lambda *_, **__: None,
        log=lambda row: reach("log"),
        finish=lambda code: (reach("finish"), open("code", "w").write(str(code))),
    )
"""


def wait_for(name):
    for _ in range(6000):
        if Path(name).exists() and Path(name).read_text():
            return
        time.sleep(0.01)


def use_mock(monkeypatch, at, do):
    Path("mock").mkdir()
    Path("mock/wandb.py").write_text(MOCK)
    monkeypatch.syspath_prepend("mock")
    for name, value in {"PYTHONPATH": str(Path("mock").absolute()), "AT": at, "DO": do}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("at", "do", "said"),
    [
        ("init", "time.sleep(600)", "had not sent everything"),
        ("log", "time.sleep(600)", "had not sent everything"),
        ("finish", "time.sleep(600)", "had not sent everything"),
        ("init", "input('Your key: ')", "has failed: EOFError"),
        ("log", "raise OSError(os.environ['WANDB_API_KEY'])", "has failed: OSError: $WANDB_API_KEY."),
        ("log", "os.kill(os.getpid(), 9)", "has crashed"),
        ("online", "raise OSError('No API key')", "could not go online (OSError: No API key)"),
    ],
)
def test_a_client_that_fails_or_hangs_costs_one_warning(monkeypatch, capsys, at, do, said):
    use_mock(monkeypatch, at, do)
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    events = {2: lambda: wait_for("pid")}
    assert StandIn(monkeypatch).run("--wandb.time_out", 0.5 if "sleep" in do else 60, steps=3, events=events) == 0
    printed = capsys.readouterr().out
    (warning,) = (line for line in printed.splitlines() if "WARNING" in line)
    assert f"Weights & Biases {said}" in warning and len(metrics("out")) == 3
    assert SECRET not in printed + Path("out/wandb/client.log").read_text()
    assert not psutil.pid_exists(int(Path("pid").read_text())) and Path("code").exists() == (at == "online")


def test_a_trainer_that_is_killed_leaves_a_failed_run(monkeypatch):
    use_mock(monkeypatch, "finish", "pass")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    code = (
        "import os, pathlib; from mindtrain.training.trackers.link import Link\n"
        "link = Link('wandb', pathlib.Path('kept'), 60)\n"
        "keys = 'id folder project name default_name team group tags mode recipe'\n"
        "link.send('start', dict.fromkeys(keys.split(), ''))\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    wait_for("code")
    assert Path("code").read_text() == "1"


@pytest.mark.parametrize("client", ["wandb", "swanlab"])
def test_a_missing_client_is_refused_before_anything_is_made(monkeypatch, capsys, client):
    recipe = StandIn(monkeypatch).recipe
    monkeypatch.setitem(sys.modules, client, None)
    for command in ("check", "run"):
        assert main([command, "--config", recipe, f"--{client}", "True"]) == 2
        assert f"pip install 'mindtrain[{client}]'" in capsys.readouterr().err and not Path("output").exists()


def test_trackers_are_off_unless_asked_for_and_bad_names_are_refused():
    assert load_recipe("quickstart").wandb is load_recipe("quickstart", {"swanlab": False}).swanlab is None
    assert load_recipe("quickstart", {"wandb": {"entity": "us", "project": "实验 1"}}).wandb.team == "us"
    for key, value in (("swanlab.project", "实验 1"), ("wandb.project", "a/b"), ("wandb.mode", "cloud")):
        with pytest.raises(InputError, match=f"^{key.split('.')[0]}"):
            load_recipe("quickstart", {key: value})
