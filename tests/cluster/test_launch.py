"""`mindtrain launch` under the real msrun, with small scripts for workers, and ModelArts' variables."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import psutil
import pytest
from helpers import ROOT
from s3_server import free_port, wait_for

from mindtrain.cli import launch as launch_command
from mindtrain.cli import main
from mindtrain.cluster import modelarts
from mindtrain.restarts import RESUME_VARIABLE

_PREAMBLE = """
import os, pathlib, signal, subprocess, sys, time
if os.environ["MS_ROLE"] == "MS_SCHED":
    time.sleep(600)
rank = int(os.environ["RANK_ID"])
def meet():
    pathlib.Path(f"ready_{rank}").touch()
    while len(list(pathlib.Path().glob("ready_*"))) < int(os.environ["MS_WORKER_NUM"]):
        time.sleep(0.02)
"""


@pytest.fixture
def start(tmp_path):
    """Start a launcher whose workers run `body`. At the end, nothing that it started may be left."""
    launchers, argument = [], uuid.uuid4()

    def start(body, *options, env=None):
        Path("worker.py").write_text(_PREAMBLE + textwrap.dedent(body))
        command = [sys.executable, "-m", "mindtrain", "launch", "--workers", 2, *options, "worker.py", argument]
        launchers.append(
            subprocess.Popen(
                list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
            )
        )
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.kill()
    wait_for(lambda: not running_in(tmp_path), 30)


def running_in(folder):
    processes = psutil.process_iter(["cwd", "status"])
    return [
        p for p in processes if p.info["cwd"] == str(folder) and p.pid != os.getpid() and p.info["status"] != "zombie"
    ]


def ending(launcher):
    out, err = launcher.communicate(timeout=200)
    return launcher.returncode, out, err


def test_a_rank_that_raises_before_init_is_named_with_its_traceback_and_nothing_is_left(start, tmp_path):
    body = """
        subprocess.Popen(["sleep", "600"])
        meet()
        time.sleep(600) if rank == 0 else {}["no such key"]
    """
    code, _, err = ending(launcher := start(body, "--join", "False", env=os.environ | {"GLOG_v": "2"}))
    of_msrun = next(Path("output").rglob("msrun.log")).read_text()
    assert "supervisor.py" in of_msrun and launcher.args[-1] not in of_msrun, "an argument may be a secret"
    assert code == 1 and err.startswith("error: Rank 1 exited with code 1.")
    assert 'else {}["no such key"]' in err and "KeyError: 'no such key'" in err
    assert "KeyError" in Path(err.split("Its log is ")[1].split(":")[0]).read_text()
    assert not running_in(tmp_path)


def test_two_nodes_blame_the_killed_rank_and_restart_together(start):
    """Rank 0 fails too, a moment later, as a real one does when its peer is gone."""
    body = f"""
        if "{RESUME_VARIABLE}" in os.environ:
            sys.exit(print("went on"))
        meet()
        time.sleep(0.3) if rank == 0 else os.kill(os.getpid(), signal.SIGKILL)
        raise ConnectionError("the peer has gone")
    """
    options = ["--local_worker_num", 1, "--master_port", free_port(), "--max_restarts", 1, "--log_dir", "logs"]
    for code, out, err in map(ending, [start(body, *options, "--node_rank", node) for node in (1, 0)]):
        assert code == 0 and "Restart 1 of 1" in out and "went on" in out
        assert err.startswith("warning: Rank 1 was killed by SIGKILL.") and "ConnectionError" not in err
    assert len(list(Path("logs").glob("attempt_*/worker_?.log"))) == 4
    assert Path("logs/worker_1.log").read_text() == "went on\n"


def test_two_nodes_name_a_suspended_rank_with_its_stack_and_restart_though_a_stranger_calls(start):
    """Rank 0 spins as it waits, as a real one does. Rank 1 is first busy for longer than the limit, as in a compile."""
    body = f"""
        from mindtrain.heartbeat import phase, waiting_for_ranks
        if "{RESUME_VARIABLE}" in os.environ:
            sys.exit(print("went on"))
        def read_the_disk():
            os.kill(os.getpid(), signal.SIGSTOP)
        with phase("compiling"):
            until = time.monotonic() + 8 * rank
            while time.monotonic() < until:
                pass
        with phase("running step 7", computes=False), waiting_for_ranks():
            while rank == 0:
                pass
            read_the_disk()
    """
    options = ["--local_worker_num", 1, "--master_port", port := free_port(), "--max_restarts", 1, "--hang_time_out", 6]
    first = start(body, *options, "--node_rank", 0)
    forged_ending = json.dumps({"ending": {"code": 2, "message": "\x1b]0;forged\x07", "at": 0}}).encode()
    for words in (b'{"node": 1}\n', b'{"node": 1}\n' + forged_ending + b"\n", b"[" * 100_000 + b"\n"):
        with wait_for(lambda: call(port)) as stranger, contextlib.suppress(ConnectionError):
            stranger.sendall(words)
            while stranger.recv(1000):
                pass
    second = start(body, *options, "--node_rank", 1)
    (_, _, turned_away), _ = endings = ending(first), ending(second)
    assert turned_away.count("turned away a caller at 127.0.0.1") == 1
    for code, out, err in endings:
        assert code == 0 and "Restart 1 of 1" in out and "went on" in out and "forged" not in out + err
        assert "warning: Rank 1 has made no progress" in err and "suspended by a signal while running step 7." in err
        assert "in read_the_disk" in err


def test_a_hang_is_named_though_the_disk_with_the_logs_has_stalled(start):
    """Opening a pipe that has no writer blocks, as a read from a dead mount does."""
    body = """
        meet()
        attempt = next(pathlib.Path("output/msrun_log").glob("attempt_*"))
        while len(list(attempt.parent.glob("worker_?.log"))) < 2:
            time.sleep(0.02)
        if rank == 1:
            os.mkfifo(attempt / ".1.ended")
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)
    """
    code, _, err = ending(start(body, "--hang_time_out", 5))
    assert code == 1 and err.startswith("error: Rank 1 has made no progress") and "does not answer" in err


def call(port):
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(("127.0.0.1", port), timeout=60)


def test_a_node_that_has_finished_fails_when_another_is_lost_and_the_replacement_resumes_with_it(start):
    body = f"""
        if "{RESUME_VARIABLE}" in os.environ:
            sys.exit(print("went on since", os.environ["{RESUME_VARIABLE}"]))
        meet()
        time.sleep(600 * rank)
    """
    options = ["--local_worker_num", 1, "--master_port", free_port(), "--max_restarts", 1, "--node_rank"]
    first, second = (start(body, *options, node) for node in (0, 1))
    wait_for(lambda: list(Path("output/msrun_log").glob("*/.0.ended")))
    second.kill()
    replacement = start(body, *options, 1)
    (code, out, err), (new_code, new_out, _) = ending(first), ending(replacement)
    assert code == new_code == 0 and "Node 1 is gone" in err
    assert re.findall("went on since .*", out) == re.findall("went on since .*", new_out) != []


@pytest.mark.parametrize("request_to_stop", [signal.SIGTERM, signal.SIGINT])
def test_a_request_to_stop_reaches_the_workers_and_is_no_success(start, request_to_stop):
    body = """
        def save(*_):
            pathlib.Path(f"saved_{rank}").touch()
            time.sleep(0.5)
            sys.exit(1)
        signal.signal(signal.SIGTERM, save)
        meet()
        time.sleep(600)
    """
    launcher = start(body, "--max_restarts", 3)
    wait_for(lambda: len(list(Path().glob("ready_*"))) == 2)
    launcher.send_signal(request_to_stop)
    code, out, err = ending(launcher)
    assert code == 1 and f"stopped by {request_to_stop.name}" in err and "Restart" not in out
    assert Path("saved_0").exists() and Path("saved_1").exists()


def test_the_phase_is_named_while_a_library_holds_pythons_lock():
    """The compiler does that. Here it is a C call, which returns when the test closes its input."""
    script = (
        "import ctypes; from mindtrain.heartbeat import beating, phase\n"
        "with beating('Rank 3'), phase('compiling'): ctypes.PyDLL(None).getchar()"
    )
    environment = os.environ | {"MINDTRAIN_HEARTBEAT_SECONDS": "0.1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes) as worker:
        lines = [worker.stdout.readline() for _ in range(4)]
    assert all("Rank 3 is still compiling (" in line for line in lines[1:])


def test_a_wrong_recipe_starts_no_worker(capfd):
    assert main(["launch", "--workers", "2", "--config", "quickstart", "--optimizer.epz", "1"]) == 2
    assert capfd.readouterr().err == "error: optimizer.epz: unknown key. Did you mean 'eps'?\n"
    assert not Path("output").exists()


@pytest.mark.parametrize(
    "options",
    [
        "--local_worker_num 3",
        "--node_rank 2 --local_worker_num 4",
        "--sim_level 0",
        "--tail_worker_log first",
        "--hang_time_out 0",
    ],
)
def test_options_that_cannot_work_are_named(options, capsys):
    assert main(["launch", *options.split(), "--config", "quickstart"]) == 2
    assert capsys.readouterr().err.startswith(f"error: {options.split()[0]}: ")


@pytest.mark.parametrize("asked_for", [[], ["--rank_table_file=ours.json"]])
def test_only_a_rank_table_that_is_asked_for_reaches_msrun(asked_for, monkeypatch, capsys):
    started = []
    monkeypatch.setattr(launch_command, "launch", lambda plan, *_: started.append((plan, dict(os.environ))) or 0)
    monkeypatch.setattr(os, "environ", {"RANK_TABLE_FILE": "stale.json", "RANK_ID": "5", "MS_TOPO_TIMEOUT": "90"})
    assert main(["launch", *asked_for, "--config", "quickstart"]) == 0
    ((plan, environment),) = started
    assert not {"RANK_TABLE_FILE", "RANK_ID"} & environment.keys() and plan.msrun_options == asked_for
    assert ("RANK_TABLE_FILE is not followed" in capsys.readouterr().out) == (not asked_for)
    assert plan.cluster_time_out == 90


def run_script(*arguments):
    command = ["bash", ROOT / "scripts/msrun_launcher.sh", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHON": sys.executable})


@pytest.mark.parametrize(
    ("arguments", "workers", "logs"),
    [
        ("", 8, "output/msrun_log"),
        ("1", 1, "output/msrun_log"),
        ("2 PORT six False 300", 2, "six"),
        ("2 2 localhost PORT 0 nine True 300", 2, "nine"),
    ],
)
def test_the_launch_script_takes_mindformers_four_forms(arguments, workers, logs):
    Path("worker.py").write_text(_PREAMBLE + "print(rank, os.environ['MS_WORKER_NUM'], sys.argv[1:])")
    finished = run_script("worker.py --text 'a $(b)'", *arguments.replace("PORT", str(free_port())).split())
    assert finished.returncode == 0, finished.stderr
    assert Path(logs, f"worker_{workers - 1}.log").read_text() == f"{workers - 1} {workers} ['--text', 'a $(b)']\n"


def test_the_launch_script_refuses_other_forms_and_checks_mindformers_command():
    assert (refused := run_script("run.py", 2, 3)).returncode == 2 and refused.stderr.startswith("usage:")
    assert (refused := run_script("run_mindformer.py --config absent.yaml", 2)).returncode == 2
    assert "no recipe file 'absent.yaml'" in refused.stderr


NODE_1_OF_4 = {"MA_NUM_HOSTS": "4", "MA_NUM_GPUS": "8", "VC_TASK_INDEX": "1"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (1, 1)),
        (NODE_1_OF_4 | {"VC_WORKER_HOSTS": "job-worker-0.job:2222,job-worker-1.job"}, (32, 8, 1, "job-worker-0.job")),
        (NODE_1_OF_4 | {"MA_VJ_NAME": "job", "MA_TASK_NAME": "worker"}, (32, 8, 1, "job-worker-0.job")),
        ({"VC_WORKER_HOSTS": "a,b", "VC_TASK_INDEX": "0", "RANK_SIZE": "16"}, (16, 8, 0, "a")),
    ],
)
def test_a_job_is_read_from_modelarts_variables(environment, expected):
    assert tuple(modelarts.launch_options(environment).values()) == expected


def test_each_way_that_modelarts_starts_a_job_gives_one_set_of_workers(monkeypatch, capsys):
    started = []
    monkeypatch.setattr(launch_command, "launch", lambda plan, *_: started.append((plan, dict(os.environ))) or 0)
    words = ["modelarts", "--config", "quickstart", "--init_method", "tcp://platform", "--seed=3"]
    for card in map(str, range(8)):
        preset = {"ASCEND_DEVICE_ID": card, "RANK_ID": card, "RANK_SIZE": "8", "RANK_TABLE_FILE": "hccl.json"}
        monkeypatch.setattr(os, "environ", preset | {"train_url": "results"})
        assert main(words) == 0
    ((plan, environment),) = started
    assert (plan.workers, plan.log_dir) == (8, Path("results/msrun_log"))
    assert plan.command[3:] == ["run", "--train_url=results", "--config", "quickstart", "--seed=3"]
    assert environment[RESUME_VARIABLE] == "0" and "RANK_TABLE_FILE" not in environment
    assert "--init_method is not an option" in capsys.readouterr().err

    monkeypatch.setattr("mindtrain.runner.run", lambda recipe, _: started.append(recipe.seed))
    monkeypatch.setattr(os, "environ", {"MS_ROLE": "MS_WORKER"})
    assert main([*words, "--max_restarts", "2"]) == 0 and started[1:] == [3]
    assert main([*words, "--load_chekpoint", "x"]) == 2 == main([*words, "--warmup_steps", "5"])
