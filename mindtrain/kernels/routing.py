"""A router's two differentiable steps. Their gradients are written out, to take fewer operators."""

from typing import Any

from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.operators import largest, total


class TopSoftmax(nn.Cell):
    """Returns the softmax over each token's largest logits, and which those are."""

    def __init__(self, choices: int) -> None:
        super().__init__()
        self.choices = choices

    def construct(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        values, chosen = largest(logits, self.choices)
        return ops.Softmax()(values), chosen

    def bprop(self, logits: Tensor, out: Any, dout: Any) -> tuple[Tensor]:
        of_values = internals.SoftmaxBackward()(dout[0], out[0], -1)
        return (internals.Scatter()(ops.zeros(logits.shape, logits.dtype), 1, out[1], of_values),)


class ExpectedCost(nn.Cell):
    """Returns the sum of softmax(logits) x costs as [1, 1], and that softmax. The costs get no gradient."""

    def construct(self, logits: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = ops.Softmax()(logits)
        return total(probabilities * costs, (0, 1), True), probabilities

    def bprop(self, logits: Tensor, costs: Tensor, out: Any, dout: Any) -> tuple[Tensor, Tensor]:
        return internals.SoftmaxBackward()(costs * dout[0], out[1], -1), costs
