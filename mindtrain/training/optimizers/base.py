"""Optimisers. They update float32 weights: where the model's are narrower, they keep the originals."""

from typing import Annotated, Any

import mindspore as ms
from mindspore import Tensor, nn, ops
from pydantic import Field

from mindtrain import internals
from mindtrain.config.schema import NonNegative, Positive
from mindtrain.kernels.adamw import AdamSettings, adamw
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.each import copy_into, each
from mindtrain.registry import register

Beta = Annotated[NonNegative, Field(lt=1)]


class Optimizer(nn.Cell):
    """The base of every optimiser. A subclass implements `update`, and makes its state with `zeros`."""

    def __init__(self, weights: list[ms.Parameter], kernels: KernelChoice) -> None:
        super().__init__(auto_prefix=False)
        self.working = ms.ParameterTuple(weights)
        # A verified graph is all float32, but keeps the copies so that their handling is checked too.
        self.weights = ms.ParameterTuple(
            internals.float32_twin(weight, "master")
            if weight.dtype != ms.float32 or (kernels.verifies and weight.ndim > 1)
            else weight
            for weight in weights
        )
        self.copies = ms.ParameterTuple(copy for copy, own in zip(weights, self.weights) if copy is not own)
        self.originals = ms.ParameterTuple(own for copy, own in zip(weights, self.weights) if copy is not own)
        self.state: dict[str, ms.ParameterTuple] = {}
        self.last_grads = self.zeros("gradient") if kernels.verifies else ()

    def zeros(self, prefix: str) -> ms.ParameterTuple:
        """Return one float32 tensor for each weight, sliced like it and saved in checkpoints."""
        self.state[prefix] = ms.ParameterTuple(internals.float32_twin(weight, prefix) for weight in self.working)
        return self.state[prefix]

    def update(self, grads: tuple[Tensor, ...], rate: Tensor, count: Tensor) -> Any:
        """Change `self.weights` in place. `count` is the number of updates before this one."""
        raise NotImplementedError

    def construct(self, grads: tuple[Tensor, ...], rate: Tensor, count: Tensor) -> Tensor:
        if self.last_grads:
            count = ops.depend(count, each(copy_into, self.last_grads, grads))
        done = self.update(grads, rate, count)
        if self.copies:
            done = (done, each(copy_into, self.copies, self.originals))
        return ops.depend(count, done)


class _Adam(Optimizer):
    def __init__(
        self,
        weights: list[ms.Parameter],
        kernels: KernelChoice,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        bias_correction: bool,
    ) -> None:
        super().__init__(weights, kernels)
        self.m, self.v = self.zeros("adam_m"), self.zeros("adam_v")
        decays = tuple(weight_decay if weight.spec.decays else 0.0 for weight in weights)
        self.kernel = adamw(kernels, AdamSettings(*betas, eps, decays, bias_correction))

    def update(self, grads: tuple[Tensor, ...], rate: Tensor, count: Tensor) -> Any:
        return self.kernel(self.weights, self.m, self.v, grads, rate, count)


@register("optimizer")
class AdamW(_Adam):
    def __init__(
        self,
        weights: list[ms.Parameter],
        kernels: KernelChoice,
        betas: tuple[Beta, Beta] = (0.9, 0.999),
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.0,
    ) -> None:
        super().__init__(weights, kernels, betas, eps, weight_decay, bias_correction=True)


@register("optimizer", "FP32StateAdamWeightDecay", "AdamWeightDecay")
class FP32StateAdamWeightDecay(_Adam):
    """AdamW with no bias correction, as in MindFormers."""

    def __init__(
        self,
        weights: list[ms.Parameter],
        kernels: KernelChoice,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: Positive = 1e-6,
        weight_decay: NonNegative = 0.0,
    ) -> None:
        super().__init__(weights, kernels, (beta1, beta2), eps, weight_decay, bias_correction=False)
