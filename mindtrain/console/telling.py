"""Choosing, in a worker, which of its lines also go above the bar."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from mindtrain import progress

# What these modules say is for the log alone, unless it is a warning.
_ROUTINE = (
    *("cluster", "data", "parallel", "runner", "training.callbacks.loss_monitor", "training.compile_cache"),
    *("training.datasets", "training.reference_pass", "training.throughput"),
)


class _Telling(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            progress.tell(f"{record.levelname.lower()}: {record.getMessage()}\n")
        elif not record.name.removeprefix("mindtrain.").startswith(_ROUTINE):
            step = progress.current_step()
            progress.tell(f"{'' if step is None else f'[step {step}] '}{record.getMessage()}\n")


class _Copied:
    """What the user's own code prints is meant to be seen."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        progress.tell(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def telling() -> Iterator[None]:
    """This does nothing unless a screen is watching the process."""
    if not progress.has_screen():
        yield
        return
    logger, handler = logging.getLogger("mindtrain"), _Telling()
    logger.addHandler(handler)
    try:
        with contextlib.redirect_stdout(_Copied(sys.stdout)):  # type: ignore[type-var]
            yield
    finally:
        logger.removeHandler(handler)
