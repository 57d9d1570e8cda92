"""The workers' logs, as a launcher shows them: new lines as the job runs, and the part that explains a failure."""

import time
from collections.abc import Callable
from pathlib import Path

from mindtrain import heartbeat, heartbeat_clock
from mindtrain.background import BackgroundWork
from mindtrain.cluster.watching import split_off_stacks
from mindtrain.console.screen import Screen, print_above
from mindtrain.terminal import printable

_TAIL_BYTES, _TAIL_LINES, _TRACEBACK_LINES = 1 << 18, 20, 120


def say(line: str) -> None:
    print_above(line)
    heartbeat.note_output()


def _tail(log: Path) -> str:
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")


def _indented(lines: list[str]) -> str:
    # The scheduler's log quotes whatever a caller has sent it.
    return "".join(f"\n    {printable(line)}" for line in lines)


def stacks(log: Path) -> str:
    return _indented(split_off_stacks(_tail(log))[1])


def excerpt(log: Path) -> str:
    """Return the part of a log to show: from its traceback or our own error message on, or else its last lines.

    If the process crashed, its Python stacks follow.
    """
    written, frames = split_off_stacks(_tail(log))
    lines = written.splitlines()[-_TRACEBACK_LINES:]
    errors = [number for number, line in enumerate(lines) if line.startswith(("Traceback (most recent", "error: "))]
    return _indented(lines[errors[0] if errors else -_TAIL_LINES :] + frames)


class Logs(dict[str, Path]):
    """Each process's log, by the process's name."""

    def __init__(self, shown_ranks: list[int], screen: Screen | None = None) -> None:
        self._shown, self._screen = list(map(str, shown_ranks)), screen
        self._shown_bytes: dict[str, int] = {}
        self._last_beat = (b"", 0.0)

    def show(self, to_the_end: bool = False) -> None:
        """Print the new lines of the chosen ranks.

        From other ranks, print only heartbeat lines, without repeating one. A screen is given the lines instead.
        """
        for name, log in self.items():
            with log.open("rb") as file:
                file.seek(self._shown_bytes.get(name, 0))
                text = file.read()
            text = text if to_the_end else text[: text.rfind(b"\n") + 1]
            self._shown_bytes[name] = self._shown_bytes.get(name, 0) + len(text)
            if self._screen:
                for shown in text.decode(errors="replace").splitlines() * (name in self._shown):
                    if not shown.startswith("error: "):  # The launcher quotes that as it ends.
                        self._screen.see_log_line(shown)
                continue
            for line in text.split(b"\n"):
                doing = line.partition(heartbeat_clock.MARK.encode())[2].rpartition(b" (")[0]
                is_news = (
                    doing != self._last_beat[0] or time.monotonic() - self._last_beat[1] > heartbeat.interval() / 2
                )
                if line and (name in self._shown or (doing and is_news)):
                    self._last_beat = (doing, time.monotonic()) if doing else self._last_beat
                    label = f"[rank {name}] " if len(self._shown) > 1 else ""
                    say(label + line.decode(errors="replace"))


class LogDisk:
    """Runs what reads the logs' disk in a thread. A launcher that stalled along with that disk could name no hang."""

    def __init__(self) -> None:
        self._reading: BackgroundWork[None] | None = None
        self._began = 0.0

    def answers(self, read: Callable[[], None], seconds: float) -> bool:
        """Return whether `read` finished within `seconds`. It is not begun while an earlier one is still running."""
        if self._reading and not self._reading.serve(self._began + seconds - time.monotonic()):
            return False
        self._reading, self._began = BackgroundWork(read), time.monotonic()
        if has_finished := self._reading.serve(seconds):
            self._reading.outcome.result()
        return has_finished
