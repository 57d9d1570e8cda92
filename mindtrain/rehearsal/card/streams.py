"""A card's streams, which are its queues of tasks.

Only events and collectives order one stream's tasks against another's.
"""

import mmap
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mindtrain.rehearsal.card.calls import describe_aclnn, describe_aclop
from mindtrain.rehearsal.card.collectives import describe_collective
from mindtrain.rehearsal.card.device import Device

_SLOTS = 1024
# driver/card.h has the same layout.
_STATUS = np.dtype([("failed", "u8"), ("done", "u8", _SLOTS), ("batches_taken", "u8", _SLOTS), ("message", "S4096")])


class Batch(NamedTuple):
    slot: int
    columns: list[list[Any]]
    """Each one's dtype, shape and size in bytes."""
    data: bytes


class Card:
    """One rank's process, as the server sees it."""

    def __init__(self, rank: str, chip: str, memory: mmap.mmap, base: int) -> None:
        self.rank = rank
        self.device = Device(chip, np.frombuffer(memory, np.uint8), base)
        self.status: np.ndarray = np.ndarray((), _STATUS, memory)
        self.done: np.ndarray = self.status["done"]
        """How many of its tasks each stream has finished."""
        self.streams: dict[int, deque[Task]] = {}
        """Only those that have work."""
        self.batches: defaultdict[str, deque[Batch]] = defaultdict(deque)
        self.waits: list[tuple[int, int]] = []
        """The stream and the ticket that each waiting thread of the host needs."""
        self.calls: Counter[tuple[Any, ...]] = Counter()

    def add(self, task: "Task") -> None:
        self.streams.setdefault(task.stream, deque()).append(task)

    def finish(self, task: "Task") -> None:
        queue = self.streams[task.stream]
        queue.popleft()
        if not queue:
            del self.streams[task.stream]
        self.done[task.stream] += np.uint64(1)

    def end_waits(self) -> bool:
        """Forget the waits that are over, and say whether there were any."""
        before, self.waits = (
            self.waits,
            [(stream, ticket) for stream, ticket in self.waits if self.done[stream] < ticket],
        )
        return len(before) > len(self.waits)

    def fail(self, message: str) -> None:
        """Drop all work. From now on every wait of the rank ends at once, with this message."""
        self.status["message"], self.status["failed"] = message.encode()[:4000], 1
        self.streams.clear()
        self.waits.clear()

    @property
    def has_failed(self) -> bool:
        return bool(self.status["failed"])


@dataclass(eq=False)
class Task:
    card: Card
    stream: int
    kind: str
    arguments: list[Any]
    data: bytes
    arrival: int
    meeting: "Meeting | None" = None
    member: int = 0
    """Its card's rank in the meeting's group."""

    @property
    def name(self) -> str:
        prefix = {"aclnn": "aclnn", "aclop": "aclop ", "hccl": "Hccl"}.get(self.kind)
        return prefix + self.arguments[0] if prefix else self.kind

    @property
    def channel(self) -> str | None:
        """The data queue that this task reads."""
        return self.arguments[3]["channel_name"] if self.kind == "aclop" and self.arguments[0] == "GetNext" else None

    @property
    def is_at_front(self) -> bool:
        queue = self.card.streams.get(self.stream)
        return queue is not None and queue[0] is self

    @property
    def is_ready(self) -> bool:
        """Whether it can run, given that it is at the front of its stream."""
        if self.kind == "event":
            return self.card.done[self.arguments[0]] >= self.arguments[1]
        if self.meeting:
            return len(self.meeting.tasks) == self.meeting.size and all(t.is_at_front for t in self.meeting.tasks)
        return self.channel is None or bool(self.card.batches[self.channel])

    def __str__(self) -> str:
        if self.kind == "hccl":
            details = describe_collective(self.arguments[1])
        elif self.kind in ("aclnn", "aclop"):
            describe: Any = describe_aclnn if self.kind == "aclnn" else describe_aclop
            details = describe(self.card.device, *self.arguments[1:])
        else:
            details = f"({', '.join(map(str, self.arguments))})"
        return self.name + details


@dataclass(eq=False)
class Meeting:
    """One collective, as its members arrive.

    HCCL has no tags, so each member's n-th call on a communicator is matched with the others' n-th, whatever they
    called.
    """

    key: tuple[Any, ...]
    size: int
    tasks: list[Task] = field(default_factory=list)
