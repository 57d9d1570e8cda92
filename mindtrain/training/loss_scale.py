"""The loss scale, kept on the device so that steps can be queued without waiting for each other."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import mindspore as ms
from mindspore import Tensor, nn, ops
from pydantic import BeforeValidator, Field

from mindtrain.config.schema import Count, Number, Positive, Section
from mindtrain.kernels.each import copy_into


class DynamicScale(Section):
    type: Literal["DynamicLossScaleUpdateCell"]
    """A scale that falls when the gradients overflow, and rises again while they do not."""
    loss_scale_value: Annotated[Number, Field(ge=1)] = 2.0**32
    """The scale that a dynamic one starts at."""
    scale_factor: Annotated[Number, Field(ge=1)] = 2.0
    """What a dynamic scale is divided or multiplied by; 1 holds it."""
    scale_window: Count = 1000
    """The steps in a row without an overflow after which a dynamic scale rises."""


class FixedScale(Section):
    type: Literal["FixedLossScaleUpdateCell"]
    """A scale that never changes."""
    loss_scale_value: Positive
    """The value of a fixed scale."""


def _with_a_type(setting: Any) -> Any:
    """`loss_scale_value` alone could mean either kind of scale, so neither is the default."""
    if isinstance(setting, Mapping) and not setting.get("type"):
        raise ValueError("should be a number, or have a type: DynamicLossScaleUpdateCell or FixedLossScaleUpdateCell")
    return setting


ScaleSetting = Annotated[DynamicScale | FixedScale | Positive, BeforeValidator(_with_a_type)]


class LossScale(nn.Cell):
    """Call it once a step with whether the gradients were finite."""

    def __init__(self, setting: float | DynamicScale | FixedScale) -> None:
        super().__init__(auto_prefix=False)
        start = setting.loss_scale_value if isinstance(setting, Section) else setting
        self.value = ms.Parameter(Tensor(start, ms.float32), name="loss_scale", requires_grad=False)
        self.is_dynamic = isinstance(setting, DynamicScale)
        if isinstance(setting, DynamicScale):
            self.factor, self.window = setting.scale_factor, setting.scale_window
            self.clean_steps = ms.Parameter(Tensor(0, ms.int32), name="loss_scale_clean_steps", requires_grad=False)

    def construct(self, finite: Tensor) -> Tensor:
        if self.is_dynamic:
            clean = (self.clean_steps + 1) * ops.cast(finite, ms.int32)
            grown = ops.minimum(self.value * self.factor, 2.0**100)
            steady = ops.select(clean >= self.window, grown, self.value * 1.0)
            copy_into(self.value, ops.select(finite, steady, ops.maximum(self.value / self.factor, 1.0)))
            copy_into(self.clean_steps, clean * ops.cast(clean < self.window, ms.int32))
        return finite
