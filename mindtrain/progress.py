"""What a worker tells the process that watches it: its launcher, or the viewer that draws its progress bar.

The launcher uses it to tell a hung rank from those that wait for it. The worker overwrites two small records, in a file
that the watcher holds in memory. No disk is involved, because a disk may be what has stalled.
"""

import contextlib
import fcntl
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_IN_MEMORY = "/dev/shm"
_RECORD_BYTES = 4096
_ACTIVITY_AT, _STEPS_AT = 0, _RECORD_BYTES
_LONGEST_DOING = 300


class Activity(NamedTuple):
    doing: str = "starting, exiting or running its own script"
    computes: bool = True
    """Whether using the processor or a disk shows progress. It does not in a training step, where waiting spins."""
    is_waiting: bool = False
    """Whether the process is in a call that another rank can hold up."""
    waits: int = 0
    """How many such calls it has finished. Every rank makes the same ones, so the lowest count is furthest behind."""
    notes: int = 0
    """How many other signs of progress it has given."""
    polling_since: float | None = None
    """If it is polling the other ranks as its own work goes on, when that poll began, by the monotonic clock."""


class Steps(NamedTuple):
    """What the progress bar shows. None stands for a figure that is not known."""

    step: int
    total: int
    loss: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    seconds_left: float | None = None


def variable_for(rank: int | str) -> str:
    return f"MINDTRAIN_PROGRESS_{rank}"


def text_variable_for(rank: int | str) -> str:
    return f"MINDTRAIN_SCREEN_{rank}"


class _SharedFile:
    """A file with no name. Linux opens a process's files, through /proc, only to the user who owns it."""

    def __init__(self, descriptor: int | None, folder: str | None) -> None:
        if descriptor is None:
            # conda's Python has no os.memfd_create.
            with tempfile.TemporaryFile(dir=folder) as file:
                descriptor = os.dup(file.fileno())
        self.descriptor, self.path = descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"

    def close(self) -> None:
        os.close(self.descriptor)


class ProgressFile(_SharedFile):
    """The watcher's end of the records."""

    def __init__(self, descriptor: int | None = None) -> None:
        super().__init__(descriptor, _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None)

    def read(self) -> Activity:
        return self._record(Activity, _ACTIVITY_AT) or Activity()

    def read_steps(self) -> Steps | None:
        return self._record(Steps, _STEPS_AT)

    def _record(self, kind: type, place: int) -> Any:
        try:
            return kind(*json.loads(os.pread(self.descriptor, _RECORD_BYTES, place)))
        except (ValueError, TypeError):
            return None  # Nothing has been written yet, or the record is half written.


class TextFile(_SharedFile):
    """The watcher's end of the lines that go above the bar. A pipe would stall the worker along with the terminal."""

    def __init__(self, descriptor: int | None = None) -> None:
        super().__init__(descriptor, None)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._read_bytes = 0

    def new_lines(self, to_the_end: bool = False) -> list[str]:
        text = os.pread(self.descriptor, os.fstat(self.descriptor).st_size - self._read_bytes, self._read_bytes)
        text = text if to_the_end else text[: text.rfind(b"\n") + 1]
        self._read_bytes += len(text)
        return text.decode(errors="replace").removesuffix("\n").split("\n") if text else []


class _Watcher(NamedTuple):
    records: int | None
    text: int | None


@functools.cache
def _launcher() -> _Watcher:
    def opened(variable: str, flags: int) -> int | None:
        # The variable is removed, so that a program that this one starts does not report in its name.
        path = os.environ.pop(variable, None)
        if path and os.environ.get("MS_ROLE") != "MS_SCHED":  # msrun gives the scheduler rank 0's number.
            with contextlib.suppress(OSError):
                return os.open(path, os.O_WRONLY | flags)
        return None

    rank = os.environ.get("RANK_ID", 0)
    return _Watcher(opened(variable_for(rank), 0), opened(text_variable_for(rank), os.O_APPEND))


_viewer: _Watcher | None = None
_step: Callable[[], int] | None = None


def has_launcher() -> bool:
    return _launcher().records is not None


def has_screen() -> bool:
    return (_viewer or _launcher()).text is not None


@contextlib.contextmanager
def publishing_to(records: ProgressFile, text: TextFile) -> Iterator[None]:
    global _viewer
    _viewer = _Watcher(records.descriptor, text.descriptor)
    try:
        yield
    finally:
        _viewer = None


def count_steps_with(step: Callable[[], int] | None) -> None:
    """An evaluation comes before its step's metrics, so the published record is then a step behind."""
    global _step
    _step = step


def current_step() -> int | None:
    return _step() if _step else None


def tell(text: str) -> None:
    """Add to the lines above the bar."""
    if (descriptor := (_viewer or _launcher()).text) is not None:
        with contextlib.suppress(OSError):
            os.write(descriptor, text.encode(errors="replace"))


class Publisher:
    """The worker's end of the records. With nobody watching it does nothing."""

    def publish(self, activity: Activity) -> None:
        self._overwrite(activity._replace(doing=activity.doing[:_LONGEST_DOING]), _ACTIVITY_AT)

    def publish_steps(self, steps: Steps) -> None:
        self._overwrite(steps, _STEPS_AT)

    def _overwrite(self, record: Activity | Steps, place: int) -> None:
        if (descriptor := (_viewer or _launcher()).records) is not None:
            with contextlib.suppress(OSError):  # /dev/shm may be full, and that is no reason to end the job.
                os.pwrite(descriptor, json.dumps(record).encode().ljust(_RECORD_BYTES), place)
