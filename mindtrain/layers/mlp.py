"""The two MLPs. Tensor parallelism splits their width."""

from mindspore import Tensor

from mindtrain.kernels.gelu import GeluForm, gelu
from mindtrain.kernels.swiglu import swiglu
from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.linear import FusedLinear, Linear
from mindtrain.layers.setup import Setup
from mindtrain.parallel.mesh import Output


class MLP(Layer):
    def __init__(
        self, setup: Setup, hidden_size: int, width: int, form: GeluForm, down_std: float | None = None
    ) -> None:
        super().__init__()
        mesh = setup.mesh
        self.tokens = mesh.tokens
        self.up = Linear(setup, "up", hidden_size, width, "column", bias=True)
        self.down = Linear(setup, "down", width, hidden_size, "row", bias=True, std=down_std)
        self.activation = gelu(setup.kernels, form)
        self.kept_bytes = setup.activation_bytes(hidden_size + 2 * width / mesh.layout.mp)
        self.run = self.per_rank(mesh, self.local, [mesh.hidden], Output(mesh.hidden, setup.precision.compute))

    def construct(self, x: Tensor) -> Tensor:
        return self.run(x)

    def local(self, weights: Weights, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(self.tokens.gather(x), weights)), weights)


class GatedMLP(Layer):
    def __init__(self, setup: Setup, hidden_size: int, width: int, bias: bool = False) -> None:
        super().__init__()
        mesh = setup.mesh
        self.tokens = mesh.tokens
        self.gate_up = FusedLinear(setup, hidden_size, width, ("gate", "up"), bias)
        self.down = Linear(setup, "down", width, hidden_size, "row", bias)
        self.activation = swiglu(setup.kernels)
        self.kept_bytes = setup.activation_bytes(hidden_size + 3 * width / mesh.layout.mp)
        self.run = self.per_rank(mesh, self.local, [mesh.hidden], Output(mesh.hidden, setup.precision.compute))

    def construct(self, x: Tensor) -> Tensor:
        return self.run(x)

    def local(self, weights: Weights, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate_up(self.tokens.gather(x), weights)), weights)
