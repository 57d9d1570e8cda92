"""The MLPs. Tensor parallelism splits their width."""

from mindspore import Tensor, ops

from mindtrain.kernels.gelu import GeluForm, gelu
from mindtrain.kernels.swiglu import swiglu
from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.linear import FusedLinear, Linear
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role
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

    def construct(self, x: Tensor, seeds: Tensor | None = None) -> Tensor:
        return self.run.with_seeds(seeds, x)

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

    def construct(self, x: Tensor, seeds: Tensor | None = None) -> Tensor:
        return self.run.with_seeds(seeds, x)

    def local(self, weights: Weights, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate_up(self.tokens.gather(x), weights)), weights)


class ScoredMLP(GatedMLP):
    """A shared expert whose result is multiplied by the sigmoid of a score for each token, as in Qwen2-MoE."""

    def __init__(self, setup: Setup, hidden_size: int, width: int) -> None:
        super().__init__(setup, hidden_size, width)
        self.score_dtype = setup.precision.router
        self.replace_projection(
            "score", Linear(setup, "score", hidden_size, 1, dtype=self.score_dtype, role=Role.ROUTER)
        )
        layout = setup.mesh.layout
        held = hidden_size / (layout.mp if layout.sequence_parallel else 1)
        self.kept_bytes += setup.activation_bytes(held) + setup.activation_bytes(held, self.score_dtype)

    def local(self, weights: Weights, x: Tensor) -> Tensor:
        share = ops.sigmoid(self.score(ops.cast(x, self.score_dtype), weights))
        return super().local(weights, x) * ops.cast(share, x.dtype)
