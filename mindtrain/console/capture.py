"""Sending all that a lone worker writes, from Python or from native code, to a viewer process."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios
import traceback
import tty
from collections.abc import Iterator
from pathlib import Path

from mindtrain import progress
from mindtrain.console import viewer
from mindtrain.errors import MindtrainError

_START = f"import sys; sys.path[:] = sys.argv[1].split(':'); import {viewer.__name__} as v; v.main(*sys.argv[2:])"
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_OTHER_BARS_SIZE = struct.pack("4H", 24, 80, 0, 0)


@contextlib.contextmanager
def captured(log: Path) -> Iterator[None]:
    """If no viewer can be started, the output stays on the terminal."""
    with contextlib.ExitStack() as held:
        records = held.enter_context(contextlib.closing(progress.ProgressFile()))
        text = held.enter_context(contextlib.closing(progress.TextFile()))
        if (output := _to_new_viewer(log, [records.descriptor, text.descriptor], held)) is not None:
            held.enter_context(_redirected(output))
            held.enter_context(progress.publishing_to(records, text))
            if not faulthandler.is_enabled():
                faulthandler.enable(2, all_threads=False)
                held.callback(faulthandler.disable)
        try:
            yield
        except Exception as error:
            # The caller shows it on the terminal, and the log should have it too.
            said = f"error: {error}\n" if isinstance(error, MindtrainError) else traceback.format_exc()
            held.close()
            with contextlib.suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
                file.write(said)
            raise


def _to_new_viewer(log: Path, files: list[int], held: contextlib.ExitStack) -> int | None:
    """Return a pseudo-terminal that the viewer reads. On a pipe, libraries would not show how a download is going."""
    try:
        theirs, ours = os.openpty()
    except OSError:
        return None
    tty.setraw(ours)
    fcntl.ioctl(ours, termios.TIOCSWINSZ, _OTHER_BARS_SIZE)
    answer, ready = os.pipe()
    passed = [theirs, ready, *files]
    command = [sys.executable, "-c", _START, ":".join(sys.path), str(log), *map(str, [os.getpid(), *passed])]
    # The viewer inherits this mask. So Ctrl+Z stops it along with the worker, but no signal to the job ends it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _JOB_CONTROL)
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(theirs)
        os.close(ready)
    held.callback(_part_from, process, ours)
    with open(answer, "rb", buffering=0) as answers:
        return ours if answers.read(len(viewer.READY)) else None


def _part_from(process: subprocess.Popen[bytes], output: int) -> None:
    with contextlib.suppress(OSError):
        os.write(output, viewer.GOODBYE)
    process.wait()
    os.close(output)


@contextlib.contextmanager
def _redirected(output: int) -> Iterator[None]:
    originals = {number: os.dup(number) for number in (1, 2)}
    _flush()
    for number in originals:
        os.dup2(output, number)
    try:
        yield
    finally:
        _flush()
        for number, original in originals.items():
            os.dup2(original, number)
            os.close(original)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
