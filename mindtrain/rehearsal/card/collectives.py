"""HCCL's collectives.

One process sees every card's memory, so a collective is just a function of its members' buffers.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from mindtrain.rehearsal.card.device import CardError, Device, require
from mindtrain.rehearsal.card.tensors import BFLOAT16, Array, dtype_name, narrowed, on_card, saturated, widened

Member = tuple[Device, dict[str, Any]]

_TYPE_NAMES = (
    "int8", "int16", "int32", "float16", "float32", "int64",
    "uint64", "uint8", "uint16", "uint32", "float64", "bfloat16",
)  # fmt: skip
"""In the order of HcclDataType, which has no bool."""
_REDUCIBLE = ("int8", "int16", "int32", "int64", "float16", "bfloat16", "float32")
_OPERATIONS: dict[str, np.ufunc] = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
"""In the order of HcclReduceOp."""


class _Group:
    def __init__(self, members: Sequence[Member]) -> None:
        self.devices, self.calls = [device for device, _ in members], [call for _, call in members]
        self.ranks = range(len(members))
        self.count = self._agreed("count", "count")
        type_name = self._agreed("type", "dtype", _TYPE_NAMES)
        self.operation = self._agreed("op", "operation", tuple(_OPERATIONS))
        self.root = self._agreed("root", "root")
        require(type_name in _TYPE_NAMES, f"the dtype is one of HCCL's, not {type_name}")
        self.dtype = BFLOAT16 if type_name == "bfloat16" else np.dtype(type_name)
        for device in self.devices:
            if self.dtype == BFLOAT16 and device.is_first_generation:
                raise CardError(f"a first-generation card ({device.chip}) has no bfloat16")

    def _agreed(self, key: str, noun: str, names: Sequence[str] = ()) -> Any:
        given: list[Any] = [call.get(key) for call in self.calls]
        given = [names[value] if value in range(len(names)) else value for value in given]
        if len(set(given)) > 1:
            each = (f"member {call.get('rank', rank)} gave {given[rank]}" for rank, call in enumerate(self.calls))
            raise CardError(f"it requires that all members agree on the {noun}, but {', '.join(each)}")
        return given[0]

    def buffer(self, rank: int, side: str, *shape: int, offset: int = 0) -> Array:
        return on_card(self.devices[rank], self.calls[rank][side] + offset * self.dtype.itemsize, self.dtype, shape)

    def buffers(self, side: str, *shape: int) -> list[Array]:
        return [self.buffer(rank, side, *shape) for rank in self.ranks]

    def reduced(self, parts: Sequence[Array], receivers: Sequence[Device]) -> Array:
        """Reduce the members' values in rank order.

        As on a real card, each partial result is rounded to the collective's dtype.
        """
        name = dtype_name(self.dtype)
        require(name in _REDUCIBLE, f"a reduction is of signed integers, or of floats up to 32 bits, not {name}")
        require(self.operation in _OPERATIONS, f"the operation is one of HCCL's, not {self.operation}")
        require(self.operation != "product" or name not in ("int16", "bfloat16"), f"a product is not in {name}")
        saturating = [device for device in receivers if device.saturates]
        total = parts[0]
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                total = narrowed(_OPERATIONS[self.operation](widened(total), widened(part)), self.dtype)
                total = saturated(total, *saturating) if saturating else total
        return total


def _all_reduce(group: _Group) -> None:
    total = group.reduced(group.buffers("src", group.count), group.devices)
    for target in group.buffers("dst", group.count):
        target[:] = total


def _reduce_scatter(group: _Group) -> None:
    sources = group.buffers("src", len(group.ranks), group.count)
    totals = [group.reduced([source[rank] for source in sources], [group.devices[rank]]) for rank in group.ranks]
    for target, total in zip(group.buffers("dst", group.count), totals):
        target[:] = total


def _all_gather(group: _Group) -> None:
    whole = np.concatenate(group.buffers("src", group.count))
    for target in group.buffers("dst", len(whole)):
        target[:] = whole


def _broadcast(group: _Group) -> None:
    require(group.root in group.ranks, f"the root, {group.root}, is one of the {len(group.ranks)} members")
    buffers = group.buffers("dst", group.count)
    for target in buffers:
        target[:] = buffers[group.root]


def _send(group: _Group) -> None:
    group.buffer(1, "dst", group.count)[:] = group.buffer(0, "src", group.count)


def _copy_parts(sent: Sequence[Sequence[Array]], received: Sequence[Sequence[Array]]) -> None:
    """Each member has a part to send to every member, and a place for what each one sends."""
    for rank, (parts, places) in enumerate(zip(sent, received)):
        overlaps = any(np.may_share_memory(part, place) for part, place in product(parts, places))
        require(not overlaps, f"the input and the output of member {rank} are separate buffers")
    for sender, receiver in product(range(len(sent)), repeat=2):
        part, place = sent[sender][receiver], received[receiver][sender]
        if len(part) != len(place):
            sizes = f"member {sender} sends {len(part)} to member {receiver}, which expects {len(place)}"
            raise CardError(f"it requires that both ends agree on the count, but {sizes}")
        place[:] = part


def _all_to_all(group: _Group) -> None:
    def parts(side: str) -> list[list[Array]]:
        return [list(buffer) for buffer in group.buffers(side, len(group.ranks), group.count)]

    _copy_parts(parts("src"), parts("dst"))


def _all_to_all_v(group: _Group) -> None:
    def parts(side: str, counts: str, offsets: str) -> list[list[Array]]:
        return [
            [group.buffer(rank, side, count, offset=offset) for count, offset in zip(call[counts], call[offsets])]
            for rank, call in enumerate(group.calls)
        ]

    _copy_parts(parts("src", "sent", "sent_at"), parts("dst", "got", "got_at"))


_COLLECTIVES: dict[str, Callable[[_Group], None]] = {
    "AllReduce": _all_reduce,
    "ReduceScatter": _reduce_scatter,
    "AllGather": _all_gather,
    "Broadcast": _broadcast,
    "Send": _send,
    "AlltoAll": _all_to_all,
    "AlltoAllV": _all_to_all_v,
}


def run_collective(kind: str, members: Sequence[Member]) -> None:
    """Run a collective.

    `members` holds each member's card and call, by rank in the group. For Send, it holds the sender and then the
    receiver.
    """
    if kind == "Barrier":
        return
    if kind not in _COLLECTIVES:
        raise CardError(f"the virtual card has no such collective: {kind}")
    _COLLECTIVES[kind](_Group(members))


def describe_collective(call: dict[str, Any]) -> str:
    """Describe a collective for a message or the trace. The count is the size of one member's part."""
    dtype = dict(enumerate(_TYPE_NAMES)).get(call.get("type", -1))
    data = f"{dtype}[{call.get('count', '')}], " if dtype else ""
    return f"({data}in a group of {call['size']})"
