"""Writing a run of slots into each row of a KV cache, in place.

A writer is called as `write(cache, new, starts)`. The cache is [rows, heads, slots, D], `new` is [rows, heads, W, D],
and `starts` has each row's first slot.
"""

import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice

_SLOT_AXIS = -2


class AscendCacheWrite(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.write = internals.KVCacheScatterUpdate()

    def construct(self, cache: Tensor, new: Tensor, starts: Tensor) -> Tensor:
        return self.write(cache, starts, new, _SLOT_AXIS, "update")


class PortableCacheWrite(nn.Cell):
    def __init__(self, rows: int, heads: int, width: int) -> None:
        super().__init__()
        self.write = ops.ScatterNdUpdate()
        self.places = Tensor(np.moveaxis(np.indices((rows, heads, width), np.int32), 0, -1).copy())
        self.along_slots = Tensor(np.array([0, 0, 1], np.int32))

    def construct(self, cache: Tensor, new: Tensor, starts: Tensor) -> Tensor:
        return self.write(cache, self.places + starts.reshape(-1, 1, 1, 1) * self.along_slots, new)


def cache_write(choice: KernelChoice, rows: int, heads: int, width: int) -> nn.Cell:
    """Both generations of the 910 have CANN's kernel."""
    return AscendCacheWrite() if choice.chip else PortableCacheWrite(rows, heads, width)
