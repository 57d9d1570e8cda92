"""A residual branch behind a learnt tanh gate."""

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec
from mindtrain.parallel.mesh import Output

CROSS_MASK = ("dp", None, None, None)


def gate(setup: Setup, name: str, start: float = 0.0) -> ms.Parameter:
    return setup.weight(WeightSpec((1,), (None,), start, 0.0, Role.GAIN, name), ms.float32)


class GatedAdd(Layer):
    """hidden + tanh(gate) x branch. If `masked`, it takes a cross mask too, and skips the tokens that see no tile."""

    def __init__(self, setup: Setup, size: int, start: float = 0.0, masked: bool = False) -> None:
        super().__init__()
        mesh = setup.mesh
        self.context, self.tokens = mesh.context, mesh.tokens
        self.gate = gate(setup, "gate", start)
        self.kept_bytes = setup.activation_bytes(size / (mesh.layout.mp if mesh.layout.sequence_parallel else 1))
        inputs = [mesh.hidden, mesh.hidden, *[CROSS_MASK] * masked]
        self.run = self.per_rank(mesh, self.local, inputs, Output(mesh.hidden, setup.precision.compute))

    def construct(self, hidden: Tensor, branch: Tensor, *mask: Tensor) -> Tensor:
        return self.run(hidden, branch, *mask)

    def local(self, weights: Weights, hidden: Tensor, branch: Tensor, *mask: Tensor) -> Tensor:
        factor = ops.tanh(weights["gate"])
        for visible in mask:
            by_token = ops.cast(visible, ms.float32).reshape(visible.shape[0] * visible.shape[1], -1)
            sees_a_tile = ops.ReduceMax(True)(self.tokens.own_part(self.context.own_part(by_token)), 1)
            factor = factor * ops.stop_gradient(sees_a_tile)
        return hidden + branch * ops.cast(factor, branch.dtype)
