"""Drawing on the terminal what one worker has published, and picking the errors out of its log."""

import collections
import contextlib
import os
import re
import sys
import threading
import time

from mindtrain import heartbeat_clock
from mindtrain.console.bar import bar_text
from mindtrain.progress import ProgressFile, TextFile
from mindtrain.terminal import printable

_ERASE = "\r\x1b[K"
_OWN_RECORD = re.compile(rf"[\d-]+ [\d:,]+ - (mindtrain|.*{heartbeat_clock.MARK})")
_ERROR = re.compile(r"\b(ERROR|CRITICAL|FATAL)\b|^(\w*Error\b|Exception |(?i:error|fatal)\b|terminate called)")
_TRACEBACK = "Traceback (most recent call last)"
_IN_A_STEP = "running step "
# Shorter waits than these are not named, so that the bar does not flicker.
_SLOW_PHASE_SECONDS, _SLOW_STEP_SECONDS = 1, 30
_OTHER_BAR_SECONDS = 5
_LAST_WORDS = 20

_drawing = threading.RLock()
_drawn = ""


def is_terminal() -> bool:
    """Whether this process's output all goes to a terminal on which a line can be drawn again."""
    try:
        are_own = (sys.stdout.fileno(), sys.stderr.fileno()) == (1, 2)
    except (AttributeError, OSError, ValueError):
        return False
    return are_own and os.isatty(1) and os.isatty(2) and os.environ.get("TERM") != "dumb"


def print_above(line: str) -> None:
    """Print a line in the bar's place, if there is a bar. A closed terminal is no reason to end the job."""
    _write(f"{line}\n", bar="")


def _write(lines: str, bar: str) -> None:
    global _drawn
    with _drawing, contextlib.suppress(OSError):
        if lines or bar != _drawn:
            erase, _drawn = _ERASE * bool(_drawn), bar
            print(f"{erase}{lines}{bar}", end="", flush=True)


def _is_in_background() -> bool:
    try:
        return os.tcgetpgrp(1) != os.getpgrp()
    except OSError:
        return False  # A job on virtual cards has a session of its own, and cannot tell.


def _columns() -> int:
    with contextlib.suppress(OSError):
        return os.get_terminal_size(1).columns or 80
    return 80


class Screen:
    def __init__(self, progress: ProgressFile, text: TextFile) -> None:
        self._progress, self._text = progress, text
        self._doing, self._began = "starting", time.monotonic()
        self._other_bar, self._other_bar_at = "", 0.0
        self._is_in_traceback = False
        self._unseen: collections.deque[str] = collections.deque(maxlen=_LAST_WORDS)

    def refresh(self) -> None:
        """Print what the worker has said since the last call, and draw the bar again."""
        self._show_text()
        _write("", "" if _is_in_background() else self._bar())

    def doing(self) -> str:
        if (activity := self._progress.read()).notes and activity.doing != self._doing:
            self._doing, self._began = activity.doing, time.monotonic()
        return self._doing

    def see_log_line(self, line: str) -> None:
        """Show the line if it is part of another library's error. Our own lines come from the worker itself."""
        if _OWN_RECORD.match(line):
            if heartbeat_clock.MARK not in line:
                self._unseen.clear()
        elif self._is_in_traceback or line.startswith(_TRACEBACK) or _ERROR.search(line):
            self._is_in_traceback = line.startswith(_TRACEBACK) or (self._is_in_traceback and line.startswith(" "))
            self.show(line)
        elif line.strip():
            self._unseen.append(line)

    def see_other_bar(self, text: str) -> None:
        """A library's own bar, such as that of a download, stands in for ours while it moves."""
        self._other_bar, self._other_bar_at = text, time.monotonic()

    def show(self, line: str) -> None:
        self._show_text()
        print_above(printable(line))

    def show_last_words(self) -> None:
        """Show what libraries have written since our own last line. Before a crash, that may be its cause."""
        while self._unseen:
            self.show(self._unseen.popleft())

    def close(self) -> None:
        """Leave the last bar standing, as a line of its own."""
        self._show_text(to_the_end=True)
        steps = self._progress.read_steps()
        is_begun = steps and steps.loss is not None
        last = bar_text(steps._replace(seconds_left=None), "", _columns(), _is_ascii()) if steps and is_begun else ""
        _write(last and f"{last}\n", bar="")

    def _show_text(self, to_the_end: bool = False) -> None:
        with _drawing:
            for line in self._text.new_lines(to_the_end):
                print_above(printable(line.rpartition("\r")[2]))

    def _bar(self) -> str:
        patience = _SLOW_STEP_SECONDS if self.doing().startswith(_IN_A_STEP) else _SLOW_PHASE_SECONDS
        now, steps = time.monotonic(), self._progress.read_steps()
        minutes, seconds = divmod(int(now - self._began), 60)
        doing = f"{self._doing} ({minutes}:{seconds:02d})"
        if self._other_bar and now - self._other_bar_at < _OTHER_BAR_SECONDS:
            doing = self._other_bar
        elif steps and steps.loss is not None and now - self._began < patience:
            doing = ""
        return bar_text(steps, printable(" ".join(doing.splitlines())).expandtabs(1), _columns(), _is_ascii())


def _is_ascii() -> bool:
    return "utf" not in (sys.stdout.encoding or "").lower()
