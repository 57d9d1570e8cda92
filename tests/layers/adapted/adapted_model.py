"""Qwen3 with a low-rank term on each attention projection, and with a shift that changes without a gradient."""

from typing import ClassVar

import mindspore as ms
from mindspore import ops

import mindtrain
from mindtrain.layers.base import Layer
from mindtrain.layers.linear import ColumnLinears, Linear
from mindtrain.models.decoder.model import Block, CausalLM
from mindtrain.models.qwen3 import Qwen3Config
from mindtrain.parallel.mesh import Output

RANK, STEP = 2, 0.01


class LowRankLinear(Linear):
    def __init__(self, setup, base):
        by_output, by_input = base.split
        super().__init__(setup, base.name, base.inputs, base.outputs, "row" if by_input else "column", base.has_bias)
        self.a_name, self.b_name = f"{base.name}_a", f"{base.name}_b"
        self.a = setup.matrix((RANK, base.inputs), (None, by_input), std=0.3, name=self.a_name)
        self.b = setup.matrix((base.outputs, RANK), (by_output, None), std=0.3, name=self.b_name)

    def product(self, x, weights):
        times = ops.MatMul(transpose_b=True)
        return times(x, weights[self.weight_name]) + times(times(x, weights[self.a_name]), weights[self.b_name])


class LowRankColumns(ColumnLinears):
    def __init__(self, setup, base):
        super().__init__(setup, base.inputs, dict(base.outputs), bool(base.bias_names))
        self.factors = tuple((f"{matrix.name}_a", f"{matrix.name}_b") for matrix in self.matrices())
        for matrix, (a, b) in zip(self.matrices(), self.factors):
            setattr(self, a, setup.matrix((RANK, matrix.inputs), (None, None), std=0.3))
            setattr(self, b, setup.matrix((matrix.outputs, RANK), ("mp", None), std=0.3))

    def products(self, x, weights):
        times = ops.MatMul(transpose_b=True)
        terms = [times(times(x, weights[names[0]]), weights[names[1]]) for names in self.factors]
        return tuple([plain + term for plain, term in zip(super().products(x, weights), terms)])


class Shift(Layer):
    state_figures = ("lm_loss",)

    def __init__(self, setup, size):
        super().__init__()
        mesh = setup.mesh
        self.offset = setup.state((size,), "offset")
        self.run = self.per_rank(mesh, self.local, [mesh.hidden], Output(mesh.hidden, setup.precision.compute))

    def construct(self, x):
        return self.run(x)

    def local(self, weights, x):
        return x + ops.cast(weights["offset"], x.dtype)

    def update_state(self, figures):
        return ops.assign(self.offset, self.offset + ops.cast(STEP * figures, ms.float32))


class AdaptedBlock(Block):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.attention.replace_projection("qkv", LowRankColumns(setup, self.attention.qkv))
        self.attention.replace_projection("out", LowRankLinear(setup, self.attention.out))
        self.shift = Shift(setup, config.hidden_size)

    def feed_forward(self, x, rows, side):
        return self.mlp(self.shift(x)), side


@mindtrain.register("config")
class AdaptedConfig(Qwen3Config):
    architecture: ClassVar[str] = "AdaptedModel"


@mindtrain.register("model")
class AdaptedModel(CausalLM):
    def make_block(self, config, setup, index):
        return AdaptedBlock(config, setup)
