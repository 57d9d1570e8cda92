"""The decoder. A layer's MLP is dense, or a mixture of experts whose balance losses are summed over those layers."""

from typing import Generic

from mindspore import Tensor, nn

from mindtrain.layers.attention import SelfAttention
from mindtrain.layers.base import Layer
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.mlp import GatedMLP
from mindtrain.layers.moe import MixtureOfExperts
from mindtrain.layers.norm import Add, RMSNorm
from mindtrain.layers.relay import Relay
from mindtrain.layers.router import BALANCE, Tally
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure
from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.models.decoder.moe_config import MoeConfig
from mindtrain.models.decoder.moe_weights import MoeWeights
from mindtrain.models.decoder.weights import Config, DecoderWeights
from mindtrain.models.language_model import LM_LOSS, LanguageModel, Rows, Side, rows_of


class Block(Layer):
    def __init__(self, config: DecoderConfig, setup: Setup, mlp: nn.Cell | None = None) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.attention = SelfAttention(setup, config.attention)
        self.mlp_norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp or GatedMLP(setup, config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.add = Add(setup)

    def construct(self, hidden: Tensor, rows: Rows, *side: Tensor) -> tuple[Tensor, ...]:
        attended = self.attention(self.attention_norm(hidden), rows["positions"], rows["seeds"], rows["lengths"])
        hidden = self.add(hidden, attended)
        mixed, side = self.feed_forward(self.mlp_norm(hidden), rows, side)
        return (self.add(hidden, mixed),) + side

    def feed_forward(self, x: Tensor, rows: Rows, side: Side) -> tuple[Tensor, Side]:
        return self.mlp(x), side


class SparseBlock(Block):
    def __init__(self, config: MoeConfig, setup: Setup, index: int) -> None:
        routing = config.routing(setup.mesh.layout)
        experts = MixtureOfExperts(setup, config.hidden_size, config.moe_intermediate_size, routing)
        super().__init__(config, setup, experts)
        self.tally = Tally(setup, config.num_experts, config.sparse_layers.index(index), len(config.sparse_layers))
        self.reports_balance = setup.generation is None

    def feed_forward(self, x: Tensor, rows: Rows, side: Side) -> tuple[Tensor, Side]:
        mixed, balance = self.mlp(x, rows["lengths"], rows["row_weights"])
        if not self.reports_balance:
            return mixed, side
        return mixed, (self.tally(side[0], balance) if len(side) > 0 else balance,)


class CausalLM(LanguageModel, Generic[Config]):
    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__()
        self.weight_table = MoeWeights(config) if isinstance(config, MoeConfig) else DecoderWeights(config)
        self.figures = (LM_LOSS, *(_routing_figures(config) if isinstance(config, MoeConfig) else ()))
        tied, indices = config.tie_word_embeddings, range(config.num_hidden_layers)
        self.embedding = Embedding(setup, config.vocab_size, config.hidden_size, shared_with_head=tied)
        self.layers = nn.CellList([self.make_block(config, setup, index) for index in indices])
        self.relays = nn.CellList([Relay(setup, BALANCE) for _ in indices])
        self.norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.head = self.make_head(setup, config.vocab_size, config.hidden_size, tied)

    def make_block(self, config: Config, setup: Setup, index: int) -> nn.Cell:
        is_sparse = isinstance(config, MoeConfig) and index in config.sparse_layers
        return SparseBlock(config, setup, index) if is_sparse else Block(config, setup)  # type: ignore[arg-type]

    def decode(
        self, input_ids: Tensor, positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Side]:
        hidden, rows = self.embedding(input_ids), rows_of(positions, lengths, row_weights, seeds)
        side: Side = ()
        for index, layer in enumerate(self.layers):
            results = layer(hidden, rows, *side)
            hidden, side = results[0], (self.relays[index](results[1]),) if len(results) > 1 else ()
        return self.norm(hidden), side

    def beside_layers(self) -> list[nn.Cell]:
        return list(self.relays)


def _routing_figures(config: MoeConfig) -> tuple[Figure, ...]:
    balance = Figure("load_balancing_loss", config.balance_coefficient, reported_per=len(config.sparse_layers))
    loads = (
        Figure(f"expert_load/{layer}/{expert}", 0.0, reported_per=config.num_experts_per_tok)
        for layer in config.sparse_layers
        for expert in range(config.num_experts)
    )
    return (balance, *loads) if config.sparse_layers else ()
