"""AdamW, with and without bias correction."""

from typing import Annotated, Any

import mindspore as ms
from mindspore import Tensor
from pydantic import Field

from mindtrain.config.param_groups import ParamGroups
from mindtrain.config.schema import NonNegative, Positive
from mindtrain.errors import InputError
from mindtrain.kernels.adamw import AdamSettings, adamw
from mindtrain.kernels.choice import KernelChoice
from mindtrain.registry import register
from mindtrain.training.optimizers.base import Optimizer
from mindtrain.training.optimizers.offload import OffloadedUpdate
from mindtrain.training.optimizers.rates import GroupSettings

Beta = Annotated[NonNegative, Field(lt=1)]


class _Adam(Optimizer):
    """Adam with decoupled weight decay.

    Args:
        eps: Added to the root of the second moment, before the update is divided by that.
        weight_decay: Each update shrinks a weight by this times the learning rate. Gains and biases are not decayed.
        param_groups: [Sets of weights](optimisers.md#parameter-groups) with a rate or a decay of their own.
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
        param_groups: ParamGroups,
    ) -> None:
        super().__init__(weights, kernels)
        self.m, self.v = self.zeros("adam_m"), self.zeros("adam_v")
        self.group_settings = own = GroupSettings(weights, param_groups, weight_decay)
        self.kernel = adamw(kernels, AdamSettings(*betas, eps, own.decays, bias_correction, own.rate_indices))
        if offload and type(self).update is not _Adam.update:
            raise InputError(
                f"optimizer: {type(self).__name__} has an `update` of its own, so its state cannot be offloaded. "
                "Leave out swap and offload."
            )
        self.wants_offload, self.is_offloaded = offload, offload and kernels.chip is not None
        if self.is_offloaded:
            self.offloaded_update = OffloadedUpdate(self.kernel, self.working, self.weights, self.m, self.v)

    def update(self, grads: tuple[Tensor, ...], rate: Tensor, count: Tensor) -> Any:
        rates = self.group_settings.rates(rate, count)
        if self.is_offloaded:
            return self.offloaded_update(grads, rates, count)
        return self.kernel(self.weights, self.m, self.v, grads, rates, count)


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
        param_groups: ParamGroups = None,
    ) -> None:
        super().__init__(
            weights, kernels, betas, eps, weight_decay, bias_correction=True, offload=swap, param_groups=param_groups
        )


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
        param_groups: ParamGroups = None,
    ) -> None:
        super().__init__(
            weights,
            kernels,
            (beta1, beta2),
            eps,
            weight_decay,
            bias_correction=False,
            offload=offload,
            param_groups=param_groups,
        )
