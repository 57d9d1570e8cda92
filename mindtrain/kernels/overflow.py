"""The flag by which a saturating card shows an overflow, since its arithmetic never stores an infinity."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.operators import total


class OverflowFlag(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.no_flags = Tensor(np.zeros(8, np.int32))

    def construct(self, after: Tensor) -> Tensor:
        """Return float32 [1]: above 0 if anything has overflowed by the time that `after` is computed."""
        flags = internals.NPUGetFloatStatusV2()(ops.depend(self.no_flags, after))
        return total(ops.cast(flags != self.no_flags, ms.float32), 0, True)

    def clear(self) -> None:
        """Call this before each step. The last update, or an evaluation since, may have raised the flag."""
        internals.NPUClearFloatStatusV2()(self.no_flags)
