"""One pre-norm block. With `post_layernorm_residual` the norms stay in front, but each residual is taken after one."""

from mindspore import Tensor

from mindtrain.layers.attention import AttentionSizes, SelfAttention
from mindtrain.layers.base import Layer
from mindtrain.layers.dropout import Dropout
from mindtrain.layers.mlp import MLP
from mindtrain.layers.norm import Add, LayerNorm
from mindtrain.layers.setup import Setup
from mindtrain.models.gpt.config import GptConfig
from mindtrain.models.language_model import Rows


class GptBlock(Layer):
    attention_class: type[SelfAttention] = SelfAttention

    def __init__(self, config: GptConfig, setup: Setup, attention: AttentionSizes, dropout: float) -> None:
        super().__init__()
        size, self.adds_to_normed = config.hidden_size, config.post_layernorm_residual
        self.attention_norm = LayerNorm(setup, size, config.layer_norm_epsilon)
        self.attention = self.attention_class(setup, attention)
        self.attention_dropout = Dropout(setup, size, dropout)
        self.mlp_norm = LayerNorm(setup, size, config.layer_norm_epsilon)
        self.mlp = MLP(setup, size, config.width, config.gelu, attention.out_std)
        self.mlp_dropout = Dropout(setup, size, dropout)
        self.add = Add(setup)

    def construct(self, hidden: Tensor, rows: Rows, *side: Tensor) -> tuple[Tensor, ...]:
        return (self.transform(hidden, rows),) + side

    def transform(self, hidden: Tensor, rows: Rows, *for_attention: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        attended = self.attention(normed, rows["positions"], rows["seeds"], rows["lengths"], *for_attention)
        hidden = self.add(normed if self.adds_to_normed else hidden, self.attention_dropout(attended, rows["seeds"]))
        normed = self.mlp_norm(hidden)
        mixed = self.mlp_dropout(self.mlp(normed, rows["seeds"]), rows["seeds"])
        return self.add(normed if self.adds_to_normed else hidden, mixed)
