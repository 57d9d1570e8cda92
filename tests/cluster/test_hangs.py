"""Telling a hung job from a slow one, and the rank that is at fault from those that wait for it."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from mindtrain import heartbeat, locks, progress
from mindtrain.cluster import hangs, watching
from mindtrain.cluster.hangs import AwakeClock, Status, find_hang, find_laggard
from mindtrain.cluster.logs import excerpt
from mindtrain.cluster.watching import ProcessWatch, abort, split_off_stacks
from mindtrain.progress import Activity, Publisher

LIMIT = 100


def ranks(*descriptions):
    """Each gives a rank's quiet seconds, and then any of "waiting", "behind", "suspended" and "paused"."""
    return [
        Status(
            f"Rank {rank}",
            "saving",
            float(words[0]),
            "waiting" in words,
            9 - words.count("behind"),
            100 * ("suspended" in words) or words.count("paused"),
        )
        for rank, words in enumerate(map(str.split, descriptions))
    ]


@pytest.mark.parametrize(
    ("statuses", "blamed"),
    [
        (ranks(), None),
        (ranks("99", "500 waiting"), None),
        (ranks("500", "3"), None),  # Rank 0 may be waiting for a lock that rank 1 holds as it prepares the data.
        (ranks("500 waiting paused", "0"), None),  # A debugger has just attached to a rank that waits for a compile.
        (ranks("100", "100 waiting paused"), "Rank 1"),
        (ranks("100"), "Rank 0"),
        (ranks("500 waiting behind", "100"), "Rank 1"),
        (ranks("200 waiting", "100 waiting behind", "200 waiting"), "Rank 1"),
        (ranks("200", "0", "100 waiting suspended"), "Rank 2"),
    ],
)
def test_the_rank_that_holds_the_others_up_is_blamed_once_none_moves(statuses, blamed):
    hang = find_hang(statuses, LIMIT)
    assert (hang and hang.who) == blamed
    assert not hang or hang.account.startswith(f"{blamed} has made no progress for 100 s.")


def test_no_rank_is_blamed_where_all_are_alike_and_several_are_where_several_are_stuck():
    assert "waiting for each other or for their cards" in find_hang(ranks(*["100 waiting"] * 3), LIMIT).account
    assert "such as a disk" in find_hang(ranks("100", "100"), LIMIT).account
    account = find_hang(ranks("100 waiting", *["100"] * 12), LIMIT).account
    assert account.startswith("Rank 1 ") and account.endswith("rank 8, rank 9 and 3 more.")


def test_a_laggard_is_one_that_is_not_itself_waiting():
    assert find_laggard(ranks("90 waiting", "40", "30")).who == "Rank 1"
    assert find_laggard(ranks("90 waiting", "2")) is None


def test_the_time_for_which_the_launcher_itself_was_suspended_does_not_count(monkeypatch):
    times = iter([0, 1, 2, 5000, 5001])
    monkeypatch.setattr(hangs, "time", type("Clock", (), {"monotonic": lambda: next(times)}))
    clock = AwakeClock()
    assert [clock() for _ in range(4)] == [1, 2, 7, 8]


_WORKER = """
import ctypes, sys, threading
from mindtrain.heartbeat import note_progress, phase, polling
from mindtrain.background import BackgroundWork
threading.Thread(target=threading.Event().wait, daemon=True).start()
def waits_for_a_lock():
    threading.Event().wait()
BackgroundWork(waits_for_a_lock)
def stuck_with_the_gil():
    print(flush=True)
    ctypes.PyDLL(None).pause()
with phase("working", computes=sys.argv[1] == "True"):
    print(flush=True)
    for line in sys.stdin:
        eval(line)
        print(flush=True)
"""


@contextlib.contextmanager
def watched(computes, monkeypatch):
    """Yield a process, and a function that has it run some code, and says whether that counted as progress."""
    now = [0]
    monkeypatch.setattr(watching, "AwakeClock", lambda: lambda: now[0])
    monkeypatch.setattr(watching, "_BUSY_SHARE_OF_A_CORE", 0.02)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with contextlib.closing(ProcessWatch("Rank 3", 3)) as watch:
        environment = os.environ | watch.environment | {"RANK_ID": "3"}
        with psutil.Popen(
            [sys.executable, "-c", _WORKER, str(computes)], env=environment, text=True, **pipes
        ) as worker:

            def is_progress(code):
                print(code, file=worker.stdin, flush=True)
                worker.stdout.readline()
                now[0] += 2
                status = is_progress.last = watch.status(worker)
                assert status.doing == "working"
                return status.quiet_seconds == 0

            worker.stdout.readline()
            is_progress("0"), is_progress("0")
            yield worker, is_progress
            worker.kill()


@pytest.mark.parametrize("computes", [True, False])
def test_work_counts_as_progress_only_in_a_phase_that_computes(computes, monkeypatch):
    in_a_thread = "(each := threading.Thread(target=note_progress)).start(), each.join()"
    with watched(computes, monkeypatch) as (_, is_progress):
        assert is_progress("note_progress()") and not is_progress("0")
        assert is_progress("sum(range(20_000_000))") == computes
        assert is_progress("open('/dev/null', 'wb').write(bytes(10**6))") == computes
        assert not is_progress(in_a_thread)


def test_a_poll_is_no_progress_and_a_long_one_is_a_wait_however_it_spins(monkeypatch):
    with watched(True, monkeypatch) as (_, is_progress):
        assert not is_progress("(poll := polling()).__enter__(), poll.__exit__(None, None, None)")
        monkeypatch.setattr(watching, "_POLL_SECONDS", -1)
        assert not is_progress("(poll := polling()).__enter__(), sum(range(20_000_000))")
        assert is_progress.last.is_waiting


def test_the_scheduler_does_not_report_as_rank_0(monkeypatch):
    def reported(role):
        monkeypatch.setattr(os, "environ", watch.environment | {"RANK_ID": "0", "MS_ROLE": role})
        progress._launcher.cache_clear()
        Publisher().publish(Activity(role))
        progress._launcher.cache_clear()
        return watch.status(psutil.Process()).doing

    with contextlib.closing(ProcessWatch("Rank 0", 0)) as watch:
        assert [reported("MS_WORKER"), reported("MS_SCHED")] == ["MS_WORKER"] * 2


@pytest.mark.parametrize("is_worker", [False, True])
def test_waiting_for_another_jobs_lock_is_progress_but_for_another_ranks_is_not(is_worker, monkeypatch):
    monkeypatch.setattr(os, "environ", {"MS_ROLE": "MS_WORKER"} if is_worker else {})
    monkeypatch.setattr(locks, "_SECONDS_BETWEEN_NOTES", 0.01)
    monkeypatch.setattr(locks, "note_progress", lambda: notes.append(1))
    notes, held = [], FileLock("lock", thread_local=False)
    held.acquire()
    threading.Timer(0.3, held.release).start()
    with locks.locked(Path("lock")):
        assert not held.is_locked and bool(notes) != is_worker


def test_a_process_that_is_suspended_with_the_gil_gives_the_stack_of_its_working_threads(monkeypatch):
    with watched(True, monkeypatch) as (worker, is_progress):
        is_progress("print('its last words', file=sys.stderr), stuck_with_the_gil()")
        worker.suspend()
        abort(worker)
        written, stack = split_off_stacks(worker.stderr.read())
    assert written == "its last words\n" and sum("most recent call first" in line for line in stack) == 2
    assert all(any(f"in {name}" in line for line in stack) for name in ("stuck_with_the_gil", "waits_for_a_lock"))


def test_leaving_a_wait_restores_the_phase_and_is_counted():
    before = heartbeat._activity
    with heartbeat.phase("loading"):
        with heartbeat.waiting_for_ranks():
            inside = heartbeat._activity
        after = heartbeat._activity
    assert (inside.is_waiting, inside.computes, inside.doing) == (True, False, "loading")
    assert (after.is_waiting, after.computes, after.waits) == (False, True, before.waits + 1)


def test_an_excerpt_of_a_crashed_processs_log_has_its_last_words_as_text_and_then_its_stack():
    program = "import os; print('a caller sent \\x1b[2J', flush=True); os.kill(os.getpid(), 11)"
    with Path("log").open("w") as log:
        subprocess.run([sys.executable, "-S", "-X", "faulthandler", "-c", program], stdout=log, stderr=log)
    said, thread, frame = excerpt(Path("log")).split("\n    ")[1:]
    assert said == "a caller sent \\x1b[2J" and thread.startswith("Current thread") and "in <module>" in frame
