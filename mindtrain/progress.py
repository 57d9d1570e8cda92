"""What a worker tells its launcher, so that the launcher can tell a hung rank from those that wait for it.

The worker overwrites one small record, in a file that the launcher holds in memory. No disk is involved, because a
disk may be what has stalled.
"""

import contextlib
import json
import os
from typing import NamedTuple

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


def variable_for(rank: int | str) -> str:
    return f"MINDTRAIN_PROGRESS_{rank}"


class ProgressFile:
    """The launcher's end. Linux opens a process's files, through /proc, only to the user who owns it."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("progress")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def read(self) -> Activity:
        try:
            return Activity(*json.loads(os.pread(self._descriptor, _RECORD_BYTES, 0)))
        except (ValueError, TypeError):
            return Activity()  # Nothing has been written yet, or the record is half written.

    def close(self) -> None:
        os.close(self._descriptor)


class Publisher:
    """The worker's end. Without a launcher it does nothing."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        # The variable is removed, so that a program that this one starts does not report in its name.
        if path := os.environ.pop(variable_for(os.environ.get("RANK_ID", 0)), None):
            with contextlib.suppress(OSError):
                self._descriptor = os.open(path, os.O_WRONLY)

    def publish(self, activity: Activity) -> None:
        if self._descriptor is not None:
            record = json.dumps(activity._replace(doing=activity.doing[:_LONGEST_DOING]))
            os.pwrite(self._descriptor, record.encode().ljust(_RECORD_BYTES), 0)
