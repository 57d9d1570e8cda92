"""What a worker tells its launcher, so that the launcher can tell a hung rank from those that wait for it.

The worker overwrites one small record, in a file that the launcher holds in memory. No disk is involved, because a
disk may be what has stalled.
"""

import contextlib
import json
import os
import tempfile
from typing import NamedTuple

_IN_MEMORY = "/dev/shm"
_RECORD_BYTES = 4096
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


def variable_for(rank: int | str) -> str:
    return f"MINDTRAIN_PROGRESS_{rank}"


class ProgressFile:
    """The launcher's end. Linux opens a process's files, through /proc, only to the user who owns it."""

    def __init__(self) -> None:
        # conda's Python has no os.memfd_create.
        folder = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def read(self) -> Activity:
        try:
            return Activity(*json.loads(os.pread(self._file.fileno(), _RECORD_BYTES, 0)))
        except (ValueError, TypeError):
            return Activity()  # Nothing has been written yet, or the record is half written.

    def close(self) -> None:
        self._file.close()


class Publisher:
    """The worker's end. Without a launcher it does nothing."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        # The variable is removed, so that a program that this one starts does not report in its name.
        path = os.environ.pop(variable_for(os.environ.get("RANK_ID", 0)), None)
        if path and os.environ.get("MS_ROLE") != "MS_SCHED":  # msrun gives the scheduler rank 0's number.
            with contextlib.suppress(OSError):
                self._descriptor = os.open(path, os.O_WRONLY)

    def publish(self, activity: Activity) -> None:
        if self._descriptor is not None:
            record = json.dumps(activity._replace(doing=activity.doing[:_LONGEST_DOING]))
            with contextlib.suppress(OSError):  # /dev/shm may be full, and that is no reason to end the job.
                os.pwrite(self._descriptor, record.encode().ljust(_RECORD_BYTES), 0)
