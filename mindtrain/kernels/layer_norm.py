"""LayerNorm of [tokens, size], computed in the dtype of its gain and returned in that of its input."""

from typing import Any

from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.stash import Stashing


class FusedLayerNorm(Stashing):
    cheap_to_recompute = True

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.norm, self.eps = internals.LayerNormExt(), eps

    def construct(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        wide = self.stash(ops.cast(x, gain.dtype))
        return ops.cast(self.norm(wide, gain.shape, gain, bias, self.eps)[0], x.dtype)


class _KeepingEpsilon(nn.Cell):
    """On a card, MindSpore does not give the older operator's gradient its epsilon. That goes in with the variance."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.norm, self.norm_grad, self.eps = ops.LayerNorm(1, 1, eps), internals.LayerNormGrad(1, 1), eps

    def construct(self, x: Tensor, gain: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.norm(x, gain, bias)

    def bprop(self, x: Tensor, gain: Tensor, bias: Tensor, out: Any, dout: Any) -> Any:
        return self.norm_grad(x, dout[0], out[2] + self.eps, out[1], gain)


class PortableLayerNorm(nn.Cell):
    cheap_to_recompute = True

    def __init__(self, eps: float, on_card: bool = False) -> None:
        super().__init__()
        self.norm = _KeepingEpsilon(eps) if on_card else ops.LayerNorm(1, 1, eps)

    def construct(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return ops.cast(self.norm(ops.cast(x, gain.dtype), gain, bias)[0], x.dtype)


def layer_norm(choice: KernelChoice, eps: float) -> nn.Cell:
    return FusedLayerNorm(eps) if choice.fuses("LayerNorm") else PortableLayerNorm(eps, choice.chip is not None)
