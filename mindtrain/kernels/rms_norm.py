"""RMSNorm over the last axis. Its statistic is float32, and its result has the dtype of its input."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.stash import Stashing
from mindtrain.operators import total


class FusedRmsNorm(Stashing):
    cheap_to_recompute = True
    kept_dtype = None
    """Of the copy of its input that it keeps for the backward pass, unless that is the compute dtype."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.norm = internals.RmsNorm(eps)

    def construct(self, x: Tensor, gain: Tensor) -> Tensor:
        # The kernel widens each value as it reads it, and takes a gain that is float32 or like x.
        return self.norm(self.stash(x), gain if gain.dtype == x.dtype else ops.cast(gain, ms.float32))[0]


class PortableRmsNorm(nn.Cell):
    cheap_to_recompute = True
    kept_dtype = ms.float32

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def construct(self, x: Tensor, gain: Tensor) -> Tensor:
        # Squares overflow float16 from 256 on, so the statistic is float32 whatever the gain's dtype.
        wide = x.float().reshape(-1, x.shape[-1])
        normed = wide * ops.rsqrt(total(wide * wide, 1, True) / x.shape[-1] + self.eps)
        return ops.cast(ops.cast(normed, gain.dtype) * gain, x.dtype).reshape(x.shape)


def rms_norm(choice: KernelChoice, eps: float) -> nn.Cell:
    fused = choice.fuses("RMSNorm", {f"epsilon {eps} is outside (0, 1]": not 0 < eps <= 1})
    return FusedRmsNorm(eps) if fused else PortableRmsNorm(eps)
