"""Matrix products that are fused with a collective.

The members of a group are run together. Each is told its `rank`, and is given all `members`' arguments, in rank order.
"""

from typing import Annotated, Any

import numpy as np

from mindtrain.parallel.cards import chip_family
from mindtrain.rehearsal.card.device import Device, require
from mindtrain.rehearsal.card.kernels.registry import AlikeOut, Parameter, aclnn
from mindtrain.rehearsal.card.tensors import BFLOAT16, FLOAT16, Array, narrowed, widened

FUSED_COLLECTIVES = ("AllGatherMatmul", "MatmulReduceScatter")
GROUP_ARGUMENT = 3
Halves = Annotated[Array, Parameter(is_alike=True, dtypes=(FLOAT16, BFLOAT16))]
Members = list[list[Any]]


def _check(members: Members, rank: int, turns: int, stream_mode: int, device: Device) -> None:
    x, weight, bias, group = members[rank][: GROUP_ARGUMENT + 1]
    require(x.ndim == weight.ndim == 2, "x and the weight are matrices")
    require(256 <= x.shape[1] < 65535, "the inner size is from 256 to 65,534")
    require(bias is None or not bias.any(), "there is no bias other than zeros")
    require(turns == 0 and stream_mode == 1, "commTurn is 0 and streamMode is 1")
    shapes = {(theirs[0].shape, theirs[1].shape) for theirs in members}
    require(len(shapes) == 1, "all members give matrices of the same shapes")
    is_910b = chip_family(device.chip) == "ascend910b"
    sizes = (2, 4, 8) if is_910b else (2, 4, 8, 16, 32)
    require(len(members) in sizes, f"the group's size is one of {sizes}")
    device.fused_groups.add(group)
    require(not is_910b or len(device.fused_groups) == 1, "all of a model's fused collectives use one group")


@aclnn("AllGatherMatmul", needs_910b=True)
def all_gather_matmul(
    x: Halves,
    weight: Halves,
    bias: Halves | None,
    group: str,
    gather_index: int,
    turns: int,
    stream_mode: int,
    out: AlikeOut,
    gathered: AlikeOut | None,
    *,
    members: Members,
    rank: int,
    device: Device,
) -> tuple[Array, Array | None]:
    _check(members, rank, turns, stream_mode, device)
    require(gather_index == 0, "gatherIndex is 0")
    whole = np.concatenate([theirs[0] for theirs in members])
    return whole @ weight, whole if gathered is not None and gathered.size else None


@aclnn("MatmulReduceScatter", needs_910b=True)
def matmul_reduce_scatter(
    x: Halves,
    weight: Halves,
    bias: Halves | None,
    group: str,
    operation: str,
    turns: int,
    stream_mode: int,
    out: AlikeOut,
    *,
    members: Members,
    rank: int,
    device: Device,
) -> Array:
    """Each member's product, and each partial sum, is rounded to the dtype that it travels in."""
    _check(members, rank, turns, stream_mode, device)
    require(operation == "sum", "the operation is sum")
    require(len(x) % len(members) == 0, "the group's size divides the rows")
    total = np.zeros((), np.float32)
    for theirs in members:
        product = np.split(theirs[0], len(members))[rank] @ theirs[1]
        total = widened(narrowed(total + widened(narrowed(product, out.dtype)), out.dtype))
    return total
