"""SwiGLU: silu(first half) x second half, over the last axis."""

from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.stash import Stashing
from mindtrain.operators import split_evenly


class FusedSwiglu(Stashing):
    cheap_to_recompute = True

    def __init__(self) -> None:
        super().__init__()
        self.swiglu = internals.Swiglu()

    def construct(self, x: Tensor) -> Tensor:
        return self.swiglu(self.stash(x), -1)


class PortableSwiglu(nn.Cell):
    cheap_to_recompute = True

    def construct(self, x: Tensor) -> Tensor:
        gate, up = split_evenly(x, 2, x.ndim - 1)
        return gate * ops.sigmoid(gate) * up


def swiglu(choice: KernelChoice) -> nn.Cell:
    return FusedSwiglu() if choice.fuses("SwiGLU") else PortableSwiglu()
