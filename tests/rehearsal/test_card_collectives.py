"""The virtual card's collectives, against hand calculation."""

import numpy as np
import pytest
import torch

from mindtrain.rehearsal.card.collectives import run_collective
from mindtrain.rehearsal.card.device import CardError, Device

TYPES = {torch.int32: 2, torch.float16: 3, torch.float32: 4, torch.uint8: 7, torch.bfloat16: 11}
SUM, PRODUCT, MAX = range(3)
SOURCE, TARGET = 4096, 4096 + 64


def run(kind, inputs, length, dtype=torch.float32, chip="Ascend910B1", each=None, **call):
    """Return the first `length` results of each member, and the cards. `each` has each member's own arguments."""
    members = []
    for rank, values in enumerate(inputs):
        device = Device(chip, np.zeros(128, np.uint8), SOURCE)
        torch.from_numpy(device.memory).view(dtype)[: len(values)] = torch.tensor(values, dtype=dtype)
        own = each[rank] if each else {}
        members.append((device, {"rank": rank, "src": SOURCE, "dst": TARGET, "type": TYPES[dtype], **call, **own}))
    run_collective(kind, members)
    results = [torch.from_numpy(device.span(call["dst"], 64)).view(dtype)[:length] for device, call in members]
    return [result.tolist() for result in results], [device for device, _ in members]


UNEVEN = [
    {"sent": [1, 3], "sent_at": [0, 1], "got": [1, 0], "got_at": [0, 1]},
    {"sent": [0, 1], "sent_at": [0, 2], "got": [3, 1], "got_at": [1, 0]},
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
@pytest.mark.parametrize(
    ("kind", "call", "expected"),
    [
        ("AllReduce", {"count": 2, "op": SUM}, [[6, 8], [6, 8]]),
        ("AllReduce", {"count": 2, "op": MAX, "dst": SOURCE}, [[5, 6], [5, 6]]),
        ("ReduceScatter", {"count": 2, "op": SUM}, [[6, 8], [10, 12]]),
        ("AllGather", {"count": 2}, [[1, 2, 5, 6], [1, 2, 5, 6]]),
        ("Broadcast", {"count": 1, "root": 1, "dst": SOURCE}, [[5, 2], [5, 6]]),
        ("Send", {"count": 2}, [[0, 0], [1, 2]]),
        ("AlltoAll", {"count": 2}, [[1, 2, 5, 6], [3, 4, 7, 8]]),
        ("AlltoAllV", {"each": UNEVEN}, [[1, 0, 0, 0], [7, 2, 3, 4]]),
    ],
)
def test_collectives(kind, call, expected, dtype):
    assert run(kind, [[1, 2, 3, 4], [5, 6, 7, 8]], len(expected[0]), dtype, **call)[0] == expected


@pytest.mark.parametrize(("dtype", "big"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_a_sum_is_rounded_after_each_member(dtype, big):
    results, _ = run("AllReduce", [[big, 1], [1, 1], [1, big]], 2, dtype, count=2, op=SUM)
    assert results == [[big, big + 2]] * 3


def test_reductions_saturate_and_moves_do_not():
    inputs = [[1, 60000], [1, 60000]]
    results, devices = run("ReduceScatter", inputs, 1, torch.float16, "Ascend910A", count=1, op=SUM)
    assert results == [[2], [65504]] and [device.has_overflowed for device in devices] == [False, True]
    results, devices = run("AllGather", [[np.inf], [1]], 2, torch.float16, "Ascend910A", count=1)
    assert results == [[np.inf, 1]] * 2 and not any(device.has_overflowed for device in devices)


@pytest.mark.parametrize(
    ("kind", "call", "message"),
    [
        ("Send", {"each": [{"count": 4}, {"count": 2}]}, "count, but member 0 gave 4, member 1 gave 2"),
        ("AllGather", {"each": [{}, {"type": 11}]}, "dtype, but member 0 gave float32, member 1 gave bfloat16"),
        ("AllReduce", {"each": [{"op": SUM}, {"op": MAX}]}, "member 0 gave sum, member 1 gave max"),
        ("Broadcast", {"each": [{"root": 0}, {"root": 1}]}, "agree on the root"),
        ("Broadcast", {"root": 2}, "one of the 2 members"),
        ("AllReduce", {"op": SUM, "dtype": torch.uint8}, "not uint8"),
        ("AllReduce", {"op": PRODUCT, "dtype": torch.bfloat16}, "product is not in bfloat16"),
        ("AllGather", {"dtype": torch.bfloat16, "chip": "Ascend910A"}, "first-generation .* no bfloat16"),
        ("AlltoAll", {"dst": SOURCE + 4}, "separate buffers"),
        ("AlltoAllV", {"each": [UNEVEN[0], UNEVEN[0]]}, "member 0 sends 3 to member 1, which expects 1"),
        ("Gossip", {}, "no such collective"),
    ],
)
def test_collectives_refuse(kind, call, message):
    with pytest.raises(CardError, match=message):
        run(kind, [[1], [2]], 1, count=1, **call)
