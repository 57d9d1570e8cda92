"""Waiting for a file lock, which another job may hold for hours as it downloads or tokenises."""

import contextlib
import os
from pathlib import Path

from filelock import FileLock, Timeout

from mindtrain.heartbeat import note_progress

_SECONDS_BETWEEN_NOTES = 2


def locked(path: Path) -> contextlib.AbstractContextManager[object]:
    """Take the lock, however long that takes."""
    lock = FileLock(path)
    while True:
        with contextlib.suppress(Timeout):
            return lock.acquire(timeout=_SECONDS_BETWEEN_NOTES)
        # A worker waits for another rank of its own job, and would hide that rank's hang if it said that all was well.
        if "MS_ROLE" not in os.environ:
            note_progress()
