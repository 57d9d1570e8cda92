"""The check that a launcher runs before msrun. It has its own process, so the launcher holds no data and no card."""

import contextlib
import os
import signal
import subprocess

import psutil

from mindtrain.cluster.hangs import Hang, Status
from mindtrain.cluster.plan import Ending, Plan
from mindtrain.cluster.watching import ProcessWatch, abort


class Check:
    """It is watched just as an `Attempt` is. With no command it has already succeeded."""

    def __init__(self, plan: Plan, command: list[str] | None) -> None:
        self._watch = ProcessWatch("The check" + f" on node {plan.node}" * (plan.nodes > 1), 0)
        self._ending = None if command else Ending(0)
        self._process = None
        if command:
            environment = os.environ | self._watch.environment
            self._process = psutil.Popen(command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True)

    @property
    def refusal(self) -> int:
        """The exit code with which the check has refused the job, after printing why. Otherwise 0."""
        return max(self._process.poll() or 0, 0) if self._process else 0

    def poll(self) -> Ending | None:
        if self._ending is None and self._process and (code := self._process.poll()) is not None:
            how = f"was killed by signal {-code}" if code < 0 else "has refused the job, and its output says why"
            self._ending = Ending(2 if code == 2 else 1, f"{self._watch.who} {how}.") if code else Ending(0)
        return self._ending

    def statuses(self) -> list[Status]:
        return [self._watch.status(self._process)] if self._process and not self._ending else []

    def end_hung(self, hang: Hang) -> None:
        if self._process and hang.who == self._watch.who and self._ending is None:
            self._ending = Ending(1, f"{hang.account} Its Python stack is in that node's output.")
            abort(self._process)

    def ask_to_stop(self) -> bool:
        """Return False, since a check has nothing to save."""
        return False

    def close(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, psutil.TimeoutExpired):
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait(10)
        self._watch.close()
