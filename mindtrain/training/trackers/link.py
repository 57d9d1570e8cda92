"""The trainer's end of a tracker's process.

Messages go through a file, because writing to a pipe would stall training once the process stopped reading.
"""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from mindtrain.errors import without_url_secrets
from mindtrain.training.trackers import TITLES, sender

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 5


class Link:
    """No method raises an error. A tracker that has failed gets one warning, and nothing more is sent to it."""

    def __init__(self, client: str, folder: Path, time_out: float) -> None:
        self._title, self._log, self._time_out = TITLES[client], folder / "client.log", time_out
        self._process: subprocess.Popen[bytes] | None = None
        self._has_failed = False
        try:
            folder.mkdir(exist_ok=True)
            self._messages = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            descriptor = self._messages.fileno()
            with self._log.open("ab") as log:
                # With no terminal and no input, a client cannot ask for a login, and Ctrl+C does not reach it.
                self._process = subprocess.Popen(
                    [sys.executable, sender.__file__, client, str(descriptor), str(os.getpid()), str(time_out)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    pass_fds=[descriptor],
                    start_new_session=True,
                )
        except OSError as error:
            self._fail(f"could not be started: {error.strerror}")
            return
        self._listener = threading.Thread(target=self._listen, args=(self._process,), daemon=True)
        self._listener.start()

    def send(self, kind: str, content: dict[str, Any]) -> None:
        if not self._has_failed:
            try:
                self._messages.write(json.dumps([kind, content]).encode() + b"\n")
            except OSError as error:
                self._fail(f"cannot be given the metrics: {error.strerror}")

    def close(self) -> None:
        """Give the process its time to send the rest, and then end it and all that it has started."""
        if (process := self._process) is None:
            return
        try:
            self._listener.join(0 if self._has_failed else self._time_out)
            if self._listener.is_alive():
                self._fail(f"had not sent everything {self._time_out:g} s after the run ended")
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0 if self._has_failed else _EXIT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            self._messages.close()
            self._process, self._has_failed = None, True

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout:
            for kind, text in map(json.loads, process.stdout):
                if kind == sender.DONE:
                    return
                if kind == sender.FAILED:
                    return self._fail(f"has failed: {text}")
                level = logging.WARNING if kind == sender.WARNING else logging.INFO
                logger.log(level, f"{self._title} {without_url_secrets(text)}")
        self._fail("has crashed")

    def _fail(self, what: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            logger.warning(
                f"{self._title} {without_url_secrets(what).rstrip('.')}. Training is not affected, and metrics.jsonl "
                f"has every step. The client's output is in {self._log}."
            )
