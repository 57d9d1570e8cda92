"""Where a rank's step goes. Each moment is counted once, so the parts add up to the step."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from mindtrain.rehearsal.timeline.simulation import Span
from mindtrain.rehearsal.timeline.tasks import Kind

PARTS = ("matrix", "vector", "exposed_communication", "host_waits", "launches", "bubble")


class _Intervals:
    """The union of some stretches of time."""

    def __init__(self, intervals: Iterable[tuple[float, float]]) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []
        for start, end in sorted(intervals):
            if self.ends and start <= self.ends[-1]:
                self.ends[-1] = max(self.ends[-1], end)
            else:
                self.starts.append(start)
                self.ends.append(end)
        self.totals = [0.0, *itertools.accumulate(end - start for start, end in zip(self.starts, self.ends))]

    def within(self, start: float, end: float) -> float:
        return self._before(end) - self._before(start)

    def _before(self, time: float) -> float:
        begun = bisect.bisect_right(self.starts, time)
        return self.totals[begun] - max(self.ends[begun - 1] - time, 0.0) if begun else 0.0


def break_down(spans: Sequence[Span], step_seconds: float) -> dict[str, float]:
    """Return the seconds of each of PARTS.

    While the cores are idle, the time goes to communication if any data is moving, then to the bubble if the next
    kernel is held up by another stage, and otherwise to the host. That is `launches` where it would have been behind
    even without its waits.
    """
    parts = dict.fromkeys(PARTS, 0.0)
    transfers = [span for span in spans if span.task.kind is Kind.COMMUNICATION]
    moving = _Intervals((span.start, span.end) for span in transfers)
    pending = _Intervals((span.ready, span.end) for span in transfers)
    reads = [span for span in spans if span.task.kind is Kind.HOST_WAIT]
    blocked = _Intervals((span.start, span.end) for span in reads)
    resumed = [0.0, *(span.end for span in reads)]
    idle_from = 0.0
    for span in (span for span in spans if span.task.kind in (Kind.MATRIX, Kind.VECTOR)):
        parts[span.task.kind.value] += span.task.seconds - span.task.exposed
        parts["exposed_communication"] += span.task.exposed
        if span.start > idle_from:
            # A kernel that starts as it is launched was not held up by the card, after the host's last wait.
            last_wait = resumed[bisect.bisect_left(resumed, span.launched) - 1]
            held_until = span.start if span.start > span.launched else max(idle_from, last_wait)
            exposed = moving.within(idle_from, span.start)
            bubble = pending.within(idle_from, held_until) - moving.within(idle_from, held_until)
            host = span.start - idle_from - exposed - bubble
            # But for its waits the host would be further ahead, by the time that they took and have not cost already.
            lost_lead = blocked.within(0.0, span.launched) - parts["host_waits"]
            waits = max(min(host, lost_lead), 0.0)
            parts["exposed_communication"] += exposed
            parts["bubble"] += bubble
            parts["host_waits"] += waits
            parts["launches"] += host - waits
        idle_from = span.end
    exposed = moving.within(idle_from, step_seconds)
    parts["exposed_communication"] += exposed
    parts["bubble"] += step_seconds - idle_from - exposed
    return {part: max(seconds, 0.0) for part, seconds in parts.items()}


def busiest_operators(spans: Iterable[Span], count: int = 12) -> dict[str, float]:
    """Return the operators that run the longest in all, whether or not others run beside them."""
    totals: Counter[str] = Counter()
    for span in spans:
        totals[span.task.name] += span.task.seconds  # type: ignore[assignment]
    return {name: seconds for name, seconds in totals.most_common(count) if seconds}
