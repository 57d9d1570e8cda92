"""The Newton-Schulz iteration, which pushes all the singular values of a matrix towards 1 by matmuls alone."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain.kernels.choice import KernelChoice
from mindtrain.operators import total


def iteration_dtype(choice: KernelChoice) -> ms.dtype.Type:
    """The iteration corrects its own rounding, so a card runs it in 16 bits."""
    if choice.chip is None or choice.verifies:
        return ms.float32
    return ms.float16 if choice.first_generation else ms.bfloat16


class NewtonSchulz(nn.Cell):
    """It treats the last two axes as a matrix, and names no shape, so it can be given a rank's share of a stack."""

    def __init__(self, steps: int, coefficients: tuple[float, float, float], eps: float, dtype: ms.dtype.Type) -> None:
        super().__init__()
        self.steps, self.eps, self.dtype = steps, eps, dtype
        self.linear, self.cubic, self.quintic = coefficients

    def construct(self, x: Tensor, is_tall: bool) -> Tensor:
        """`is_tall` changes only the cost: the Gram matrix is then taken of the columns, which are fewer."""
        matmul = ops.MatMul if x.ndim == 2 else ops.BatchMatMul
        wide = ops.cast(x, ms.float32)
        norm = ops.sqrt(total(total(wide * wide, x.ndim - 1, True), x.ndim - 2, True))
        x = ops.cast(wide / ops.maximum(norm, self.eps), self.dtype)
        for _ in range(self.steps):
            gram = matmul(is_tall, not is_tall)(x, x)
            factor = gram * self.cubic + matmul()(gram, gram) * self.quintic
            x = x * self.linear + (matmul()(x, factor) if is_tall else matmul()(factor, x))
        return x
