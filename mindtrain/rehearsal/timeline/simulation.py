"""Playing the tasks of several ranks against one clock.

A rank's host launches its tasks in order, and runs ahead of the card until it must read a result. It then waits for
all of its streams, as MindSpore does. A stream runs its tasks one after another, and streams meet only at events.
Ranks that are not simulated are taken to be ready whenever they are wanted.
"""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mindtrain.errors import MindtrainError
from mindtrain.rehearsal.timeline.tasks import CORES, Kind, Task


class Span(NamedTuple):
    """When a task ran, in seconds from the start of the step."""

    task: Task
    launched: float
    ready: float
    """When its stream came to it. It may then have waited for another rank, or for a link."""
    start: float
    end: float


@dataclass
class _Event:
    time: float | None = None
    waiting: list["_Stream"] = field(default_factory=list)


class _Queued(NamedTuple):
    task: Task
    launched: float
    event: _Event | None


@dataclass(eq=False)
class _Stream:
    rank: "_Rank"
    queue: deque[_Queued] = field(default_factory=deque)
    clock: float = 0.0


class _Rank:
    def __init__(self, tasks: Iterable[Task], launch_seconds: float) -> None:
        self.tasks, self.launch_seconds = iter(tasks), launch_seconds
        self.streams: dict[int, _Stream] = defaultdict(lambda: _Stream(self))
        self.events: dict[int | None, _Event] = {}
        self.free_at: dict[Hashable, float] = defaultdict(float)
        self.spans: list[Span] = []
        self.host_clock, self.queued = 0.0, 0
        self.read: Task | None = None

    def launch(self) -> None:
        """End the host's wait, if it is in one, and launch tasks up to the next. The streams must be empty."""
        while not self.queued:
            if self.read:
                began = self.host_clock
                self.host_clock = max([began, *(stream.clock for stream in self.streams.values())])
                self.spans.append(Span(self.read, began, began, began, self.host_clock))
            self.read = self._launch_until_read()
            if self.read is None:
                return

    def _launch_until_read(self) -> Task | None:
        for task in self.tasks:
            event = None
            if task.kind is Kind.RECORD:
                event = self.events[task.event] = _Event()
            elif task.kind is Kind.WAIT:
                event = self.events.get(task.event, _Event(0.0))
            else:
                self.host_clock += self.launch_seconds
            if task.kind is Kind.HOST_WAIT:
                return task
            self.streams[task.stream].queue.append(_Queued(task, self.host_clock, event))
            self.queued += 1
        return None


def simulate(tasks: Mapping[int, Iterable[Task]], launch_seconds: float) -> dict[int, list[Span]]:
    """Return when each rank's tasks run. Events have no spans."""
    ranks = {number: _Rank(own, launch_seconds) for number, own in tasks.items()}
    ready: list[tuple[float, int, _Stream]] = []
    ties = itertools.count()
    meetings: dict[Hashable, list[_Stream]] = defaultdict(list)

    def advance(rank: _Rank, streams: list[_Stream]) -> None:
        """Take streams past their events, and the host past its wait, until each has work or is held up."""
        while streams or not rank.queued:
            if not rank.queued:
                rank.launch()
                if not rank.queued:
                    return
                streams = list(rank.streams.values())
            stream = streams.pop()
            while stream.queue:
                task, launched, event = stream.queue[0]
                stream.clock = max(stream.clock, launched)
                if event is None:
                    heapq.heappush(ready, (stream.clock, next(ties), stream))
                    break
                if task.kind is Kind.RECORD:
                    event.time = stream.clock
                    streams += event.waiting
                elif event.time is None:
                    event.waiting.append(stream)
                    break
                stream.clock = max(stream.clock, event.time)
                stream.queue.popleft()
                rank.queued -= 1

    for rank in ranks.values():
        advance(rank, [])
    # Tasks are started in the order of the clock, so a unit goes to whichever wants it first.
    while ready:
        _, _, stream = heapq.heappop(ready)
        task, together = stream.queue[0].task, [stream]
        if task.meeting is not None:
            meetings[task.meeting].append(stream)
            if len(meetings[task.meeting]) < len(ranks.keys() & task.ranks):
                continue
            together = meetings.pop(task.meeting)
        _run(together)
        for each in together:
            advance(each.rank, [each])
    if meetings:
        waits = [
            f"rank {number} waits in {stream.queue[0].task.name} with ranks {list(stream.queue[0].task.ranks)[:8]}"
            for streams in meetings.values()
            for stream in streams
            for number, rank in ranks.items()
            if rank is stream.rank
        ]
        raise MindtrainError(f"The simulated step would hang: {', and '.join(sorted(waits))}.")
    return {number: rank.spans for number, rank in ranks.items()}


def _run(streams: list[_Stream]) -> None:
    """Run the first task of each stream. They go ahead together, once each unit that they use is free."""
    heads = [(stream, stream.queue.popleft()) for stream in streams]
    start = met = max(stream.clock for stream in streams)
    for stream, (task, _, _) in heads:
        # The links of a full mesh are independent, so waiting for one does not tie up the others.
        for unit in task.uses:
            begins = max(met, stream.rank.free_at[unit])
            stream.rank.free_at[unit], start = begins + task.seconds, max(start, begins)
    for stream, (task, launched, _) in heads:
        stream.rank.spans.append(Span(task, launched, stream.clock, start, start + task.seconds))
        stream.rank.queued -= 1
        stream.clock = start + task.seconds
        if CORES in task.uses:  # a fused product keeps them while it waits for a link
            stream.rank.free_at[CORES] = stream.clock
