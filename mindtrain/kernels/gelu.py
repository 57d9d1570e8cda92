"""GELU: exact (`erf`), by its `tanh` approximation, or `fast`, which is x sigmoid(1.702 x)."""

from typing import Literal

from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.stash import Stashing

GeluForm = Literal["erf", "tanh", "fast"]


class FusedErfGelu(Stashing):
    cheap_to_recompute = True

    def construct(self, x: Tensor) -> Tensor:
        return internals.GeluExt()(self.stash(x), "none")


class PortableErfGelu(nn.Cell):
    cheap_to_recompute = True

    def construct(self, x: Tensor) -> Tensor:
        return x * (ops.erf(x * 0.5**0.5) * 0.5 + 0.5)


class ApproximateGelu(Stashing):
    """Each approximation is one operator on every device."""

    cheap_to_recompute = True

    def __init__(self, form: GeluForm) -> None:
        super().__init__()
        self.gelu = ops.FastGeLU() if form == "fast" else ops.GeLU()

    def construct(self, x: Tensor) -> Tensor:
        return self.gelu(self.stash(x))


def gelu(choice: KernelChoice, form: GeluForm) -> nn.Cell:
    if form != "erf":
        return ApproximateGelu(form)
    return FusedErfGelu() if choice.fuses("GELU") else PortableErfGelu()
