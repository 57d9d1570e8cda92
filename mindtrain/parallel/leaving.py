"""How a worker leaves msrun's cluster as its process exits.

MindSpore unregisters from the scheduler, and frees the connection as soon as the answer has come. The thread that
received the answer reads that connection once more, so on a busy host, where it may be late, it dies of SIGSEGV.
Here the same steps are taken first, with a wait for that thread between them. None of them waits for another rank.
"""

import atexit
import contextlib
import functools
import os
import time
from pathlib import Path

from mindspore.mint import distributed

from mindtrain import internals

_RECEIVER = "RECV_EVENT_LOOP"
_PATIENCE_SECONDS = 30


@functools.cache
def leave_cluster_at_exit() -> None:
    """Not at the end of a run, because a program may start another. Handlers run last first, so before MindSpore's."""
    atexit.register(_leave, os.getpid())


def _leave(worker: int) -> None:
    # A forked child inherits the handler, and a program that has left by itself has no receivers.
    if os.getpid() != worker or not (receivers := _receivers()) or not (steps := internals.cluster_exit_steps()):
        return
    unregister, disconnect = steps
    distributed.destroy_process_group()  # a group needs the scheduler until it is gone
    unregister()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(map(_is_busy, receivers)) and time.monotonic() < deadline:
        time.sleep(0.001)
    disconnect()


def _receivers() -> list[Path]:
    return [thread for thread in Path("/proc/self/task").glob("*") if _read(thread / "comm") == _RECEIVER]


def _is_busy(thread: Path) -> bool:
    """A receiver also sleeps in the middle of its work: for a lock, and after it has logged a lost connection."""
    is_running = _read(thread / "stat").rpartition(") ")[2].startswith(("R", "D"))
    return is_running or any(call in _read(thread / "wchan") for call in ("futex", "nanosleep"))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):  # the thread may have ended
        return path.read_text(errors="replace").strip()
    return ""
