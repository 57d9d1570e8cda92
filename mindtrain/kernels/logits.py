"""The part of a cross-entropy that passes over all the logits. It never widens them, and builds no one-hot."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.operators import on_ascend, scatter

HIDDEN_LOGIT = -3e4
"""It has no probability beside any real logit, and float16 can hold it."""


class LogitSummary(nn.Cell):
    """Its first result is float32 [tokens, 2]: the logit at `columns`, and the log-sum-exp of all the others.

    The label's logit is set apart because a confident model's loss is the small mass of the others, which 16 bits
    resolve only by itself. The second result is their softmax, which is all that the gradient needs.
    """

    def construct(self, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        picked = ops.gather_elements(logits, 1, columns)
        others = scatter(logits, columns, ops.full(columns.shape, HIDDEN_LOGIT, dtype=logits.dtype))
        softmax = ops.Softmax()(others)
        # The largest probability is exp(largest logit - log-sum-exp).
        peak, place = internals.MaxDim()(others, 1, True)
        mass = ops.cast(peak, ms.float32) - ops.log(ops.cast(ops.gather_elements(softmax, 1, place), ms.float32))
        return ops.concat((ops.cast(picked, ms.float32), mass), 1), softmax

    def bprop(self, logits: Tensor, columns: Tensor, out: Any, dout: Any) -> tuple[Tensor, Tensor]:
        of_summary = ops.cast(dout[0], out[1].dtype)
        if on_ascend():
            of_picked, of_others = internals.SplitWithSize()(of_summary, (1, 1), 1)
            return internals.Scatter()(out[1] * of_others, 1, columns, of_picked), columns
        of_picked, of_others = ops.Split(1, 2)(of_summary)
        return ops.TensorScatterElements(1)(out[1] * of_others, columns, of_picked), columns
