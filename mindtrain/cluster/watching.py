"""Watching one process from outside: whether it is making progress, and where in its code it has stopped."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import psutil

from mindtrain.cluster.hangs import AwakeClock, Status
from mindtrain.progress import ProgressFile, variable_for

# An idle worker's own threads use less than these.
_BUSY_SHARE_OF_A_CORE, _BUSY_BYTES_A_SECOND = 0.05, 1 << 14
_SAMPLE_SECONDS = 2.0
_POLL_SECONDS = 3
"""A poll that takes longer than this is waiting for a rank that does not come, and may be spinning."""
_ABORT_SECONDS = 10
_FRAMES_SHOWN = 40
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_WAITING_FRAME = re.compile(r'File ".*/(threading|queue|selectors|concurrent/futures/thread)\.py"')


class ProcessWatch:
    def __init__(self, who: str, rank: int) -> None:
        self.who, self.file, self._clock = who, ProgressFile(), AwakeClock()
        # With the second variable, any Python program writes the stacks of its threads when it is aborted.
        self.environment = {variable_for(rank): self.file.path, "PYTHONFAULTHANDLER": "1"}
        """What the process must be started with."""
        self._activity, self._progressed_at = self.file.read(), self._clock()
        self._ran_at, self._sample = self._progressed_at, (self._progressed_at, 0.0, 0)

    def status(self, process: psutil.Process) -> Status:
        activity, now = self.file.read(), self._clock()
        is_held_up = activity.polling_since is not None and time.monotonic() - activity.polling_since > _POLL_SECONDS
        activity = activity._replace(polling_since=None)
        if activity != self._activity or (activity.computes and not is_held_up and self._has_been_busy(process, now)):
            self._activity, self._progressed_at = activity, now
        if _state(process) not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            self._ran_at = now
        is_waiting, quiet_seconds = activity.is_waiting or is_held_up, now - self._progressed_at
        return Status(self.who, activity.doing, quiet_seconds, is_waiting, activity.waits, now - self._ran_at)

    def _has_been_busy(self, process: psutil.Process, now: float) -> bool:
        then, earlier_seconds, earlier_bytes = self._sample
        if now - then < _SAMPLE_SECONDS:
            return False
        self._sample = _, seconds, moved_bytes = now, *_work_done(process)
        is_computing = seconds - earlier_seconds > _BUSY_SHARE_OF_A_CORE * (now - then)
        return is_computing or moved_bytes - earlier_bytes > _BUSY_BYTES_A_SECOND * (now - then)

    def close(self) -> None:
        self.file.close()


def _work_done(process: psutil.Process) -> tuple[float, int]:
    """Return the processor time, and the bytes read and written, of a process and all that it has started."""
    family, seconds, moved_bytes = [process], 0.0, 0
    with contextlib.suppress(psutil.Error):
        family += process.children(recursive=True)
    for member in family:
        with contextlib.suppress(psutil.Error):
            times = member.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
            if hasattr(member, "io_counters"):  # A kernel may be built without them.
                counters = member.io_counters()
                moved_bytes += counters.read_chars + counters.write_chars
    return seconds, moved_bytes


def _state(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def is_alive(process: psutil.Process) -> bool:
    return _state(process) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def abort(process: psutil.Process) -> None:
    """End a process so that it writes its Python stacks first. This works while it is suspended or holds the GIL."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))  # A worker's core file could fill the disk.
        # A thread that waits for a dead disk handles no signal. Linux gives one to the thread whose id is named.
        threads = (psutil.Process(thread.id) for thread in process.threads())
        taker = next((thread for thread in threads if _state(thread) != psutil.STATUS_DISK_SLEEP), process)
        os.kill(taker.pid, signal.SIGABRT)
        process.resume()
    deadline = time.monotonic() + _ABORT_SECONDS
    while is_alive(process) and time.monotonic() < deadline:
        time.sleep(0.02)


def split_off_stacks(log: str) -> tuple[str, list[str]]:
    """Return a log up to where its process was aborted or crashed, and the lines of the stacks that follow.

    Helper threads that had nothing to do are left out.
    """
    written, marker, dump = log.rpartition("Fatal Python error: ")
    threads = [block.strip().splitlines() for block in dump.split("\n\n") if "(most recent call first)" in block]
    if not (marker and threads):
        return log, []
    *helpers, main = threads
    shown = *(lines for lines in helpers if not _is_idle(lines[1:])), main
    return written, [line for lines in shown for line in lines[: 1 + _FRAMES_SHOWN]]


def _is_idle(frames: list[str]) -> bool:
    """A thread that waits in the standard library has nothing to do, unless it was doing our work."""
    is_waiting = not frames or _WAITING_FRAME.search(frames[0])
    return bool(is_waiting) and not any(_PACKAGE in frame for frame in frames)
