"""Running a job on this node until it has finished, has been stopped, or has failed too often."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from mindtrain.cluster.attempt import Attempt
from mindtrain.cluster.checking import Check
from mindtrain.cluster.logs import say
from mindtrain.cluster.meeting import Interrupted, Meeting
from mindtrain.cluster.peers import Peers
from mindtrain.cluster.plan import Ending, Plan
from mindtrain.errors import InputError, MindtrainError
from mindtrain.heartbeat import beating, phase
from mindtrain.restarts import RESUME_VARIABLE
from mindtrain.stop_signals import handling_stop_signals

_POLL_SECONDS = 0.1
_SECONDS_TO_PASS_A_REFUSAL_ON = 10
"""A node that left without meeting the others would have them wait for it until `--cluster_time_out`."""


@contextmanager
def _noting_signals() -> Iterator[list[str]]:
    """Yield a list, to which the name of each stop signal is added as it arrives."""
    received: list[str] = []
    with handling_stop_signals(lambda number: received.append(number.name)):
        yield received


def launch(plan: Plan, check_command: list[str] | None, after_attempt: Callable[[Path], None]) -> int:
    """Run the job, and restart it as the plan allows.

    `check_command` must first succeed on every node. `after_attempt` is called with each attempt's folder of logs.
    """
    # The launcher's heartbeat is a little slower than the workers', whose lines are more informative.
    with _noting_signals() as signals, beating("The launcher", patience=1.15):
        node = _Node(plan, check_command, signals)
        for restarts in range(plan.max_restarts + 1):
            outcome = node.run_once()
            if outcome.logs:
                with phase("uploading the logs"):
                    after_attempt(outcome.logs)
            if outcome.ending.code != 1 or signals or outcome.is_stopping or restarts == plan.max_restarts:
                break
            print(f"warning: {outcome.ending.message}", file=sys.stderr)
            say(f"Restart {restarts + 1} of {plan.max_restarts}, from the last checkpoint.")
    if outcome.logs and outcome.ending.code == 0:
        say(f"The job finished on all {plan.workers} worker(s).")
        return 0
    if signals or outcome.is_stopping:
        detail = outcome.ending.message if outcome.logs else "No worker had started."
        raise MindtrainError(f"The job was stopped by {signals[0] if signals else 'another node'}. {detail}")
    if outcome.refusal:
        return outcome.refusal
    raise (InputError if outcome.ending.code == 2 else MindtrainError)(outcome.ending.message)


class _Outcome(NamedTuple):
    ending: Ending
    is_stopping: bool = False
    logs: Path | None = None
    """The folder of the workers' logs, if any were started."""
    refusal: int = 0
    """The exit code of this node's check, if that has refused the job and printed why."""


class _Node:
    """What this node remembers from one attempt to the next."""

    def __init__(self, plan: Plan, check_command: list[str] | None, signals: list[str]) -> None:
        self._plan, self._check_command, self._signals = plan, check_command, signals
        self._started_at = float(os.environ.get(RESUME_VARIABLE) or time.time())
        self._resume_since: float | None = None

    def run_once(self) -> _Outcome:
        """Meet the other nodes, wait for every node's check, and then run the workers."""
        plan = self._plan
        # The nodes meet while they check, because one may have far more to download than another.
        with closing(Check(plan, self._check_command)) as check, closing(Meeting(plan, self._resume_since)) as meeting:
            if (master := _meet(meeting, check, self._signals)) is None:
                return _Outcome(Ending(check.refusal, "The check has refused the job."), refusal=check.refusal)
            with phase("waiting for the check" + " on every node" * (plan.nodes > 1)):
                ending = _watch(check, peers := Peers(plan, meeting.links), self._signals)
            if ending.code or peers.is_stopping:
                return _Outcome(ending, peers.is_stopping, refusal=check.refusal)
            self._check_command = None
            return self._run_workers(meeting, master)

    def _run_workers(self, meeting: Meeting, master: tuple[str, int]) -> _Outcome:
        plan, since = self._plan, meeting.resume_since
        self._resume_since = self._started_at if since is None else since
        meeting.release_port()
        with closing(Attempt(plan, master, {} if since is None else {RESUME_VARIABLE: str(since)})) as attempt:
            say(f"Started {plan.local_workers} of {plan.workers} worker(s). Logs are in {attempt.folder}.")
            with phase("waiting for the workers"):
                ending = _watch(attempt, peers := Peers(plan, meeting.links), self._signals)
        return _Outcome(ending, peers.is_stopping, attempt.folder)


def _meet(meeting: Meeting, check: Check, signals: list[str]) -> tuple[str, int] | None:
    """Return where the scheduler is to listen, or None if the check has refused the job meanwhile."""
    deadline = math.inf

    def is_interrupted() -> bool:
        nonlocal deadline
        if check.refusal:
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_PASS_A_REFUSAL_ON)
        return bool(signals) or time.monotonic() > deadline

    try:
        return meeting.hold(is_interrupted)
    except Interrupted:
        if signals:
            raise
        return None


def _watch(processes: Check | Attempt, peers: Peers, signals: list[str]) -> Ending:
    deadline = None
    while True:
        if peers.hang:
            processes.end_hung(peers.hang)
        own = processes.poll()
        if signals and deadline is None:
            peers.stop()
            if can_save := processes.ask_to_stop():
                say(f"{signals[0]}: the workers will save and stop. A second signal kills them.")
            deadline = time.monotonic() + peers.plan.stop_time_out * can_save
        gives_up = deadline is not None and (len(signals) > 1 or time.monotonic() >= deadline)
        gives_up |= peers.is_stopping and isinstance(processes, Check)  # Workers hear of a stop from each other.
        killed = Ending(1, "Its workers were killed before they had saved.") if gives_up else None
        if ending := peers.job_ending(own or killed, processes.statuses()) or killed:
            return ending
        time.sleep(_POLL_SECONDS)
