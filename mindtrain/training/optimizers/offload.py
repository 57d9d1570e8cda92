"""An update whose state, and whose float32 originals, the host keeps.

MindSpore fetches such a tensor before an operator that uses it, and sends it back afterwards. It leaves the order of
the work to us, and that order decides both the peak and whether the update is kept at all.
"""

import math
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.adamw import AdamKernel
from mindtrain.kernels.each import copy_into, each, picked


class OffloadedUpdate(nn.Cell):
    """Runs an AdamW kernel on one weight at a time, and refreshes that weight's working copy."""

    def __init__(
        self,
        kernel: AdamKernel,
        working: ms.ParameterTuple,
        weights: ms.ParameterTuple,
        m: ms.ParameterTuple,
        v: ms.ParameterTuple,
    ) -> None:
        super().__init__(auto_prefix=False)
        # The largest come last, when the other gradients have been freed. Equal sizes also keep both ways busy.
        self.order = tuple(sorted(range(len(working)), key=lambda index: math.prod(working[index].spec.shape)))
        self.kernel, self.wait_for_copies = kernel, internals.wait_for_copies_to_host()
        self.decays = tuple(kernel.decays[index] for index in self.order)
        self.has_copy = tuple(working[index] is not weights[index] for index in self.order)
        self.working, self.weights, self.m, self.v = (
            ms.ParameterTuple(tensors[index] for index in self.order) for tensors in (working, weights, m, v)
        )
        for tensor in (*m, *v, *(own for own, has_copy in zip(self.weights, self.has_copy) if has_copy)):
            internals.keep_on_host(tensor)

    def construct(self, grads: tuple[Tensor, ...], rates: tuple[Tensor, ...], count: Tensor) -> Any:
        scalars = picked(self.kernel.scalars_of_each(rates, count), self.order)
        one, in_order = ops.partial(self.update, count), picked(grads, self.order)
        return each(one, scalars, self.has_copy, self.working, self.decays, self.weights, self.m, self.v, in_order)

    def update(
        self, count: Tensor, scalars: Any, has_copy: bool, copy: Tensor, decay: float, weight: Tensor, *others: Tensor
    ) -> Any:
        done = self.kernel.update(scalars, decay, weight, *others)
        # This cannot be put off. For a use over 100 operators later, MindSpore fetches the old values again.
        if has_copy:
            done = (done, copy_into(copy, weight))
        # The pool frees a fetched tensor only once the cores have waited for its return, which they otherwise never do.
        return done, self.wait_for_copies(count, "CPU", False)
