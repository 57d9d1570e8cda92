"""rows [R, in] x weights [experts, in, out], each row with its own expert's matrix.

`groups` comes from the token permutation of the same form.
"""

from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.stash import Stashing
from mindtrain.operators import take_rows

MAX_FUSED_EXPERTS = 1024
MAX_FUSED_WIDTH = 65535


class FusedGroupedMatmul(Stashing):
    def __init__(self) -> None:
        super().__init__()
        # The only form that has a gradient.
        self.matmul = internals.GroupedMatmul(split_item=3, group_type=0)

    def construct(self, rows: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
        return self.matmul([self.stash(rows)], [weights], None, None, None, None, None, groups)[0]


class PortableGroupedMatmul(nn.Cell):
    def construct(self, rows: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
        blocks = rows.reshape(groups.shape[0], -1, rows.shape[1])
        return ops.BatchMatMul()(blocks, take_rows(weights, groups)).reshape(rows.shape[0], -1)
