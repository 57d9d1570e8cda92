"""Bloom: a norm straight after the embedding, ALiBi in place of positions, and a tied head."""

from mindspore import Tensor, nn

from mindtrain.layers.dropout import Reseed
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.norm import LayerNorm
from mindtrain.layers.setup import Setup
from mindtrain.models.bloom.config import BloomConfig
from mindtrain.models.bloom.weights import BloomWeights
from mindtrain.models.gpt.block import GptBlock
from mindtrain.models.language_model import LanguageModel, Side, rows_of
from mindtrain.registry import register


@register("model", "BloomForCausalLM", "BloomLMHeadModel")
class BloomForCausalLM(LanguageModel):
    def __init__(self, config: BloomConfig, setup: Setup) -> None:
        super().__init__()
        self.weight_table = BloomWeights(config)
        size, attention = config.hidden_size, config.attention(alibi=True, dropout=config.attention_dropout_rate)
        self.embedding = Embedding(setup, config.vocab_size, size)
        self.embedding_norm = LayerNorm(setup, size, config.layer_norm_epsilon)
        rate, indices = config.hidden_dropout_rate, range(config.num_hidden_layers)
        self.layers = nn.CellList([GptBlock(config, setup.for_reseeded_layer(), attention, rate) for _ in indices])
        self.reseeds = nn.CellList([Reseed(setup, index, rate + attention.dropout > 0) for index in indices])
        self.norm = LayerNorm(setup, size, config.layer_norm_epsilon)
        self.head = self.make_head(setup, config.vocab_size, size, tied=True)

    def decode(
        self, input_ids: Tensor, positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Side]:
        hidden = self.embedding_norm(self.embedding(input_ids))
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, rows_of(positions, lengths, row_weights, self.reseeds[index](seeds)))[0]
        return self.norm(hidden), ()

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        return [self.embedding, self.embedding_norm], list(self.layers), [self.norm, self.head]

    def beside_layers(self) -> list[nn.Cell]:
        return list(self.reseeds)


@register("model")
class BloomRewardModel(BloomForCausalLM):
    fixed_task = "reward"
