"""The virtual cards' streams, their account of a hang, and who can reach them."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import on_virtual_cards
from s3_server import wait_for

PROGRAM = Path(__file__).with_name("card_program.py")


def test_another_order_shows_a_missing_event_and_leaves_ordered_streams_alone():
    def copied(is_ordered, *options):
        return float(on_virtual_cards(PROGRAM, "race", is_ordered, options=options).stdout)

    seeds = [f"--order={seed}" for seed in range(4)]
    assert copied("") == 0 and {copied("ordered", seed) for seed in seeds} == {0}
    assert 1 in {copied("", seed) for seed in seeds}


@pytest.mark.parametrize(
    ("calls", "results"), [(["AllReduce:4"] * 3, [6, 6, 6]), (["Send:4", "Recv:4"], [0, 1])], ids=["sum", "send"]
)
def test_collectives_that_match_are_done(calls, results):
    finished = on_virtual_cards(PROGRAM, "collectives", *calls)
    assert sorted(finished.stdout.splitlines()) == [f"{rank} {[float(n)] * 4}" for rank, n in enumerate(results)]
    assert finished.returncode == 0


@pytest.mark.parametrize(
    ("calls", "account"),
    [
        (["AllReduce:4", "AllReduce:2"], "agree on the count, but member 0 gave 4, member 1 gave 2"),
        (["AllReduce:4", "AllGather:4"], "rank 1 calls HcclAllGather"),
        (["Recv:4", "Recv:4"], "would hang: rank 0 waits for rank 1 in HcclRecv(float32[4], in a group of 2); rank 1"),
        (["Nothing", "Recv:4"], "would hang: rank 1 waits for rank 0, which has ended, in HcclRecv"),
    ],
)
def test_a_mismatch_or_a_hang_is_named_to_the_user_and_to_the_ranks(calls, account):
    finished = on_virtual_cards(PROGRAM, "collectives", *calls)
    first, *rest = finished.stderr.splitlines()
    assert finished.returncode == 1 and first.startswith("error: ") and account in first
    assert f"The rank was told: {first.removeprefix('error: ')}" in "".join(rest)


@pytest.fixture
def held(tmp_path):
    """The cards' process, with a rank under a shell, so that the rank is not its own child."""
    (tmp_path / "temporary").mkdir()
    rank = ["sh", "-c", '"$@"; :', "sh", sys.executable, PROGRAM, "hold_a_card"]
    with subprocess.Popen(
        [sys.executable, "-m", "mindtrain.rehearsal.card", *rank],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
    ) as host:
        pid, address = host.stdout.readline().decode().split()
        yield host, psutil.Process(int(pid)), address


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_is_left_after_a_kill(held, ending):
    host, rank, _ = held
    started = psutil.Process(host.pid).children(recursive=True)
    files = [mapping.path for mapping in rank.memory_maps() if "mindtrain-card" in mapping.path]
    assert rank in started and files and all(path.startswith("/memfd:") for path in files)
    host.send_signal(ending)
    wait_for(lambda: all(map(has_ended, started)), 30)
    assert host.wait() != 0 and not list(Path("temporary").iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_can_reach_neither_the_socket_nor_the_memory(held):
    _, rank, address = held
    memory = next(fd for fd in Path(f"/proc/{rank.pid}/fd").iterdir() if "mindtrain-card" in os.readlink(fd))

    def connect():
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)

    for reach in (connect, lambda: memory.open("rb").close()):
        reach()
        os.seteuid(65534)
        try:
            with pytest.raises(PermissionError):
                reach()
        finally:
            os.seteuid(0)


def test_the_cards_share_no_code_with_what_they_check():
    code = "import sys, mindtrain.rehearsal.card.host; print(*sorted(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert [name for name in loaded if name.startswith(("mindspore", "mindtrain.kernels."))] == [
        "mindtrain.kernels.choice"
    ]
