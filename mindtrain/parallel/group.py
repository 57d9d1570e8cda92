"""A set of ranks and the collectives between them, for use inside per-rank code.

Each collective's gradient is its exact adjoint. A value that several ranks compute alike therefore
carries only a share of its gradient on each, and the compiler sums the shares at the weights.
"""

import functools

import mindspore as ms
from mindspore import Tensor, ops
from mindspore.communication import GlobalComm, create_group, get_group_size

from mindtrain.operators import narrow


@functools.cache
def _group_name(ranks: tuple[int, ...]) -> str:
    if len(ranks) == get_group_size():
        return GlobalComm.WORLD_COMM_GROUP
    name = f"mindtrain_{len(ranks)}_from_{ranks[0]}_by_{ranks[1] - ranks[0]}"
    create_group(name, list(ranks))
    return name


@ms.jit_class
class Group:
    """Splits and joins are along axis 0. A group of one does nothing, so the same code runs on one device."""

    def __init__(self, ranks: range, rank: int, connect: bool, recompute: bool = True) -> None:
        self.size = len(ranks)
        self.index = ranks.index(rank)
        if self.size > 1 and connect:
            self.name = _group_name(tuple(ranks))
            self._sum = ops.AllReduce(group=self.name)
            self._gather = ops.AllGather(group=self.name)
            self._scatter = ops.ReduceScatter(group=self.name)
            if not recompute:
                for collective in (self._sum, self._gather, self._scatter):
                    collective.recompute(False)

    def sum(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        # MindSpore rewrites sum(x) * y + z as sum(x + z) * y, which is not the same. A reshape hides the pattern.
        return self._sum(x.reshape(-1)).reshape(x.shape)

    def gather(self, x: Tensor) -> Tensor:
        return self._gather(x) if self.size > 1 else x

    def sum_and_split(self, x: Tensor) -> Tensor:
        return self._scatter(x) if self.size > 1 else x

    def own_part(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        length = x.shape[0] // self.size
        return narrow(x, 0, self.index * length, length)

    def in_place_among_zeros(self, part: Tensor) -> Tensor:
        """Return a tensor with this rank's part where `own_part` would take it from, so that a sum joins the parts."""
        if self.size == 1:
            return part
        zeros = ops.zeros(part.shape, part.dtype)
        return ops.concat([part if index == self.index else zeros for index in range(self.size)])

    def all_to_all(self, x: Tensor, split_axis: int, join_axis: int) -> Tensor:
        """Send part i of `split_axis` to member i, and join what arrives along `join_axis`."""
        return ops.AlltoAll(self.size, split_axis, join_axis, self.name)(x) if self.size > 1 else x

    def all_to_all_rows(self, x: Tensor, width: int, sending: Tensor, arriving: Tensor) -> Tensor:
        """Send `sending[i]` consecutive rows to member i, and stack the `arriving[i]` rows from each."""
        return ops.AlltoAllV(self.name, width)(x.reshape(-1), sending, arriving).reshape(-1, width)
