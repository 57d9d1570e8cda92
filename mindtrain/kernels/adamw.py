"""One AdamW update of float32 tensors, in place. `count` is the number of updates before this one."""

from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.each import each, picked, times

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class AdamSettings:
    beta1: float
    beta2: float
    eps: float
    decays: tuple[float, ...]
    """One weight decay for each tensor."""
    bias_correction: bool
    rate_indices: tuple[int, ...] | None = None
    """Which of several rates each tensor has. With None, all have the first."""


class AdamKernel(nn.Cell):
    def __init__(self, settings: AdamSettings) -> None:
        super().__init__()
        self.beta1, self.beta2, self.eps = settings.beta1, settings.beta2, settings.eps
        self.decays, self.bias_correction = settings.decays, settings.bias_correction
        self.rate_indices = settings.rate_indices or (0,) * len(settings.decays)

    def construct(self, weights: Tensors, m: Tensors, v: Tensors, grads: Tensors, rates: Tensors, count: Tensor) -> Any:
        return each(self.update, self.scalars_of_each(rates, count), self.decays, weights, m, v, grads)

    def scalars_of_each(self, rates: Tensors, count: Tensor) -> tuple[Any, ...]:
        return picked(tuple([self.scalars(rate, count) for rate in rates]), self.rate_indices)

    def scalars(self, rate: Tensor, count: Tensor) -> Any:
        """Return what `update` needs that is the same for every tensor with this rate."""
        raise NotImplementedError

    def update(self, scalars: Any, decay: float, weight: Tensor, m: Tensor, v: Tensor, grad: Tensor) -> Any:
        raise NotImplementedError


class FusedAdamW(AdamKernel):
    def __init__(self, settings: AdamSettings) -> None:
        super().__init__(settings)
        self.adamw = internals.AdamW()
        # The kernel always corrects the bias, by a factor that is 1 this late in a run.
        self.late_count = Tensor([2**30], ms.int64)

    def scalars(self, rate: Tensor, count: Tensor) -> Any:
        return ops.cast(count, ms.int64).reshape(1) if self.bias_correction else self.late_count, float(rate)

    def update(self, scalars: Any, decay: float, weight: Tensor, m: Tensor, v: Tensor, grad: Tensor) -> Any:
        step, lr = scalars
        return self.adamw(weight, m, v, v, grad, step, lr, self.beta1, self.beta2, decay, self.eps)


class PortableAdamW(AdamKernel):
    """MindSpore's older operator has no bias correction, so that is folded into its three scalars."""

    def __init__(self, settings: AdamSettings) -> None:
        super().__init__(settings)
        self.adam = ops.AdamWeightDecay()
        self.betas = Tensor([settings.beta1, settings.beta2], ms.float32)

    def scalars(self, rate: Tensor, count: Tensor) -> Any:
        first = second = ops.ones_like(rate)
        if self.bias_correction:
            first, second = ops.unstack(1 - ops.pow(self.betas, ops.cast(count + 1, ms.float32)))
        boost = ops.sqrt(second) / first
        return rate * boost, ops.sqrt(second) * self.eps, 1 / boost

    def update(self, scalars: Any, decay: float, weight: Tensor, m: Tensor, v: Tensor, grad: Tensor) -> Any:
        lr, eps, decay_factor = scalars
        return self.adam(weight, m, v, lr, self.beta1, self.beta2, eps, times(decay, decay_factor), grad)


def adamw(choice: KernelChoice, settings: AdamSettings) -> AdamKernel:
    return FusedAdamW(settings) if choice.fuses("AdamW") else PortableAdamW(settings)
