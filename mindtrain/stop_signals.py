"""The signals that would end a process, caught so that the run can save first."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_ALWAYS = (signal.SIGTERM, signal.SIGINT)
_FATAL_BY_DEFAULT = {"SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGVTALRM", "SIGPROF", "SIGPWR"}


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Apart from SIGTERM and SIGINT, a signal that the program handles, or that nohup ignores, is left alone."""
    unhandled = (n for n in signal.Signals if n.name in _FATAL_BY_DEFAULT and signal.getsignal(n) == signal.SIG_DFL)
    numbers = [*_ALWAYS, *unhandled] if threading.current_thread() is threading.main_thread() else []
    previous = [signal.signal(number, lambda received, _: handle(signal.Signals(received))) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous):
            signal.signal(number, handler or signal.SIG_DFL)
