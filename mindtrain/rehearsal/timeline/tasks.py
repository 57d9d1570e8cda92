"""What each launch takes of a card: which unit it occupies, and for how long.

Operators are sorted by their names and their tensors, so that one which is not named here still gets a time.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum
from typing import NamedTuple

from mindtrain.parallel.layout import CARDS_A_SERVER
from mindtrain.rehearsal.cost import HOST_READS, NO_DATA, NO_WORK, PRODUCT, product_flops
from mindtrain.rehearsal.timeline.order import BRANCH, RECORD_EVENT, TO_CARD, TO_HOST, WAIT_FOR_EVENT, Kernel, Launch
from mindtrain.training.card_rates import CardRates

CORES, NETWORK = "cores", "network"
_SIZED_BY_DATA = ("MaskedSelect", "NonZero", "NonZeroExt", "Unique", "Unique2", "UniqueDim", "UniqueConsecutive")
_WAITS = (*HOST_READS, *_SIZED_BY_DATA, BRANCH, "ConditionSwitch")
_FUSED_COLLECTIVE = re.compile("AllGather|ReduceScatter|AllReduce")
_PICKS = re.compile(r"(Gather|Embedding|Index|IndexSelect|Narrow|\w*Slice)(D|Nd|V2|Ext)?")
_OVERWRITES = re.compile(r"Assign|Inplace(Copy|Zero|Fill\w*)|\w+Like(Ext)?")
_UPDATES_A_PART = re.compile(r"Inplace(Scatter|Index|Put)\w*|Scatter(Nd)?(Add|Update)")
_KEY_AXES = {0: 1, 1: 2, 2: 0, 3: 1}
"""The tokens' axis in MindSpore's attention layouts BSH, BNSD, SBH and BSND. In the others, rows lie end to end."""


class Kind(Enum):
    MATRIX = "matrix"
    VECTOR = "vector"
    COMMUNICATION = "communication"
    HOST_WAIT = "host wait"
    RECORD = "record"
    """Marks an event, once its stream gets this far."""
    WAIT = "wait"
    """Holds up its stream until the last RECORD of its event that was launched before it."""


_EVENTS = {RECORD_EVENT: Kind.RECORD, WAIT_FOR_EVENT: Kind.WAIT}


class Task(NamedTuple):
    name: str
    kind: Kind
    stream: int = 0
    seconds: float = 0.0
    uses: tuple[Hashable, ...] = ()
    """What it has to itself as it runs: the CORES, the NETWORK, the link to a rank, or one way to the host."""
    event: int | None = None
    meeting: Hashable = None
    """Communication starts once each of `ranks` has come to its task with the same `meeting`."""
    ranks: tuple[int, ...] = ()
    exposed: float = 0.0
    """Of a product that is fused with a collective, the seconds that it spends only communicating."""
    scope: str = ""


def tasks_of(launches: Iterable[Launch], rank: int, rates: CardRates, row_tokens: int) -> Iterator[Task]:
    """Yield a task for each launch that does something."""
    met: Counter[Hashable] = Counter()
    for launch in launches:
        kernel = launch.kernel
        name = kernel.operator
        if name in _EVENTS:
            yield Task(name, _EVENTS[name], launch.stream, event=launch.event)
        elif name in NO_WORK or NO_DATA.fullmatch(name):
            continue
        elif name in (TO_HOST, TO_CARD):
            seconds = kernel.inputs[0].nbytes / rates.host_link
            yield Task(name, Kind.COMMUNICATION, launch.stream, seconds, (name,), scope=launch.scope)
        elif name in _WAITS or kernel.on_host:
            if name in _WAITS or any(tensor.shape for tensor in kernel.inputs):
                yield Task(name, Kind.HOST_WAIT, scope=launch.scope)
        elif not launch.group:
            kind, seconds = _computation(kernel, rates, row_tokens)
            yield Task(name, kind, launch.stream, seconds, (CORES,), scope=launch.scope)
        elif PRODUCT.search(name):
            yield _fused(launch, rank, rates)
        else:
            task = _communication(launch, rank, rates)
            met[task.meeting] += 1
            yield task._replace(meeting=(task.meeting, met[task.meeting]))


def count_host_waits(tasks: Iterable[Task]) -> int:
    """Count the points at which the host waits for the card. Reads with no work launched between them are one."""
    waits, is_idle = 0, False
    for task in tasks:
        if task.kind not in (Kind.RECORD, Kind.WAIT):
            waits += task.kind is Kind.HOST_WAIT and not is_idle
            is_idle = task.kind is Kind.HOST_WAIT
    return waits


@functools.lru_cache(maxsize=4096)
def _computation(kernel: Kernel, rates: CardRates, row_tokens: int) -> tuple[Kind, float]:
    in_memory = _moved_bytes(kernel) / rates.memory
    if "FlashAttention" in kernel.operator:
        flops, efficiency = _attention_flops(kernel, row_tokens), rates.attention_efficiency
    elif PRODUCT.search(kernel.operator) and "Embedding" not in kernel.operator:
        shapes = [tensor.shape for tensor in (*kernel.inputs[:2], *kernel.outputs[:1])]
        flops, efficiency = product_flops(kernel.operator, shapes), rates.matmul_efficiency
    else:
        return Kind.VECTOR, in_memory
    return Kind.MATRIX, max(flops / (rates.peak_flops * efficiency), in_memory)


def _moved_bytes(kernel: Kernel) -> int:
    """An operator reads its inputs and writes its outputs once, unless it touches only a part of one."""
    first, *others = [tensor.nbytes for tensor in kernel.inputs] or [0]
    written = sum(tensor.nbytes for tensor in kernel.outputs)
    if _UPDATES_A_PART.fullmatch(kernel.operator):
        first = written = max(others, default=0)
    elif _OVERWRITES.fullmatch(kernel.operator):
        first = 0
    elif _PICKS.fullmatch(kernel.operator):
        first, others = written, sorted([first, *others])[:-1]
    return first + sum(others) + written


def _attention_flops(kernel: Kernel, row_tokens: int) -> float:
    """The forward pass has two products for each query and key that it sees, and the backward pass has five.

    A packed row is taken for one sample, which is the most work that it can be.
    """
    q, k = kernel.inputs[0].shape, kernel.inputs[1].shape
    before, after, _, layout, sparse_mode = kernel.integers[-5:]
    axis = _KEY_AXES.get(layout)
    queries, keys = (min(q[0], row_tokens), min(k[0], row_tokens)) if axis is None else (q[axis], k[axis])
    # CANN skips the blocks that a causal mask hides. Modes 2 and 3 are such masks, and 0 and 4 are bands.
    is_band, diagonal = sparse_mode in (0, 4), min(queries, keys)
    seen: float = keys
    if sparse_mode in (2, 3) or (is_band and after == 0):
        seen = keys - diagonal / 2 if sparse_mode > 2 else diagonal - diagonal**2 / (2 * queries)
    if is_band:
        seen = min(seen, before + after + 1)
    return 2 * (5 if "Grad" in kernel.operator else 2) * math.prod(q) * seen


def _links(rank: int, ranks: Iterable[int]) -> tuple[Hashable, ...]:
    server = rank // CARDS_A_SERVER
    return tuple({peer if peer // CARDS_A_SERVER == server else NETWORK for peer in ranks if peer != rank})


def _collective_seconds(kind: str, size: int, ranks: tuple[int, ...], rates: CardRates) -> float:
    return rates.collective_seconds(kind, size, len(ranks), abs(ranks[1] - ranks[0])) if len(ranks) > 1 else 0.0


def _communication(launch: Launch, rank: int, rates: CardRates) -> Task:
    kernel, peer = launch.kernel, launch.peer
    read, written = (sum(tensor.nbytes for tensor in side) for side in (kernel.inputs, kernel.outputs))
    task = Task(kernel.operator, Kind.COMMUNICATION, launch.stream, scope=launch.scope)
    if peer is None:
        seconds = _collective_seconds(kernel.operator, max(read, written), launch.ranks, rates)
        return task._replace(seconds=seconds, uses=_links(rank, launch.ranks), meeting=launch.group, ranks=launch.ranks)
    # A link carries both directions at once, so only the sender takes it. A Receive's input is a placeholder.
    sends, links = kernel.operator == "Send", _links(rank, [peer])
    ends = (rank, peer) if sends else (peer, rank)
    seconds = rates.transfer_seconds(read if sends else written, NETWORK in links)
    return task._replace(seconds=seconds, uses=links * sends, meeting=(launch.group, ends), ranks=ends)


def _fused(launch: Launch, rank: int, rates: CardRates) -> Task:
    """The shorter of the product and the collective hides behind the longer, but for one rank's share of it."""
    kernel = launch.kernel
    ranks = launch.ranks or tuple(range(rank, rank + kernel.integers[0]))
    x, weight, result = *kernel.inputs[:2], kernel.outputs[0]
    collective = _FUSED_COLLECTIVE.findall(kernel.operator)[0]
    if collective == "AllGather":
        x = whole = x._replace(shape=(x.shape[0] * len(ranks), *x.shape[1:]))
    else:
        result = whole = result._replace(shape=(x.shape[0], *result.shape[1:]))
    _, product = _computation(Kernel("MatMul", (x, weight), (result,)), rates, 0)
    shorter, longer = sorted((product, _collective_seconds(collective, whole.nbytes, ranks, rates)))
    seconds, uses = longer + shorter / len(ranks), (CORES, *_links(rank, ranks))
    return Task(
        kernel.operator, Kind.MATRIX, launch.stream, seconds, uses, exposed=seconds - product, scope=launch.scope
    )
