"""Choosing which of the cards' tasks runs next, and describing the deadlock when none can."""

import itertools
import random
import traceback
from typing import Any, TextIO

from mindtrain.rehearsal.card.device import CardError
from mindtrain.rehearsal.card.kernels.fused_collectives import FUSED_COLLECTIVES, GROUP_ARGUMENT
from mindtrain.rehearsal.card.streams import Card, Meeting, Task
from mindtrain.rehearsal.card.work import perform

_MAX_LINES = 16


class Scheduler:
    """Runs tasks in the order of their launch.

    With a `seed`, it lets streams run as far apart as their events allow.
    """

    def __init__(self, seed: int | None = None, trace: TextIO | None = None) -> None:
        self.cards: list[Card] = []
        self.trace = trace
        self._random = None if seed is None else random.Random(seed)
        self._arrivals = itertools.count()
        self._meetings: dict[tuple[Any, ...], Meeting] = {}
        self._groups: dict[str, dict[int, str]] = {}
        """Each communicator's members, as ranks of the job."""
        self._last: tuple[Card, int] | None = None

    @property
    def delays_work(self) -> bool:
        """Whether tasks are delayed until a host waits for them. Streams can run apart only if their work piles up."""
        return self._random is not None and not any(card.waits for card in self.cards)

    def add(self, card: Card, stream: int, kind: str, arguments: list[Any], data: bytes = b"") -> None:
        if card.has_failed:
            return
        task = Task(card, stream, kind, arguments, data, next(self._arrivals))
        if kind == "hccl":
            self._join_meeting(task, arguments[1])
        elif kind == "aclnn" and arguments[0] in FUSED_COLLECTIVES:
            self._join_named_group(task)
        card.add(task)
        if self.trace:
            print(f"rank {card.rank} stream {stream}: {task}", file=self.trace)

    def _join_named_group(self, task: Task) -> None:
        """A fused kernel is given only its communicator's name. Every member joined that when it was made."""
        name = (task.arguments[1][GROUP_ARGUMENT][1] or {}).get("text", "")
        members = {rank: member for member, rank in self._groups.get(name, {}).items()}
        if task.card.rank in members:
            self._join_meeting(task, {"comm": name, "rank": members[task.card.rank], "size": len(members)})

    def _join_meeting(self, task: Task, call: dict[str, Any]) -> None:
        kind, task.member = task.arguments[0], call["rank"]
        self._groups.setdefault(call["comm"], {})[call["rank"]] = task.card.rank
        ends = {"Send": (call["rank"], call.get("peer")), "Recv": (call.get("peer"), call["rank"])}.get(kind)
        task.card.calls[call["comm"], ends] += 1
        key = call["comm"], ends, task.card.calls[call["comm"], ends]
        task.meeting = self._meetings.setdefault(key, Meeting(key, 2 if ends else call["size"]))
        task.meeting.tasks.append(task)

    def _fronts(self) -> list[Task]:
        return [queue[0] for card in self.cards for queue in card.streams.values()]

    def _choose(self) -> Task | None:
        ready = [task for task in self._fronts() if task.is_ready]
        if not (ready and self._random):
            return min(ready, key=lambda task: task.arrival, default=None)
        task = next((task for task in ready if (task.card, task.stream) == self._last), self._random.choice(ready))
        self._last = task.card, task.stream
        return task

    def run_one(self) -> bool:
        """Run a task, and say whether there was one."""
        if not (task := self._choose()):
            return False
        try:
            perform(task)
        except Exception as error:
            cause = f"{error}." if isinstance(error, CardError) else traceback.format_exc()
            raise CardError(f"Rank {task.card.rank}'s virtual card refused {task}: {cause}") from None
        for each in self._meetings.pop(task.meeting.key).tasks if task.meeting else [task]:
            each.card.finish(each)
        return True

    @property
    def is_deadlocked(self) -> bool:
        """Whether no task will ever be ready, given that none is now.

        A batch or a rank that has yet to arrive could free one.
        """
        waits_for_data = any(task.channel is not None for task in self._fronts())
        joining = any(task.name == "HcclCommInit" and len(task.card.calls) == 1 for task in self._fronts())
        return all(card.waits for card in self.cards if card.calls) and not (waits_for_data or joining)

    @property
    def has_work(self) -> bool:
        return any(card.streams for card in self.cards)

    def account_of_hang(self) -> str:
        lines = [self._what_it_awaits(task, task.meeting) for task in self._fronts() if task.meeting]
        lines += [f"rank {task.card.rank} waits for a batch" for task in self._fronts() if task.channel is not None]
        more = [f"and {len(lines) - _MAX_LINES} more"] * (len(lines) > _MAX_LINES)
        return f"The job would hang: {'; '.join(sorted(lines)[:_MAX_LINES] + more)}."

    def _what_it_awaits(self, task: Task, meeting: Meeting) -> str:
        comm, ends, _ = meeting.key
        group, running = self._groups[comm], {card.rank for card in self.cards}
        present = {each.member for each in meeting.tasks if each.is_at_front}
        absent = [group.get(member) for member in ends or range(meeting.size) if member not in present]
        names = [
            "a rank that has not joined"
            if rank is None
            else f"rank {rank}" + ", which has ended," * (rank not in running)
            for rank in absent
        ]
        return f"rank {task.card.rank} waits for {' and '.join(dict.fromkeys(names))} in {task}"

    def remove(self, card: Card) -> None:
        """Drop the work of a rank that has ended.

        When all ranks have ended, no reference may keep their memory mapped.
        """
        self.cards.remove(card)
        card.streams.clear()
        if not self.cards:
            self._meetings.clear()
            self._last = None
