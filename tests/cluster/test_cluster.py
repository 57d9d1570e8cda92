"""Real training on two workers: under bare msrun, under the launcher, and as two ModelArts nodes on loopback."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kill_and_resume
import pytest
import yaml
from helpers import ROOT, command, metrics, random_samples, run_workers, small_recipe
from s3_server import ServedBucket, free_port, moto_server, wait_for

from mindtrain.training.throughput import TIMED

pytestmark = pytest.mark.slow

STEPS = 20
LAST_SHARD = f"checkpoint/CKP-{STEPS:08d}/rank_0.safetensors"

# The workers import this through register_path.
_FAULTS = '''
import json, os, pathlib, signal, time
from mindtrain import runner
from mindtrain.checkpoint import loading, saving
from mindtrain.parallel import host_group
from mindtrain.registry import register
from mindtrain.training.callbacks import Callback
from mindtrain.training.state import State

if os.environ.get("MS_ROLE") == "MS_WORKER":
    pathlib.Path("time_outs.json").write_text(json.dumps({k: v for k, v in os.environ.items() if "TIMEOUT" in k}))
collectives, all_reduce = [], host_group._all_reduce
host_group._all_reduce = lambda values: (all_reduce(values), collectives.append(1))[0]


def slow(owner, name):
    """The first call goes on only after the ranks have met twice, so it hangs if they wait for it in one collective."""
    function = getattr(owner, name)

    def slowly(*arguments, **options):
        if not (marker := pathlib.Path(f"was_slow_in_{name}")).exists():
            marker.touch()
            enough = len(collectives) + 2
            while len(collectives) < enough:
                time.sleep(0.05)
        if name == "write_own_shard" and "00000012" in str(arguments[0]) and not pathlib.Path("stuck").exists():
            pathlib.Path("stuck").touch()
            time.sleep(600)
        return function(*arguments, **options)

    setattr(owner, name, slowly)


if os.environ.get("SLOW_DISK") and os.environ.get("RANK_ID") == "1":
    slow(runner, "prepare_job"), slow(State, "load_weights"), slow(saving, "write_own_shard")
    slow(loading.Checkpoint, "verify"), slow(State, "resume_from")


@register("callback")
class Faults(Callback):
    def on_step_end(self, trainer, metrics):
        if os.environ.get("CRAWL") and trainer.step > 4:
            time.sleep(600 if trainer.step == 19 else 0.5)
        if os.environ.get("STOP_AT") == str(trainer.step) and trainer.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if os.environ.get("RAISE_AT") == str(trainer.step) and trainer.rank == 1:
            raise ZeroDivisionError("on one rank only")

    def on_train_end(self, trainer):
        if os.environ.get("STOP_AT") and trainer.rank == 0:
            time.sleep(10)
            pathlib.Path("rank_0_ended").touch()
'''


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder of a shuffled run with dropout, started by bare msrun."""
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "plugin").mkdir()
    (folder / "plugin/faults.py").write_text(_FAULTS)
    overrides = {
        "register_path": str(folder / "plugin"),
        "model.model_config.attention_dropout": 0.1,
        "train_dataset.data_loader.shuffle": True,
        "runner_config": {"epochs": 4, "batch_size": 2},
        "lr_schedule": {"type": "cosine", "learning_rate": 0.01, "warmup_steps": 2},
        "callbacks": [
            {"type": "CheckpointMonitor", "save_checkpoint_steps": 4, "async_save": True},
            {"type": "Faults"},
        ],
    }
    values = small_recipe(folder, random_samples(range(4, 14)), overrides).model_dump(mode="json", by_alias=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(values))
    values["train_dataset"]["data_loader"]["data_files"] = "path/to/data.jsonl"
    (folder / "cloud.yaml").write_text(yaml.safe_dump(values | {"output_dir": "output"}))
    run_workers(2, folder / "recipe.yaml", folder / "output")
    return folder


def untimed(steps):
    return [step | dict.fromkeys(TIMED) for step in steps]


def test_under_bare_msrun_the_scheduler_writes_nothing(unbroken):
    assert [step["step"] for step in metrics(unbroken / "output")] == list(range(1, STEPS + 1))
    assert "mindtrain" not in (unbroken / "output_logs/scheduler.log").read_text()
    assert len(list(unbroken.glob("output/tensorboard/*/*"))) == 1


def test_under_bare_msrun_the_workers_time_outs_are_raised(unbroken):
    """msrun imports MindSpore, and so hands its workers MindSpore's 600 s as if the user had set it."""
    time_outs = json.loads((unbroken / "time_outs.json").read_text())
    assert [time_outs[name] for name in ("MS_NODE_TIMEOUT", "HCCL_CONNECT_TIMEOUT")] == ["7200", "7200"]


def test_a_slow_rank_is_waited_for_and_a_stuck_one_is_named_and_restarted(unbroken):
    """The folder holds an earlier, finished run, which the restart must not mistake for its own."""
    shutil.copytree(unbroken / "output", "out")
    words = ["launch", "--workers=2", "--max_restarts=1", "--hang_time_out=15", "--config", unbroken / "recipe.yaml"]
    words += ["--output_dir=out", "--callbacks.0.async_save=False"]
    faults = {"SLOW_DISK": "1", "MINDTRAIN_HEARTBEAT_SECONDS": "1"}
    with open("launcher.log", "w") as log:
        launch = [sys.executable, "-m", "mindtrain", *words]
        code = subprocess.run(launch, stdout=log, stderr=log, env=os.environ | faults, timeout=600).returncode
    printed = Path("launcher.log").read_text()
    assert code == 0, printed
    assert len(list(Path().glob("was_slow_in_*"))) == 5
    (account,) = re.findall(r"warning: (.*(?:\n    .*)*)", printed)
    assert account.startswith("Rank 1 has made no progress") and "stuck while saving step 12." in account
    assert "in slowly" in account and "Resuming from out/checkpoint/CKP_1-00000008" in printed
    assert "Rank 1 is still opening the weights and preparing the data" in printed
    assert "is still compiling" in printed
    assert untimed(metrics("out")) == untimed(metrics(unbroken / "output"))
    assert (
        Path("out", LAST_SHARD.replace("CKP", "CKP_1")).read_bytes() == (unbroken / "output" / LAST_SHARD).read_bytes()
    )


def test_after_a_stop_no_rank_is_killed_while_it_finishes(unbroken):
    words = ["--workers", 2, "--config", unbroken / "recipe.yaml", "--output_dir", "out"]
    finished = command("launch", *words, env=os.environ | {"STOP_AT": "2"})
    assert finished.returncode == 1 and "Stopped by SIGTERM, and saved after step 2" in finished.stderr
    assert Path("rank_0_ended").exists()


def test_an_exception_on_one_rank_is_raised_after_all_have_saved(unbroken):
    words = ["--workers", 2, "--config", unbroken / "recipe.yaml", "--output_dir", "out"]
    finished = command("launch", *words, env=os.environ | {"RAISE_AT": "6"})
    assert finished.returncode == 1 and "Rank 1 " in finished.stderr and "on one rank only" in finished.stderr
    assert Path("out/checkpoint/CKP-00000006/manifest.json").exists() and len(metrics("out")) == 6


# On one core, and at the lowest priority, a receiver is overtaken by the thread that it wakes, as on a busy host.
_LATE_RECEIVERS = """
import os, pathlib, sys
import mindtrain

for output in ("first", "second"):
    mindtrain.train(sys.argv[1], {"output_dir": output, "runner_config.epochs": 1})
cores = sorted(os.sched_getaffinity(0))
for thread in pathlib.Path("/proc/self/task").iterdir():
    os.sched_setaffinity(int(thread.name), [cores[int(os.environ["RANK_ID"]) % len(cores)]])
    if (thread / "comm").read_text().startswith("RECV"):
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
        print("A receiver will be late.")
"""


def test_ranks_exit_cleanly_though_mindspores_receivers_are_late(unbroken):
    Path("late.py").write_text(_LATE_RECEIVERS)
    finished = command("launch", "--workers", 2, "late.py", unbroken / "recipe.yaml")
    assert finished.returncode == 0 and "A receiver will be late." in finished.stdout, finished.stderr
    assert untimed(metrics("first")) == untimed(metrics("second"))


@contextlib.contextmanager
def two_nodes(unbroken, *words, **variables):
    """Each node has a disk of its own: its folder, which is also its home for caches."""
    nodes, port = [], str(free_port())
    try:
        for index in "01":
            (disk := Path(f"node_{index}").absolute()).mkdir(exist_ok=True)
            platform = {"MA_NUM_HOSTS": "2", "MA_NUM_GPUS": "1", "VC_WORKER_HOSTS": "localhost,localhost"}
            own = {"VC_TASK_INDEX": index, "XDG_CACHE_HOME": str(disk / "cache"), "HF_HOME": str(disk / "cache")}
            script = [
                "bash",
                ROOT / "scripts/modelarts.sh",
                "--config",
                unbroken / "cloud.yaml",
                "--master_port",
                port,
            ]
            with open(f"node_{index}.log", "w") as log:
                environment = os.environ | platform | own | variables | {"PYTHON": sys.executable}
                nodes.append(subprocess.Popen([*script, *words], cwd=disk, env=environment, stdout=log, stderr=log))
        yield nodes
    finally:
        kill_and_resume.kill([p for node in nodes if node.poll() is None for p in kill_and_resume.processes_of(node)])


def logs():
    return "".join(path.read_text() for path in sorted(Path().glob("node_?.log")))


def test_two_killed_nodes_go_on_from_the_bucket_with_empty_disks(unbroken):
    with moto_server() as port, contextlib.closing(ServedBucket(port)) as bucket:
        bucket.put("data/data.jsonl", (unbroken / "data.jsonl").read_bytes())
        words = ["--data_url", f"{bucket.address}/data/", "--train_url", f"{bucket.address}/run/"]
        with two_nodes(unbroken, *words, **bucket.environment, CRAWL="1") as nodes:
            wait_for(lambda: "Uploaded CKP" in logs() or any(node.poll() is not None for node in nodes))
            assert [node.poll() for node in nodes] == [None, None], logs()
        for disk in ("node_0", "node_1"):
            shutil.rmtree(disk)
        with two_nodes(unbroken, *words, **bucket.environment) as nodes:
            assert [node.wait(600) for node in nodes] == [0, 0], logs()

        assert logs().count("Resuming from output/checkpoint/CKP-000000") == 2 and "dataset has changed" not in logs()
        assert bucket.requests.count(("GET", "data/data.jsonl")) == 4, "once a node and a start"
        steps = map(json.loads, bucket.get("run/metrics.jsonl").splitlines())
        assert untimed(steps) == untimed(metrics(unbroken / "output"))
        assert bucket.get(f"run/{LAST_SHARD}") == (unbroken / "output" / LAST_SHARD).read_bytes()
        assert len([name for name in bucket.names("run/msrun_log/") if name.endswith("worker_1.log")]) == 2


def test_with_folders_a_replaced_node_gets_the_checkpoint_from_the_other(unbroken):
    """Node 0's disk is empty. Node 1's has step 8, and a step 12 that the platform had only half brought back."""
    shutil.copytree(unbroken / "output", "node_1/results")
    for step in (16, 20):
        shutil.rmtree(f"node_1/results/checkpoint/CKP-{step:08d}")
    os.truncate("node_1/results/checkpoint/CKP-00000012/rank_0.safetensors", 5000)
    Path("inputs").mkdir()
    shutil.copy(unbroken / "data.jsonl", "inputs")
    with two_nodes(unbroken, data_url=str(Path("inputs").absolute()), train_url="results") as nodes:
        assert [node.wait(600) for node in nodes] == [0, 0], logs()
    assert logs().count("Resuming from results/checkpoint/CKP-00000008") == 2
    assert untimed(metrics("node_0/results")) == untimed(metrics(unbroken / "output")[8:])
    assert Path("node_0/results", LAST_SHARD).read_bytes() == (unbroken / "output" / LAST_SHARD).read_bytes()
    manifests = [Path(f"node_{node}/results", LAST_SHARD).with_name("manifest.json").read_text() for node in "01"]
    assert manifests[0] == manifests[1]
