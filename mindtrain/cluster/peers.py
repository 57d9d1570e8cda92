"""How the launchers of a job's nodes agree that it has hung, or on how it ended. Node 0 decides, and tells the rest."""

import time
from dataclasses import replace

from mindtrain.cluster.hangs import AwakeClock, Hang, Status, find_hang, find_laggard
from mindtrain.cluster.links import MAX_MESSAGE_BYTES, Link, Message
from mindtrain.cluster.plan import Ending, Plan
from mindtrain.terminal import printable

_GRACE_SECONDS = 1.0
"""How long node 0 waits, after the first report of a failure, in case another node reports an earlier one."""
_LONGEST_REPORT_INTERVAL = 10.0
_MOST_CHARACTERS = MAX_MESSAGE_BYTES // 16


class Peers:
    """The launchers during one part of an attempt: the check, or the run of the workers."""

    def __init__(self, plan: Plan, links: dict[int, Link]) -> None:
        self.plan, self._links, self._clock = plan, links, AwakeClock()
        self.is_stopping = False
        """Whether any node has been told to stop, so that none restarts."""
        self.hang: Hang | None = None
        """Once this is set, the node that has the hung process is to end it, and report that as its ending."""
        self._endings: dict[int, Ending] = {}
        self._statuses: dict[int, list[Status]] = {}
        self._heard_at = dict.fromkeys(links, 0.0)
        self._reported_at = 0.0
        self._failed_at: float | None = None
        self._hung_node: int | None = None
        self._laggard: Status | None = None

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self._tell_all(stop=True)

    def job_ending(self, own: Ending | None, statuses: list[Status]) -> Ending | None:
        """Return how the whole job ended, or None if that is not yet known.

        `own` is how this node's processes ended, if they have. `statuses` are of those that are still running.
        """
        node = self.plan.node
        self._report(own, statuses)
        for other in self._links:
            self._hear(other)
        if node > 0:
            return self._endings.get(0)
        self._look_for_hang()
        if ending := self._verdict():
            self._tell_all(ending=_shortened(ending))
        return ending

    def _tell_all(self, **fields: object) -> None:
        for link in self._links.values():
            link.send(**fields)

    def _report(self, own: Ending | None, statuses: list[Status]) -> None:
        node = self.plan.node
        self._statuses[node] = statuses
        if own and node not in self._endings:
            self._endings[node] = own
            if node > 0:
                self._tell_all(ending=_shortened(own), statuses=[])
        if self._clock() - self._reported_at > min(_LONGEST_REPORT_INTERVAL, self.plan.hang_time_out / 10):
            self._reported_at = self._clock()
            # Node 0's message only shows that it is alive.
            self._tell_all(statuses=[replace(each, doing=_sendable(each.doing)) for each in statuses if node > 0])

    def _hear(self, other: int) -> None:
        link = self._links[other]
        for message in link.receive():
            self._heard_at[other] = self._clock()
            self._take(other, message)
            if message.ending and other == 0:
                return  # What follows belongs to the next part of the attempt.
        silence = self._clock() - self._heard_at[other]
        if not link.is_open or silence > self.plan.hang_time_out:
            how = f"has said nothing for {silence:,.0f} s" if link.is_open else "no longer answers"
            # The time is set back, because this node's workers notice the loss, and fail, a moment before the
            # launcher does.
            self._endings.setdefault(other, Ending(1, f"Node {other} is gone: its launcher {how}.", time.time() - 1))

    def _take(self, other: int, message: Message) -> None:
        if message.stop:
            self.stop()
        if message.statuses is not None:
            self._statuses[other] = message.statuses
        if message.hang:
            self.hang = replace(message.hang, account=printable(message.hang.account))
        if message.ending:
            self._endings[other] = replace(message.ending, message=printable(message.ending.message))

    def _look_for_hang(self) -> None:
        has_failed = any(ending.code for ending in self._endings.values())
        if self.hang or has_failed or len(self._statuses) < self.plan.nodes:
            return
        running = [(node, status) for node in sorted(self._statuses) for status in self._statuses[node]]
        statuses = [status for _, status in running]
        self._laggard = find_laggard(statuses)
        if hang := find_hang(statuses, self.plan.hang_time_out):
            self.hang = replace(hang, account=_sendable(printable(hang.account)))
            self._hung_node = next(node for node, status in running if status.who == hang.who)
            self._tell_all(hang=self.hang)

    def _verdict(self) -> Ending | None:
        # Ending a hung process makes others fail, perhaps before its stack has been sent.
        if self._hung_node is not None and ((ending := self._endings.get(self._hung_node)) is None or ending.code):
            return ending
        failures = [ending for ending in self._endings.values() if ending.code]
        if failures and self._failed_at is None:
            self._failed_at = time.monotonic()
        is_grace_over = self._failed_at is not None and time.monotonic() - self._failed_at > _GRACE_SECONDS
        if not is_grace_over and len(self._endings) < self.plan.nodes:
            return None
        return self._with_laggard(min(failures, key=lambda failure: failure.at, default=Ending(0)))

    def _with_laggard(self, ending: Ending) -> Ending:
        """When one of MindSpore's time-outs ends a job, the rank that fails is one that was waiting."""
        late = self._laggard
        if ending.code != 1 or self.is_stopping or late is None or ending.message.startswith(f"{late.who} "):
            return ending
        cause = (
            f"{late.who} may be the cause: it had made no progress for {late.quiet_seconds:,.0f} s, while {late.doing}."
        )
        return replace(ending, message=f"{ending.message}\n{printable(cause)}")


def _sendable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which JSON cannot."""
    return text.encode(errors="replace").decode()


def _shortened(ending: Ending) -> Ending:
    """Keep both ends of a message that is too long to send: who failed, and the last line of the traceback."""
    text, half = _sendable(ending.message), _MOST_CHARACTERS // 2
    return replace(ending, message=text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} ... {text[-half:]}")
