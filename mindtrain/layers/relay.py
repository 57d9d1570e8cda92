"""Carrying a tensor past layers that do not use it."""

from mindspore import Tensor

from mindtrain.layers.base import Layer
from mindtrain.layers.setup import Setup
from mindtrain.parallel.mesh import Output


class Relay(Layer):
    """Returns its input, which is of the `kind` given. A model lists one for each layer in `beside_layers`.

    MindSpore sends a tensor straight to each stage that uses it, and does not order the transfers between different
    pairs of stages, which can then wait for each other in a ring. A relayed tensor goes only from a stage to the next.
    """

    def __init__(self, setup: Setup, kind: Output) -> None:
        super().__init__()
        self.has_middle_stages = setup.mesh.layout.pp * setup.mesh.layout.pp_chunks > 2
        if self.has_middle_stages:
            self.run = setup.mesh.per_rank(self.local, [kind.split], Output(kind.split, kind.dtype))

    def construct(self, x: Tensor) -> Tensor:
        return self.run(x) if self.has_middle_stages else x

    def local(self, x: Tensor) -> Tensor:
        return x
