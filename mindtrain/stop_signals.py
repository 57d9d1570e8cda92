"""The signals that would end a process, caught so that the run can save first."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_ALWAYS = (signal.SIGTERM, signal.SIGINT)
# SIGVTALRM and SIGPROF come from timers of the process itself, whose handlers in C Python cannot see.
_FATAL_BY_DEFAULT = {"SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGPWR"}


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[signal.Signals], None]) -> Iterator[Callable[[], object]]:
    """Apart from SIGTERM and SIGINT, a signal that the program handles, or that nohup ignores, is left alone.

    It yields a function that sets the handlers again. MindSpore takes SIGINT over whenever it runs a graph,
    and passes it on as SIGTERM.
    """
    unhandled = (n for n in signal.Signals if n.name in _FATAL_BY_DEFAULT and signal.getsignal(n) == signal.SIG_DFL)
    numbers = [*_ALWAYS, *unhandled] if threading.current_thread() is threading.main_thread() else []

    def set_handlers() -> list[Any]:
        return [signal.signal(number, lambda received, _: handle(signal.Signals(received))) for number in numbers]

    previous = set_handlers()
    try:
        yield set_handlers
    finally:
        for number, handler in zip(numbers, previous):
            signal.signal(number, handler or signal.SIG_DFL)
