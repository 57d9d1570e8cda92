"""Gathering each expert's tokens into one run of rows, and mixing the experts' results back.

`permute(tokens [T, H], chosen [T, k])` returns the rows, the groups that the grouped matmul of the
same form needs, and the row of each of the T x k assignments, which `unpermute` takes.
"""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.stash import Stashing
from mindtrain.operators import count_true, running_total, take_rows, total

MAX_FUSED_CHOICES = 512


class _Permutation(nn.Cell):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.experts = experts
        self.expert_numbers = Tensor(np.arange(experts, dtype=np.int32).reshape(1, -1))


class FusedPermutation(_Permutation, Stashing):
    """Rows are sorted by expert, and the groups are each expert's cumulative row count."""

    def __init__(self, experts: int) -> None:
        super().__init__(experts)
        self.sort = internals.MoeTokenPermute()
        self.unsort = internals.MoeTokenUnpermute()

    def count(self, chosen: Tensor) -> Tensor:
        return count_true(chosen.reshape(-1, 1) == self.expert_numbers, 0)

    def groups(self, chosen: Tensor) -> Tensor:
        return ops.cast(count_true(chosen.reshape(-1, 1) <= self.expert_numbers, 0), ms.int64)

    def permute(self, tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, slots = self.sort(tokens, chosen)
        return rows, self.groups(chosen), slots

    def unpermute(self, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        return self.unsort(self.stash(rows), slots, ops.cast(weights, rows.dtype))


class SortRows(nn.Cell):
    """The fused permutation for one expert a row, and any number of rows.

    The stock gradient would work out on the host that there is one expert a row.
    """

    def construct(self, rows: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        return internals.MoeTokenPermute()(rows, experts)

    def bprop(self, rows: Tensor, experts: Tensor, out: Any, dout: Any) -> tuple[Tensor, Tensor]:
        return internals.MoeTokenUnpermute()(dout[0], out[1]), experts


class PortablePermutation(_Permutation):
    """Each expert's rows are padded to whole blocks, and the groups are each block's expert.

    The number of blocks has a fixed upper bound, so shapes are static and no token is dropped.
    """

    def __init__(self, experts: int, assignments: int) -> None:
        super().__init__(experts)
        # Small blocks waste few rows on padding, but every block needs its own copy of a weight.
        self.block_rows = int(np.clip(2 ** np.floor(np.log2(assignments / experts / 2)), 1, 256))
        self.blocks = (assignments + experts * (self.block_rows - 1)) // self.block_rows
        self.block_starts = Tensor(np.arange(self.blocks, dtype=np.int32).reshape(-1, 1) * self.block_rows)
        self.assignment_numbers = Tensor(np.arange(assignments, dtype=np.int32))

    def permute(self, tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        one_hot = ops.cast(chosen.reshape(-1, 1) == self.expert_numbers, ms.int32)
        padded = (total(one_hot, 0) + (self.block_rows - 1)) // self.block_rows * self.block_rows
        ends = running_total(padded, 0)
        slots = ops.stop_gradient(total((running_total(one_hot, 0) + (ends - padded - 1)) * one_hot, 1))
        block_experts = ops.minimum(count_true(self.block_starts >= ends, 1), self.experts - 1)
        # A padding row repeats token 0. Nothing reads its result, so it adds nothing to any gradient.
        owners = self.assignment_numbers // chosen.shape[1]
        sources = ops.ScatterNd()(slots.reshape(-1, 1), owners, (self.blocks * self.block_rows,))
        return take_rows(tokens, ops.stop_gradient(sources)), ops.stop_gradient(block_experts), slots

    def unpermute(self, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        # With one choice after another, the sum and its gradient are over matrices, where the CPU is quick.
        by_choice = ops.stop_gradient(slots.reshape(weights.shape).T.reshape(-1))
        results = take_rows(rows, by_choice) * ops.cast(weights, rows.dtype).T.reshape(-1, 1)
        return total(results.reshape(weights.shape[1], -1), 0).reshape(weights.shape[0], -1)
