"""The decoder. A layer's MLP is dense, or a mixture of experts whose balance losses are summed over those layers."""

from dataclasses import replace
from typing import ClassVar, Generic

from mindspore import Tensor, nn

from mindtrain.layers.attention import SelfAttention
from mindtrain.layers.base import Layer
from mindtrain.layers.dropout import Dropout
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.latent_attention import LatentAttention, LatentSizes
from mindtrain.layers.mlp import GatedMLP, ScoredMLP
from mindtrain.layers.moe import MixtureOfExperts
from mindtrain.layers.norm import Add, RMSNorm
from mindtrain.layers.relay import Relay
from mindtrain.layers.router import BALANCE, Tally
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure
from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.models.decoder.moe_config import MoeConfig, load_figure
from mindtrain.models.decoder.moe_weights import MoeWeights
from mindtrain.models.decoder.weights import Config, DecoderWeights
from mindtrain.models.language_model import LM_LOSS, LanguageModel, Rows, Side, rows_of


class Block(Layer):
    def __init__(self, config: DecoderConfig, setup: Setup, mlp: nn.Cell | None = None, index: int = 0) -> None:
        super().__init__()
        size, eps, sizes = config.hidden_size, config.rms_norm_eps, config.attention
        attention = LatentAttention if isinstance(sizes, LatentSizes) else SelfAttention
        self.attention_norm = RMSNorm(setup, size, eps)
        self.attention = attention(setup, replace(sizes, window=config.window_of(index)))
        self.mlp_norm = RMSNorm(setup, size, eps)
        self.mlp = mlp or GatedMLP(setup, size, config.intermediate_size, config.mlp_bias)
        self.after_attention, self.after_mlp = _Branch(config, setup), _Branch(config, setup)
        self.add = Add(setup)

    def construct(self, hidden: Tensor, rows: Rows, *side: Tensor) -> tuple[Tensor, ...]:
        return self.transform(hidden, rows, side)

    def transform(self, hidden: Tensor, rows: Rows, side: Side) -> tuple[Tensor, ...]:
        attended = self.attention(self.attention_norm(hidden), rows["positions"], rows["seeds"], rows["lengths"])
        hidden = self.add(hidden, self.after_attention(attended, rows["seeds"]))
        mixed, side = self.feed_forward(self.mlp_norm(hidden), rows, side)
        return (self.add(hidden, self.after_mlp(mixed, rows["seeds"])),) + side

    def feed_forward(self, x: Tensor, rows: Rows, side: Side) -> tuple[Tensor, Side]:
        return self.mlp(x, rows["seeds"]), side


class _Branch(Layer):
    """What a result goes through before it joins the residual stream. In most families that is nothing."""

    def __init__(self, config: DecoderConfig, setup: Setup) -> None:
        super().__init__()
        self.has_norm = config.sandwich_norm
        if self.has_norm:
            self.norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.dropout = Dropout(setup, config.hidden_size, config.hidden_dropout)

    def construct(self, x: Tensor, seeds: Tensor) -> Tensor:
        return self.dropout(self.norm(x) if self.has_norm else x, seeds)


class SparseBlock(Block):
    def __init__(self, config: MoeConfig, setup: Setup, index: int) -> None:
        routing, size, width = config.routing(setup.mesh.layout, index), config.hidden_size, config.shared_width
        shared = (ScoredMLP if config.use_shared_expert_gating else GatedMLP)(setup, size, width) if width else None
        super().__init__(
            config, setup, MixtureOfExperts(setup, size, config.moe_intermediate_size, routing, shared), index
        )
        self.tally = Tally(setup, routing, config.sparse_layers.index(index), len(config.sparse_layers))
        self.reports_balance = setup.generation is None

    def feed_forward(self, x: Tensor, rows: Rows, side: Side) -> tuple[Tensor, Side]:
        mixed, balance = self.mlp(x, rows["lengths"], rows["row_weights"], rows["seeds"])
        if not self.reports_balance:
            return mixed, side
        return mixed, (self.tally(side[0], balance) if len(side) > 0 else balance,)


class CausalLM(LanguageModel, Generic[Config]):
    weight_table_class: ClassVar[type[DecoderWeights] | None] = None
    """For a family whose tensors have other names than Llama's or Qwen's."""

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__()
        usual_table: type[DecoderWeights] = MoeWeights if isinstance(config, MoeConfig) else DecoderWeights
        self.weight_table = (self.weight_table_class or usual_table)(config)
        self.figures = (LM_LOSS, *(_routing_figures(config) if isinstance(config, MoeConfig) else ()))
        tied, indices = config.tie_word_embeddings, range(config.num_hidden_layers)
        self.embedding = Embedding(setup, config.vocab_size, config.hidden_size, shared_with_head=tied)
        self.layers = nn.CellList([self.make_block(config, setup, index) for index in indices])
        self.relays = nn.CellList([Relay(setup, BALANCE) for _ in indices])
        self.norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.head = self.make_head(setup, config.vocab_size, config.hidden_size, tied)

    def make_block(self, config: Config, setup: Setup, index: int) -> nn.Cell:
        is_sparse = isinstance(config, MoeConfig) and index in config.sparse_layers
        return SparseBlock(config, setup, index) if is_sparse else Block(config, setup, index=index)  # type: ignore[arg-type]

    def decode(
        self, input_ids: Tensor, positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Side]:
        return self.through_layers(self.embedding(input_ids), rows_of(positions, lengths, row_weights, seeds))

    def through_layers(self, hidden: Tensor, rows: Rows) -> tuple[Tensor, Side]:
        side: Side = ()
        for index, relay in enumerate(self.relays):
            results = self.layers[index](hidden, rows, *side)
            hidden, side = results[0], (relay(results[1]),) if len(results) > 1 else ()
        return self.norm(hidden), side

    def beside_layers(self) -> list[nn.Cell]:
        return list(self.relays)


def _routing_figures(config: MoeConfig) -> tuple[Figure, ...]:
    layers = config.sparse_layers
    balance = Figure("load_balancing_loss", config.balance_coefficient, reported_per=len(layers))
    z_loss = [Figure("z_loss", config.moe_z_loss_coeff, reported_per=len(layers))] * (config.moe_z_loss_coeff > 0)
    loads = (
        Figure(load_figure(layer, expert), 0.0, reported_per=config.num_experts_per_tok)
        for layer in layers
        for expert in range(config.num_experts)
    )
    return (balance, *z_loss, *loads) if layers else ()
