"""The process that takes all the output of a lone worker, writes it to the log file, and draws the screen.

It outlives a worker that crashes, and then shows the last words that would otherwise be only in the file.
"""

import contextlib
import os
import re
import select
import signal
import sys
import time
from pathlib import Path

from mindtrain.console.screen import Screen
from mindtrain.progress import ProgressFile, TextFile

READY, GOODBYE = b"ready", b"\0mindtrain: goodbye\0"
_REFRESH_SECONDS = 0.1
_CRASH = "Fatal Python error: "
_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


class _LogFile:
    """Lines wait until the run has made its output folder, so that a refused job leaves no folder behind."""

    def __init__(self, path: Path, screen: Screen) -> None:
        self.path, self._screen = path, screen
        self._waiting: list[str] = []
        self._has_warned = False

    def add(self, line: str) -> None:
        self._waiting.append(f"{line}\n")

    def flush(self) -> None:
        if not (self._waiting and os.path.isdir(self.path.parent)):
            return
        lines, self._waiting = self._waiting, []
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(lines)
        except OSError as error:
            if not self._has_warned:
                self._screen.show(f"warning: the log cannot be written to {self.path}: {error.strerror}.")
            self._has_warned = True


class _Viewer:
    def __init__(self, screen: Screen, log: Path) -> None:
        self.screen, self.log = screen, _LogFile(log, screen)
        self._unfinished, self._is_crashing = b"", False

    def follow(self, output: int, worker: int) -> bool:
        """Return whether the worker said goodbye. A process that it has forked may hold `output` open after that."""
        refreshed = 0.0
        while True:
            is_dead, received = os.getppid() != worker, b""
            if select.select([output], [], [], 0 if is_dead else _REFRESH_SECONDS)[0]:
                with contextlib.suppress(OSError):  # This is how a pseudo-terminal says that its other end is closed.
                    received = os.read(output, 1 << 16)
                is_dead = not received
            text, goodbye, _ = (self._unfinished + received).partition(GOODBYE)
            if goodbye or (is_dead and not received):
                self._take(text + b"\n" * bool(text))
                return bool(goodbye)
            self._take(text)
            if time.monotonic() - refreshed >= _REFRESH_SECONDS and not self._is_crashing:
                self.log.flush()
                self.screen.refresh()
                refreshed = time.monotonic()

    def _take(self, text: bytes) -> None:
        *lines, rest = text.split(b"\n")
        for line in filter(None, map(_as_last_drawn, lines)):
            self.log.add(line)
            if _CRASH in line:
                self._is_crashing = True
                self.screen.show_last_words()
            if not self._is_crashing:
                self.screen.see_log_line(line)
            elif not line.startswith("Extension modules: "):
                self.screen.show(line)
        self._unfinished = rest[max(0, rest.rstrip(b"\r").rfind(b"\r")) :]
        if self._unfinished.startswith(b"\r") and text != self._unfinished:
            self.screen.see_other_bar(_as_last_drawn(rest))

    def report_death(self) -> None:
        cause = "crashed" if self._is_crashing else "crashed or was killed, perhaps for want of memory,"
        if signal.SIGINT in signal.sigpending() and not self._is_crashing:
            cause = "was ended by Ctrl+C"  # MindSpore's handler turns it into a SIGTERM.
        else:
            self.screen.show_last_words()
        self.log.add(message := f"error: the run {cause} while {self.screen.doing()}.")
        self.log.flush()
        self.screen.show(message + f" Its log is {self.log.path}." * os.path.isfile(self.log.path))


def _as_last_drawn(line: bytes) -> str:
    return _ESCAPE.sub("", line.decode(errors="replace")).rstrip().rpartition("\r")[2]


def main(log: str, *numbers: str) -> None:
    worker, output, ready, progress, text = map(int, numbers)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    viewer = _Viewer(Screen(ProgressFile(progress), TextFile(text)), Path(log))
    os.write(ready, READY)
    if viewer.follow(output, worker):
        viewer.log.flush()
        viewer.screen.close()
    else:
        viewer.report_death()
