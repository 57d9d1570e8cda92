"""AdamW, with and without bias correction."""

from typing import Annotated, Any

import mindspore as ms
from mindspore import Tensor
from pydantic import Field

from mindtrain.config.schema import NonNegative, Positive
from mindtrain.errors import InputError
from mindtrain.kernels.adamw import AdamSettings, adamw
from mindtrain.kernels.choice import KernelChoice
from mindtrain.registry import register
from mindtrain.training.optimizers.base import Optimizer
from mindtrain.training.optimizers.groups import DECAYED_ROLES, UNDECAYED_ROLES
from mindtrain.training.optimizers.offload import OffloadedUpdate

Beta = Annotated[NonNegative, Field(lt=1)]


class _Adam(Optimizer):
    """Adam with decoupled weight decay.

    Args:
        eps: Added to the root of the second moment, before the update is divided by that.
        weight_decay: Each update shrinks a weight by this times the learning rate. Gains and biases are not decayed.
    """

    def __init__(
        self,
        weights: list[ms.Parameter],
        kernels: KernelChoice,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        offload: bool,
    ) -> None:
        super().__init__(weights, kernels)
        self.m, self.v = self.zeros("adam_m"), self.zeros("adam_v")
        decayed, _ = self.make_groups(decayed=DECAYED_ROLES, undecayed=UNDECAYED_ROLES)
        decays = tuple(weight_decay if weight in decayed else 0.0 for weight in weights)
        self.kernel = adamw(kernels, AdamSettings(*betas, eps, decays, bias_correction))
        if offload and type(self).update is not _Adam.update:
            raise InputError(
                f"optimizer: {type(self).__name__} has an `update` of its own, so its state cannot be offloaded. "
                "Leave out swap and offload."
            )
        self.wants_offload, self.is_offloaded = offload, offload and kernels.chip is not None
        if self.is_offloaded:
            self.offloaded_update = OffloadedUpdate(self.kernel, self.working, self.weights, self.m, self.v)

    def update(self, grads: tuple[Tensor, ...], rate: Tensor, count: Tensor) -> Any:
        if self.is_offloaded:
            return self.offloaded_update(grads, rate, count)
        return self.kernel(self.weights, self.m, self.v, grads, rate, count)


@register("optimizer")
class AdamW(_Adam):
    """AdamW with bias correction, as in PyTorch.

    Args:
        betas: The decay rates of the running means of the gradient and of its square.
        swap: Keeps the optimiser's state in the host's memory, which saves memory on the card but slows each step.
    """

    is_elementwise = True

    def __init__(
        self,
        weights: list[ms.Parameter],
        kernels: KernelChoice,
        betas: tuple[Beta, Beta] = (0.9, 0.999),
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.0,
        swap: bool = False,
    ) -> None:
        super().__init__(weights, kernels, betas, eps, weight_decay, bias_correction=True, offload=swap)


@register("optimizer", "FP32StateAdamWeightDecay", "AdamWeightDecay", "FusedAdamWeightDecay")
class FP32StateAdamWeightDecay(_Adam):
    """AdamW with no bias correction, as in MindFormers.

    Args:
        beta1: The decay rate of the running mean of the gradient.
        beta2: The decay rate of the running mean of the gradient's square.
        offload: Keeps the optimiser's state in the host's memory, which saves memory on the card but slows each step.
    """

    is_elementwise = True

    def __init__(
        self,
        weights: list[ms.Parameter],
        kernels: KernelChoice,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: Positive = 1e-6,
        weight_decay: NonNegative = 0.0,
        offload: bool = False,
    ) -> None:
        super().__init__(weights, kernels, (beta1, beta2), eps, weight_decay, bias_correction=False, offload=offload)
