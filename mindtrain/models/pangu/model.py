"""PanGu-alpha: GPT-2 whose last layer takes its queries from a table of positions, not from the text."""

from mindspore import Tensor, nn

from mindtrain.layers.dropout import Dropout, Reseed
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.norm import Add, LayerNorm
from mindtrain.layers.setup import Setup
from mindtrain.models.gpt.block import GptBlock
from mindtrain.models.language_model import LanguageModel, Rows, Side, rows_of
from mindtrain.models.pangu.attention import PanguAttention
from mindtrain.models.pangu.config import PANGUALPHAConfig
from mindtrain.models.pangu.weights import PanguWeights
from mindtrain.registry import register


class PanguBlock(GptBlock):
    attention_class = PanguAttention


class TopQueryBlock(PanguBlock):
    def construct(self, hidden: Tensor, rows: Rows, queries: Tensor, *side: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (self.transform(hidden, rows, queries),) + side


@register("model", "PanguAlphaForCausalLM", "PanguAlphaHeadModel")
class PanguAlphaForCausalLM(LanguageModel):
    def __init__(self, config: PANGUALPHAConfig, setup: Setup) -> None:
        super().__init__()
        self.weight_table = PanguWeights(config)
        size, rate, count = config.hidden_size, config.dropout_rate, config.num_hidden_layers
        self.has_top_query, self.norms_last = config.use_top_query_attention, config.final_norm == "after_top_query"
        self.plain_layers = count - self.has_top_query
        self.embedding = Embedding(setup, config.vocab_size, size)
        self.position_embedding = Embedding(setup, config.positions, size, always_whole=True)
        self.add, self.dropout = Add(setup), Dropout(setup, size, rate)
        kinds = [PanguBlock] * self.plain_layers + [TopQueryBlock] * self.has_top_query
        self.layers = nn.CellList(
            [
                kind(config, setup.for_reseeded_layer(), config.attention_of(index), rate)
                for index, kind in enumerate(kinds)
            ]
        )
        self.reseeds = nn.CellList([Reseed(setup, index, rate > 0) for index in range(count)])
        if self.has_top_query:
            self.query_embedding = Embedding(setup, config.positions, size, always_whole=True)
        self.norm = LayerNorm(setup, size, config.layer_norm_epsilon)
        self.head = self.make_head(setup, config.vocab_size, size, tied=True)

    def decode(
        self, input_ids: Tensor, positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Side]:
        hidden = self.dropout(self.add(self.embedding(input_ids), self.position_embedding(positions)), seeds)
        for index in range(self.plain_layers):
            rows = rows_of(positions, lengths, row_weights, self.reseeds[index](seeds))
            hidden = self.layers[index](hidden, rows)[0]
        if not self.has_top_query:
            return self.norm(hidden), ()
        top, queries = self.layers[self.plain_layers], self.query_embedding(positions)
        rows = rows_of(positions, lengths, row_weights, self.reseeds[self.plain_layers](seeds))
        hidden = top(hidden if self.norms_last else self.norm(hidden), rows, queries)[0]
        return self.norm(hidden) if self.norms_last else hidden, ()

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        first = [self.embedding, self.position_embedding, self.add, self.dropout]
        return first, list(self.layers), [*([self.query_embedding] if self.has_top_query else []), self.norm, self.head]

    def beside_layers(self) -> list[nn.Cell]:
        return list(self.reseeds)
