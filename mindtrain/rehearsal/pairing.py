"""Checking that each pipeline stage's Sends meet its peers' Receives.

HCCL has no tags: a rank's n-th Send to a peer meets that peer's n-th Receive from it, and each waits for the other.
MindSpore's back end can drop or move them, so they are read from the dry run's record of what it launched.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, permutations
from pathlib import Path
from typing import NamedTuple

from mindtrain.rehearsal.graph import Operation, TensorType

SEND, RECEIVE = "Send", "Receive"


class Transfer(NamedTuple):
    """A Send or a Receive. `peer` is the stage at its other end."""

    name: str
    peer: int
    tensor: TensorType

    @property
    def contents(self) -> str:
        return f"{self.tensor.dtype} {list(self.tensor.shape)}"


Stages = Mapping[int, Sequence[Transfer]]
"""One graph's transfers on each compiled stage, in the order of their launch."""


def read_transfers(record: Path, stage_ranks: int) -> list[Transfer]:
    """Return the transfers in a dry run's `comm_execute_order.csv`."""
    transfers = []
    with record.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["primitive"] in (SEND, RECEIVE):
                peer, side = ("dest_rank", "input") if row["primitive"] == SEND else ("src_rank", "output")
                shape = tuple(map(int, re.findall(r"-?\d+", row[f"{side}_shape"])))
                tensor = TensorType(row[f"{side}_type"].lower(), shape)
                transfers.append(Transfer(row["primitive"], int(row[peer]) // stage_ranks, tensor))
    return transfers


def by_graph(launched: Iterable[Transfer], graphs: Mapping[str, Iterable[Operation]]) -> dict[str, list[Transfer]]:
    """Share out what a rank launched among its graphs, which each ran once, in this order."""
    remaining, shares = iter(launched), {}
    *earlier, last = graphs
    for name in earlier:
        shares[name] = list(islice(remaining, sum(operation.name in (SEND, RECEIVE) for operation in graphs[name])))
    return shares | {last: list(remaining)}


def pairing_problems(graph: str, stages: Stages) -> list[str]:
    """Say where a graph's transfers do not pair up. Those with a stage that was not compiled are passed over."""
    problems = list(_mismatches(stages)) or list(_deadlock(stages))
    return [f"The {graph} graph's Sends and Receives do not pair up: {problem}." for problem in problems]


def _mismatches(stages: Stages) -> Iterator[str]:
    for sender, receiver in permutations(sorted(stages), 2):
        sent = [each.contents for each in stages[sender] if (each.name, each.peer) == (SEND, receiver)]
        expected = [each.contents for each in stages[receiver] if (each.name, each.peer) == (RECEIVE, sender)]
        if sent == expected:
            continue
        shorter = min(len(sent), len(expected))
        first = next((index for index in range(shorter) if sent[index] != expected[index]), shorter)
        given, taken = ([*tensors, "missing"][first] for tensors in (sent, expected))
        yield (
            f"stage {sender} sends {len(sent)} tensor(s) to stage {receiver}, which receives {len(expected)}; "
            f"Send {first + 1} is {given}, but its Receive is {taken}"
        )


def _deadlock(stages: Stages) -> Iterator[str]:
    """A stage's transfers share one stream, so each holds up those behind it until its peer is ready."""
    queues = {stage: deque(each for each in transfers if each.peer in stages) for stage, transfers in stages.items()}

    def can_send(stage: int) -> bool:
        if not queues[stage] or queues[stage][0].name != SEND:
            return False
        waiting = queues[queues[stage][0].peer][0]
        return (waiting.name, waiting.peer) == (RECEIVE, stage)

    while senders := [stage for stage in queues if can_send(stage)]:
        for stage in senders:
            queues[queues[stage].popleft().peer].popleft()
    waits = [_wait(stage, queue[0]) for stage, queue in sorted(queues.items()) if queue]
    if waits:
        yield f"the job would hang, as {', while '.join(waits)}"


def _wait(stage: int, transfer: Transfer) -> str:
    verb, direction = ("send", "to") if transfer.name == SEND else ("receive", "from")
    return f"stage {stage} waits to {verb} {transfer.contents} {direction} stage {transfer.peer}"
