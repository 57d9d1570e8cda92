"""The heartbeat: a log line that says what a process is doing, whenever it has been silent for a while.

A child process keeps the time and prints the line, because a thread cannot run while a library holds the GIL. That
child runs this file as a script, so the file imports only the standard library.
"""

import contextlib
import logging
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

MARK = " is still "
_SPOKE, _PROGRESSED = "", "+"
_child: subprocess.Popen[bytes] | None = None
_current = "starting"


def interval() -> float:
    try:
        return max(0.1, float(os.environ.get("MINDTRAIN_HEARTBEAT_SECONDS", "")))
    except ValueError:
        return 25.0


def _tell(line: str) -> None:
    if _child and _child.stdin:
        with contextlib.suppress(OSError, ValueError):
            _child.stdin.write(line.replace("\n", " ").encode(errors="replace") + b"\n")


def note_output() -> None:
    _tell(_SPOKE)


def note_progress() -> None:
    """Say that a long task has moved on, so that a launcher does not take this process for hung."""
    _tell(_PROGRESSED)


class NotedStream:
    """Wraps a stream so that text printed to it counts as output, and no heartbeat line interrupts that text."""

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
    global _child
    if _child:
        yield
        return
    command = [sys.executable, "-I", "-S", __file__, speaker, str(patience * interval())]
    # The child has its own process session, so Ctrl+C does not reach it. It exits when its parent does.
    _child = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    logger, handler = logging.getLogger("mindtrain"), _NotingOutput()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        child, _child = _child, None
        child.kill()
        child.communicate()


@contextlib.contextmanager
def phase(doing: str) -> Iterator[None]:
    """Name what the process is doing during this block. `doing` completes the sentence "Rank 0 is still ..."."""
    global _current
    outer, _current = _current, doing
    _tell(doing)
    try:
        yield
    finally:
        _current = outer
        _tell(outer)


def _keep_time(speaker: str, seconds: float) -> None:
    parent, doing, unread = os.getppid(), _current, b""
    began = spoke = time.monotonic()
    # The pipe may not close when the parent dies, because a process that it forked may hold it open.
    while os.getppid() == parent:
        if select.select([0], [], [], min(0.5, seconds / 4))[0]:
            if not (received := os.read(0, 1 << 16)):
                return
            *lines, unread = (unread + received).split(b"\n")
            for line in map(bytes.decode, lines):
                if line == _SPOKE:
                    spoke = time.monotonic()
                elif line != _PROGRESSED:
                    doing, began = line, time.monotonic()
        if (now := time.monotonic()) - spoke >= seconds:
            os.write(1, f"{time.strftime('%F %T')} - {speaker}{MARK}{doing} ({now - began:.0f} s).\n".encode())
            spoke = now


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        _keep_time(sys.argv[1], float(sys.argv[2]))
