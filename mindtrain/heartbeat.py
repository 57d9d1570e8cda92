"""Saying what a process is doing: in the log, whenever it has been silent for a while, and to its launcher.

A child process keeps the time and prints the log's line, because a thread cannot run while a library holds the GIL.
"""

import contextlib
import functools
import logging
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

from mindtrain import heartbeat_clock
from mindtrain.progress import Activity, Publisher

_LONGEST_REPLY_SECONDS = 10

_clock: socket.socket | None = None
_activity = Activity()
_thread_of_phase = threading.main_thread()
_publisher = functools.cache(Publisher)
_changing = threading.RLock()


def interval() -> float:
    try:
        return max(0.1, float(os.environ.get("MINDTRAIN_HEARTBEAT_SECONDS", "")))
    except ValueError:
        return 25.0


def _tell_clock(line: str) -> None:
    if _clock:
        with contextlib.suppress(OSError, ValueError):
            _clock.sendall(line.replace("\n", " ").encode(errors="replace") + b"\n")


def _change(**fields: Any) -> None:
    global _activity
    with _changing:
        _activity = _activity._replace(**fields)
        _publisher().publish(_activity)


# A process that is forked while another thread holds the lock would wait for it for ever.
os.register_at_fork(before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_changing.release)


def note_progress() -> None:
    """Say that a long task has moved on, so that a launcher does not take this process for hung."""
    # Other threads do not count, because an upload that is retried in the background says nothing about the run.
    if threading.current_thread() in (threading.main_thread(), _thread_of_phase):
        _change(notes=_activity.notes + 1)


def note_output() -> None:
    _tell_clock("")
    note_progress()


class NotedStream:
    """Wraps a stream so that text printed to it counts as output."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        note_output()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _NotingOutput(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note_output()


@contextlib.contextmanager
def beating(speaker: str, patience: float = 1.0) -> Iterator[None]:
    """Run the heartbeat during this block, at `patience` times the usual interval. A nested call does nothing."""
    global _clock
    if _clock:
        yield
        return
    command = [sys.executable, "-I", "-S", heartbeat_clock.__file__, speaker, str(patience * interval())]
    # The child has its own process session, so Ctrl+C does not reach it. It exits when its parent does.
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
    _clock = ours
    logger, handler = logging.getLogger("mindtrain"), _NotingOutput()
    logger.addHandler(handler)
    try:
        with phase("starting"):
            yield
    finally:
        logger.removeHandler(handler)
        _clock = None
        child.kill()
        child.wait()
        ours.close()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Print no heartbeat line during this block, however long it takes. A launcher still hears of progress."""
    _tell_clock(heartbeat_clock.HOLD)
    if _clock:
        with contextlib.suppress(OSError), selectors.DefaultSelector() as replies:
            replies.register(_clock, selectors.EVENT_READ)
            if replies.select(_LONGEST_REPLY_SECONDS):
                _clock.recv(1)
    try:
        yield
    finally:
        _tell_clock(heartbeat_clock.RELEASE)


@contextlib.contextmanager
def phase(doing: str, computes: bool = True) -> Iterator[None]:
    """Name what the process is doing during this block. `doing` completes the sentence "Rank 0 is still ...".

    Without `computes`, using the processor does not count as progress.
    """
    global _thread_of_phase
    outer, outer_thread, _thread_of_phase = _activity, _thread_of_phase, threading.current_thread()
    _tell_clock(doing)
    _change(doing=doing, computes=computes, notes=outer.notes + 1)
    try:
        yield
    finally:
        _thread_of_phase = outer_thread
        _tell_clock(outer.doing)
        _change(doing=outer.doing, computes=outer.computes, notes=_activity.notes + 1)


@contextlib.contextmanager
def waiting_for_ranks(computes: bool = False) -> Iterator[None]:
    """Mark a call that another rank can hold up. `computes` says that the processor also does real work in it."""
    outer = _activity
    _change(is_waiting=True, computes=computes)
    try:
        yield
    finally:
        _change(is_waiting=outer.is_waiting, computes=outer.computes, waits=_activity.waits + 1)


@contextlib.contextmanager
def polling() -> Iterator[None]:
    """Mark a collective that is made while this rank's own work goes on. It is no sign of progress."""
    _change(polling_since=time.monotonic())
    try:
        yield
    finally:
        _change(polling_since=None)
