"""Running a job on this node until it has finished, has been stopped, or has failed too often."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from mindtrain.cluster.attempt import Attempt, say
from mindtrain.cluster.peers import Peers
from mindtrain.cluster.plan import Ending, Plan
from mindtrain.errors import InputError, MindtrainError
from mindtrain.heartbeat import beating, phase
from mindtrain.restarts import RESUME_VARIABLE
from mindtrain.stop_signals import handling_stop_signals

_POLL_SECONDS = 0.1


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[str]]:
    """Yield a list, to which the name of each stop signal is added as it arrives."""
    received: list[str] = []
    with handling_stop_signals(lambda number: received.append(number.name)):
        yield received


def launch(plan: Plan, check: list[str] | None, after_attempt: Callable[[Path], None]) -> int:
    """Run the job, and restart it as the plan allows.

    `check` is a command that must succeed first. `after_attempt` is called with each attempt's folder of logs.
    """
    with _noting_signals() as signals:
        if check and (code := _run_check(check, signals)):
            return code
        resuming = {RESUME_VARIABLE: os.environ.get(RESUME_VARIABLE, str(time.time()))}
        # The launcher's heartbeat is a little slower than the workers', whose lines are more informative.
        with beating("The launcher", patience=1.15):
            for restarts in range(plan.max_restarts + 1):
                with (
                    contextlib.closing(Peers(plan, lambda: bool(signals))) as peers,
                    contextlib.closing(Attempt(plan, peers.meet(), resuming if restarts else {})) as attempt,
                ):
                    say(f"Started {plan.local_workers} of {plan.workers} worker(s). Logs are in {attempt.folder}.")
                    ending = _watch(attempt, peers, signals)
                with phase("uploading the logs"):
                    after_attempt(attempt.folder)
                if ending.code != 1 or signals or peers.is_stopping or restarts == plan.max_restarts:
                    break
                print(f"warning: {ending.message}", file=sys.stderr)
                say(f"Restart {restarts + 1} of {plan.max_restarts}, from the last checkpoint.")
    if ending.code == 0:
        say(f"The job finished on all {plan.workers} worker(s).")
        return 0
    if signals or peers.is_stopping:
        raise MindtrainError(f"The job was stopped by {signals[0] if signals else 'another node'}. {ending.message}")
    raise (InputError if ending.code == 2 else MindtrainError)(ending.message)


def _run_check(command: list[str], signals: list[str]) -> int:
    """Run the check in its own process, so that the launcher holds neither the data's memory nor a card."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as check:
        while check.poll() is None and not signals:
            time.sleep(_POLL_SECONDS)
        if signals:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(check.pid, signal.SIGKILL)
            raise MindtrainError(f"Stopped by {signals[0]} before any worker had started.")
    if check.returncode < 0:
        raise MindtrainError(f"Checking the recipe was killed by signal {-check.returncode}.")
    return check.returncode


def _watch(attempt: Attempt, peers: Peers, signals: list[str]) -> Ending:
    deadline = None
    with phase("waiting for the workers"):
        while True:
            own = attempt.poll()
            if signals and deadline is None:
                peers.stop()
                say(f"{signals[0]}: the workers will save and stop. A second signal kills them.")
                deadline = time.monotonic() + attempt.plan.stop_time_out * attempt.ask_to_stop()
            gives_up = deadline is not None and (len(signals) > 1 or time.monotonic() >= deadline)
            killed = Ending(1, "Its workers were killed before they had saved.") if gives_up else None
            if ending := peers.job_ending(own or killed) or killed:
                return ending
            time.sleep(_POLL_SECONDS)
