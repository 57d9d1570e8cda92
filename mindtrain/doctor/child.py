"""Running a program that may crash or hang."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindtrain.doctor.credentials import without_credentials

RECORDS = "records.jsonl"
"""A probe adds a line to this file, in its working folder, at each step. So a crash shows how far it had come."""
_PACKAGE_PARENT = Path(__file__).parents[2]
_SECONDS_TO_END = 3
_LINES, _COLUMNS = 8, 300


@dataclass(frozen=True)
class Outcome:
    failure: str
    """How it ended, in words that follow the program's name; or nothing if it succeeded."""
    output: str
    records: dict[str, Any]
    timed_out: bool = False

    @property
    def last_lines(self) -> tuple[str, ...]:
        return last_lines(self.output)


def last_lines(text: str) -> tuple[str, ...]:
    # Credentials go first, because one that has been cut short is no longer recognised.
    lines = [line.rstrip()[:_COLUMNS] for line in without_credentials(text).splitlines() if line.strip(" -^~")]
    return tuple(lines[-_LINES:])


def record(**facts: Any) -> None:
    with open(RECORDS, "a", encoding="utf-8") as file:
        print(json.dumps(facts), file=file)


def run(command: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None) -> Outcome:
    """Run it in a temporary folder, because MindSpore and CANN leave files where they run."""
    entries = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    # A checkout that is not installed must still be found from there.
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": os.pathsep.join([*entries, str(_PACKAGE_PARENT)])}
    with tempfile.TemporaryDirectory(prefix="mindtrain-doctor-", ignore_cleanup_errors=True) as folder:
        log, records = Path(folder, "output.log"), Path(folder, RECORDS)
        # A pipe would be held open by any process that the child leaves behind.
        with log.open("wb") as file:
            try:
                child = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            except OSError as error:
                return Outcome(f"could not start ({error.strerror})", "", {})
        code = _wait(child, seconds)
        lines = records.read_text("utf-8").splitlines() if records.exists() else []
        facts = {name: fact for line in lines for name, fact in json.loads(line).items()}
        return Outcome(_failure(code, seconds), log.read_text("utf-8", "replace"), facts, code is None)


def _wait(child: "subprocess.Popen[bytes]", seconds: float) -> int | None:
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # The virtual cards pass SIGTERM on to their program. A process that is stuck in the driver outlives even
        # SIGKILL, so neither wait is endless.
        for number in (signal.SIGTERM, signal.SIGKILL) if child.poll() is None else ():
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, number)
                child.wait(_SECONDS_TO_END)


def _failure(code: int | None, seconds: float) -> str:
    if code is None:
        return f"did not finish in {seconds:g} s"
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"failed with exit code {code}" if code else ""
