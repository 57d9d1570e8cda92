"""A mixture-of-experts decoder that can also learn multi-token prediction, as DeepSeek-V3 and GLM-4.5 did.

Each module is one more sparse block. It joins the last normalised hidden states to the embedding of a later token, and
shares the model's embedding and head.
"""

from typing import Annotated, Any, ClassVar, Literal

from mindspore import Tensor, nn
from pydantic import Field

from mindtrain import limits
from mindtrain.config.decoder_dialects import LOOKAHEAD_SPELLINGS
from mindtrain.config.schema import Index, NonNegative
from mindtrain.layers.lookahead import Join, LookaheadEmbedding, LookaheadLoss
from mindtrain.layers.norm import RMSNorm
from mindtrain.layers.setup import Setup
from mindtrain.models.base import SETTINGS_KEY, Figure
from mindtrain.models.decoder.model import CausalLM, SparseBlock
from mindtrain.models.decoder.moe_config import MoeConfig
from mindtrain.models.decoder.moe_weights import LookaheadWeights
from mindtrain.models.language_model import Rows, Side, rows_of
from mindtrain.parallel.layout import Layout
from mindtrain.rows import RowShape


class LookaheadConfig(MoeConfig):
    """Its defaults are those of the router that these families share."""

    spellings: ClassVar[dict[str, str]] = MoeConfig.spellings | LOOKAHEAD_SPELLINGS
    transformers_keys: ClassVar[tuple[str, ...]] = (
        "attention_bias", "n_routed_experts", "moe_intermediate_size", "n_shared_experts", "first_k_dense_replace",
        "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", "num_nextn_predict_layers",
    )  # fmt: skip
    lacking_keys: ClassVar[dict[str, Any]] = MoeConfig.lacking_keys | {"moe_layer_freq": 1}

    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"
    moe_router_enable_expert_bias: bool = True
    norm_topk_prob: bool = True
    n_shared_experts: NonNegative = 1
    router_aux_loss_coef: NonNegative = 0.0001
    num_nextn_predict_layers: Annotated[Index, Field(le=limits.LAYERS)] = 0
    """The extra layers that each learn to predict one token further ahead. Only a recipe can turn them on."""
    mtp_loss_factor: NonNegative = 0.3
    """The weight of those layers' mean loss."""

    @classmethod
    def from_transformers(cls, published: dict[str, Any], written: set[str]) -> dict[str, Any]:
        """transformers keeps this key but drops the modules, so only a recipe can say that they are wanted."""
        values = super().from_transformers(published, written)
        return {key: value for key, value in values.items() if key != "num_nextn_predict_layers"}

    @property
    def lookahead_layers(self) -> int:
        return self.num_nextn_predict_layers

    def problems(self, layout: Layout, rows: RowShape) -> list[str]:
        found, depth = super().problems(layout, rows), self.lookahead_layers
        if 1 < rows.seq_length <= depth:
            found.append(f"{SETTINGS_KEY}.num_nextn_predict_layers: {depth} looks past a row of {rows.seq_length}.")
        return found


class LookaheadBlock(SparseBlock):
    def __init__(self, config: LookaheadConfig, setup: Setup, index: int) -> None:
        super().__init__(config, setup, index)
        self.token_norm, self.hidden_norm, self.final_norm = (
            RMSNorm(setup, config.hidden_size, config.rms_norm_eps) for _ in range(3)
        )
        self.join = Join(setup, config.hidden_size)

    def construct(self, hidden: Tensor, rows: Rows, embedded: Tensor, *side: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        joined = self.join(self.token_norm(embedded), self.hidden_norm(hidden), rows["seeds"])
        results = self.transform(joined, rows, side)
        return (self.final_norm(results[0]),) + results[1:]


class LookaheadLM(CausalLM[LookaheadConfig]):
    weight_table_class = LookaheadWeights

    def __init__(self, config: LookaheadConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        depths = range(1, 1 + (0 if setup.generation else config.lookahead_layers))
        self.lookaheads, self.own_layers = len(depths), config.num_hidden_layers
        if not depths:
            return
        self.extra_columns = ("labels", "target_weights")  # type: ignore[misc]
        names = ["mtp_loss"] if len(depths) == 1 else [f"mtp_loss_{depth}" for depth in depths]
        self.figures += tuple(Figure(name, config.mtp_loss_factor / len(depths)) for name in names)
        # A pipeline's last stage has one copy of the table, whoever uses it.
        table = self.head.projection.weight if config.tie_word_embeddings else setup.shared(self.embedding.weight)
        for depth in depths:
            self.layers.append(LookaheadBlock(config, setup, self.own_layers + depth - 1))
        self.later_embeddings = nn.CellList([LookaheadEmbedding(setup, table, depth) for depth in depths])
        self.later_losses = nn.CellList([LookaheadLoss(setup, self.head, depth) for depth in depths])

    def decode(  # type: ignore[override]
        self,
        input_ids: Tensor,
        positions: Tensor,
        lengths: Tensor,
        row_weights: Tensor,
        seeds: Tensor,
        *targets: Tensor,
    ) -> tuple[Tensor, Side]:
        rows = rows_of(positions, lengths, row_weights, seeds)
        hidden, side = self.through_layers(self.embedding(input_ids), rows)
        states = (hidden,)
        for depth in range(self.lookaheads):
            embedded = self.later_embeddings[depth](input_ids, positions)
            results = self.layers[self.own_layers + depth](states[-1], rows, embedded, *side)
            states, side = states + results[:1], results[1:]  # type: ignore[assignment]
        for depth in range(self.lookaheads):
            side = (self.later_losses[depth](side[0], states[depth + 1], targets[0], positions, targets[1], seeds),)
        return hidden, side

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        first, layers, last = super().sections()
        return first, layers, [*self.later_embeddings, *self.later_losses, *last] if self.lookaheads else last
