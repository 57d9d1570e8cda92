"""LayerNorm of [tokens, size], computed in the dtype of its gain and returned in that of its input."""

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


class PortableLayerNorm(nn.Cell):
    cheap_to_recompute = True

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.norm = ops.LayerNorm(1, 1, eps)

    def construct(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return ops.cast(self.norm(ops.cast(x, gain.dtype), gain, bias)[0], x.dtype)


def layer_norm(choice: KernelChoice, eps: float) -> nn.Cell:
    return FusedLayerNorm(eps) if choice.fuses("LayerNorm") else PortableLayerNorm(eps)
