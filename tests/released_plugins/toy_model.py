"""A user's model, written from the first release's docs: a Llama with one more residual branch in each block.

People have files like this one. If a change to the package breaks it, mend the package and leave this as it is.
"""

from typing import ClassVar

import mindspore as ms
from mindspore import nn, ops

import mindtrain
from mindtrain.layers.attention import AttentionSizes, SelfAttention
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.mlp import GatedMLP
from mindtrain.layers.norm import Add, RMSNorm
from mindtrain.models.base import Figure, ModelConfig
from mindtrain.models.language_model import LanguageModel
from mindtrain.models.weight_table import Export, Stored, WeightTable
from mindtrain.parallel.mesh import EVERY_RANK, ROWS, Output

EPS = 1e-6


@mindtrain.register("config", "ToyConfig", "toy")
class ToyConfig(ModelConfig):
    spellings: ClassVar[dict[str, str]] = ModelConfig.spellings | {"width": "hidden_size"}
    architecture: ClassVar[str] = "ToyModel"

    hidden_size: int
    heads: int
    energy_weight: float = 0.0
    spare_mib: int = 0
    """Each mixer claims to keep this much more than it does."""

    def problems(self, layout, rows):
        return ["A toy's energy cannot be split by model_parallel."] if layout.mp > 1 else []


class Mixer(nn.Cell):
    def __init__(self, config, setup):
        super().__init__()
        mesh, size = setup.mesh, config.hidden_size
        self.weight = setup.matrix((size, size), (None, None))
        self.kept_bytes = setup.activation_bytes(2 * size) + config.spare_mib * 2**20
        self.run = mesh.per_rank(self.local, [mesh.hidden, (None, None)], Output(mesh.hidden, setup.precision.compute))

    def construct(self, x):
        return self.run(x, self.weight)

    def local(self, x, weight):
        return ops.tanh(ops.MatMul(transpose_b=True)(x, weight))


class Energy(nn.Cell):
    """Each rank's share of the mean square of the hidden states."""

    def __init__(self, setup):
        super().__init__()
        mesh = setup.mesh
        shares = Output(EVERY_RANK, ms.float32, lambda *_: (mesh.layout.stage_ranks, 1))
        self.run = mesh.per_rank(self.local, [mesh.hidden, ROWS], shares)

    def construct(self, x, row_weights):
        return self.run(x, row_weights)

    def local(self, x, row_weights):
        rows = ops.cast(x, ms.float32).reshape(row_weights.shape[0], -1)
        return ops.ReduceSum(True)(ops.ReduceMean(True)(rows * rows, 1) * row_weights, 0)


class ToyBlock(nn.Cell):
    def __init__(self, config, setup):
        super().__init__()
        size, heads = config.hidden_size, config.heads
        sizes = AttentionSizes(hidden_size=size, heads=heads, kv_heads=heads, head_dim=size // heads, rope_theta=1e4)
        self.first_norm = RMSNorm(setup, size, EPS)
        self.attend = SelfAttention(setup, sizes)
        self.second_norm = RMSNorm(setup, size, EPS)
        self.feed = GatedMLP(setup, size, 2 * size)
        self.mixer = Mixer(config, setup)
        self.add = Add(setup)

    def construct(self, hidden, positions, seeds):
        hidden = self.add(hidden, self.attend(self.first_norm(hidden), positions, seeds))
        hidden = self.add(hidden, self.feed(self.second_norm(hidden)))
        return self.add(hidden, self.mixer(hidden))


class ToyWeights(WeightTable):
    OUTSIDE_LAYERS: ClassVar[dict[str, str]] = {
        "embedding.weight": "model.embed_tokens.weight",
        "norm.weight": "model.norm.weight",
        "head.weight": "lm_head.weight",
    }
    IN_A_LAYER: ClassVar[dict[str, Stored]] = {
        "first_norm.weight": Stored(["input_layernorm"]),
        "second_norm.weight": Stored(["post_attention_layernorm"]),
        "attend.q": Stored(["self_attn.q_proj"]),
        "attend.k": Stored(["self_attn.k_proj"]),
        "attend.v": Stored(["self_attn.v_proj"]),
        "attend.out": Stored(["self_attn.o_proj"]),
        "feed.gate_up": Stored(["mlp.gate_proj", "mlp.up_proj"], axes=(2, 0, 1)),
        "feed.down": Stored(["mlp.down_proj"]),
        "mixer.weight": Stored(["mixer"]),
    }

    def __init__(self, config):
        self.config = config

    def stored_as(self, name):
        if name in self.OUTSIDE_LAYERS:
            return Stored([self.OUTSIDE_LAYERS[name]])
        _, layer, member = name.split(".", 2)
        stored = self.IN_A_LAYER[member]
        return Stored([f"model.layers.{layer}.{module}.weight" for module in stored.names], stored.axes)

    def export(self):
        return Export({"model_type": "toy", "width": self.config.hidden_size})


@mindtrain.register("model")
class ToyModel(LanguageModel):
    def __init__(self, config, setup):
        super().__init__()
        self.figures = (*LanguageModel.figures, Figure("energy", config.energy_weight))
        self.weight_table = ToyWeights(config)
        self.embedding = Embedding(setup, config.vocab_size, config.hidden_size)
        self.layers = nn.CellList([ToyBlock(config, setup) for _ in range(config.num_hidden_layers)])
        self.energy = Energy(setup)
        self.norm = RMSNorm(setup, config.hidden_size, EPS)
        self.head = self.make_head(setup, config.vocab_size, config.hidden_size, tied=False)

    def decode(self, input_ids, positions, lengths, row_weights, seeds):
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = layer(hidden, positions, seeds)
        return self.norm(hidden), (self.energy(hidden, row_weights),)
