"""Slow work in a thread of its own, so that the main thread is free to keep in touch with the other ranks.

MindSpore's operators are not safe to run from two threads at once. So the work hands whatever touches the device, or
forks the process, back to the main thread.
"""

import contextlib
import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from mindtrain.heartbeat import note_progress

Result = TypeVar("Result")

_of_this_thread = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_of_this_thread).clear())  # A forked process has just one thread.


def on_main_thread(call: Callable[[], Result]) -> Result:
    """Within `BackgroundWork`, have the main thread make the call. Anywhere else, just make it."""
    if (requests := getattr(_of_this_thread, "requests", None)) is None:
        note_progress()
        return call()
    outcome: Future[Result] = Future()
    requests.put(lambda: _settle(outcome, lambda: on_main_thread(call)))
    return outcome.result()


def _settle(outcome: Future[Any], call: Callable[[], Any]) -> None:
    try:
        outcome.set_result(call())
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        outcome.set_exception(error)


class BackgroundWork(Generic[Result]):
    def __init__(self, work: Callable[[], Result]) -> None:
        self.outcome: Future[Result] = Future()
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # The thread is a daemon, so that Ctrl+C need not wait for it.
        threading.Thread(target=contextvars.copy_context().run, args=(self._run, work), daemon=True).start()

    def _run(self, work: Callable[[], Result]) -> None:
        _of_this_thread.requests = self._requests
        _settle(self.outcome, work)
        self._requests.put(lambda: None)  # This wakes `serve`.

    def serve(self, seconds: float) -> bool:
        """Make the calls that the work hands back, for at most about `seconds`. Return whether it has ended."""
        deadline = time.monotonic() + seconds
        while not self.outcome.done() and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                self._requests.get(timeout=left)()
        return self.outcome.done()
