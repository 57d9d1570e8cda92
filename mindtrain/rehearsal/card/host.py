"""Running a command and its child processes on virtual cards. This process acts as the cards until the command ends."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import psutil

from mindtrain.errors import MindtrainError
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.parallel.cards import CARDS_VARIABLE, CHIP_VARIABLE, free_mib, full_chip_name
from mindtrain.rehearsal.card.scheduler import Scheduler
from mindtrain.rehearsal.card.server import Server
from mindtrain.rehearsal.card.toolkit import standin_environment
from mindtrain.stop_signals import handling_stop_signals

_CARDS_PER_SERVER = 8
_LINGER_SECONDS, _SEARCH_SECONDS = 60, 300


@dataclass(frozen=True)
class Cards:
    chip: str = DEFAULT_CHIP
    count: int = 1
    order: int | None = None
    """If given, it seeds a random order of execution, in which streams run as far apart as their events allow."""
    trace: Path | None = None
    """A file that gets one line for every task."""


def run_on_cards(command: Sequence[str], cards: Cards, log: TextIO | None = None) -> int:
    """Return the command's exit code, as a shell gives it; or 1 if it did not notice that a card had failed.

    `log` gets its output and the cards' errors, in place of the terminal.
    """
    chip, environment = full_chip_name(cards.chip), standin_environment()
    with contextlib.ExitStack() as held:
        trace = held.enter_context(cards.trace.open("w", encoding="utf-8")) if cards.trace else None
        server = held.enter_context(contextlib.closing(Server(chip, Scheduler(cards.order, trace), log or sys.stderr)))
        environment |= {
            CARDS_VARIABLE: server.address,
            CHIP_VARIABLE: chip,
            "MINDTRAIN_CARD_COUNT": str(max(cards.count, _CARDS_PER_SERVER)),
            "MINDTRAIN_CARD_MIB": str(free_mib(chip)),
        }
        # The command has its own process session, so it gets Ctrl+C once, from here, and not also from the terminal.
        child = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        held.callback(child.kill)
        # A job that is asked to stop still needs its cards, to save.
        with handling_stop_signals(child.send_signal):
            server.serve(lambda: child.poll() is None)
        # Under msrun the command is the scheduler, which ends a moment before the workers do.
        deadline = time.monotonic() + _LINGER_SECONDS * (child.returncode == 0)
        server.serve(lambda: bool(server.scheduler.cards) and time.monotonic() < deadline)
    return 128 - child.returncode if child.returncode < 0 else child.returncode or int(server.has_failed)


def environment_of_schedulers_cards() -> dict[str, str]:
    """Wait for msrun's scheduler to start the cards, and return the variables with which this worker reaches them."""
    job = {name: os.environ.get(name) for name in ("MS_SCHED_HOST", "MS_SCHED_PORT")} | {"MS_ROLE": "MS_SCHED"}
    deadline = time.monotonic() + _SEARCH_SECONDS
    environment = standin_environment()
    while time.monotonic() < deadline:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                theirs = process.environ() if process.uids().real == os.getuid() else {}
                if CARDS_VARIABLE in theirs and job.items() <= theirs.items():
                    return environment | {name: value for name, value in theirs.items() if "MINDTRAIN_CARD" in name}
        time.sleep(0.5)
    raise MindtrainError("--virtual: the job's scheduler has started no cards on this machine. See scheduler.log.")
