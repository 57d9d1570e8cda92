"""Qwen3 with a mixture of experts for some or all of its MLPs. The balance loss is summed over those layers."""

from mindspore import Tensor, nn

from mindtrain.layers.moe import MixtureOfExperts
from mindtrain.layers.relay import Relay
from mindtrain.layers.router import BALANCE, Tally
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure
from mindtrain.models.decoder.model import Block, CausalLM
from mindtrain.models.qwen3_moe.config import Qwen3MoeConfig
from mindtrain.models.qwen3_moe.weights import Qwen3MoeWeights
from mindtrain.registry import register


class SparseBlock(Block):
    def __init__(self, config: Qwen3MoeConfig, setup: Setup, index: int) -> None:
        routing = config.routing(setup.mesh.layout)
        super().__init__(
            config, setup, MixtureOfExperts(setup, config.hidden_size, config.moe_intermediate_size, routing)
        )
        self.tally = Tally(setup, config.num_experts, config.sparse_layers.index(index), len(config.sparse_layers))

    def construct(  # type: ignore[override]
        self,
        hidden: Tensor,
        positions: Tensor,
        seeds: Tensor,
        lengths: Tensor,
        row_weights: Tensor,
        *earlier_balance: Tensor,
    ) -> tuple[Tensor, Tensor]:
        hidden = self.add(hidden, self.attention(self.attention_norm(hidden), positions, seeds))
        mixed, balance = self.mlp(self.mlp_norm(hidden), lengths, row_weights)
        for earlier in earlier_balance:
            balance = self.tally(earlier, balance)
        return self.add(hidden, mixed), balance


@register("model")
class Qwen3MoeForCausalLM(CausalLM[Qwen3MoeConfig]):
    def __init__(self, config: Qwen3MoeConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.weight_table = Qwen3MoeWeights(config)
        self.is_sparse = tuple(isinstance(layer, SparseBlock) for layer in self.layers)
        self.relays = nn.CellList([Relay(setup, BALANCE) for _ in self.is_sparse])
        self.reports_balance = setup.generation is None

    def make_figures(self, config: Qwen3MoeConfig) -> tuple[Figure, ...]:
        balance = Figure("load_balancing_loss", config.balance_coefficient, reported_per=len(config.sparse_layers))
        loads = (
            Figure(f"expert_load/{layer}/{expert}", 0.0, reported_per=config.num_experts_per_tok)
            for layer in config.sparse_layers
            for expert in range(config.num_experts)
        )
        return super().make_figures(config) + ((balance, *loads) if config.sparse_layers else ())

    def make_block(self, config: Qwen3MoeConfig, setup: Setup, index: int) -> nn.Cell:
        return SparseBlock(config, setup, index) if index in config.sparse_layers else Block(config, setup)

    def decode(
        self, input_ids: Tensor, positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        hidden = self.embedding(input_ids)
        figures: tuple[Tensor, ...] = ()
        for index, layer in enumerate(self.layers):
            if self.is_sparse[index]:
                hidden, balance = layer(hidden, positions, seeds, lengths, row_weights, *figures)
                figures = (balance,) if self.reports_balance else ()
            else:
                hidden = layer(hidden, positions, seeds)
                figures = (self.relays[index](figures[0]),) if len(figures) > 0 else ()
        return self.norm(hidden), figures

    def beside_layers(self) -> list[nn.Cell]:
        return list(self.relays)
