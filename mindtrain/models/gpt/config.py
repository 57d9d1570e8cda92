"""The settings that Bloom and PanGu-alpha share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from mindtrain.config.schema import Count, Fraction, Positive
from mindtrain.kernels.gelu import GeluForm
from mindtrain.layers.attention import AttentionSizes
from mindtrain.models.base import ModelConfig
from mindtrain.parallel.layout import Layout
from mindtrain.rows import RowShape

DropoutRate = Annotated[Fraction, Field(lt=1)]


class GptConfig(ModelConfig):
    spellings: ClassVar[dict[str, str]] = ModelConfig.spellings | {
        "num_heads": "num_attention_heads",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
    }
    dropout_keys: ClassVar[tuple[str, ...]]
    size_keys: ClassVar[tuple[str, ...]] = (*ModelConfig.size_keys, "expand_ratio")
    lacking_keys: ClassVar[dict[str, Any]] = ModelConfig.lacking_keys | {"tie_word_embeddings": True}

    hidden_size: Count
    """The width of the hidden states."""
    num_attention_heads: Count
    """The number of attention heads."""
    expand_ratio: Count = 4
    """The MLP's width, as a multiple of `hidden_size`."""
    hidden_act: Literal["gelu", "gelu_new", "fast_gelu", "quick_gelu"] = "gelu"
    """The MLP's activation. `gelu` and `gelu_new` are GELU's tanh form, and the other two its sigmoid form."""
    layer_norm_epsilon: Positive = 1e-5
    """The epsilon of every LayerNorm."""
    post_layernorm_residual: bool = False
    """Takes each residual from the norm's output, and not from its input."""

    @model_validator(mode="after")
    def _heads_divide(self) -> "GptConfig":
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"num_heads {self.num_attention_heads} does not divide the hidden size {self.hidden_size}")
        return self

    @property
    def gelu(self) -> GeluForm:
        return "fast" if self.hidden_act in ("fast_gelu", "quick_gelu") else "tanh"

    @property
    def width(self) -> int:
        return self.expand_ratio * self.hidden_size

    @property
    def attention_sizes(self) -> dict[str, Any]:
        """The arguments of `AttentionSizes` that all such models share."""
        size, heads = self.hidden_size, self.num_attention_heads
        return {"hidden_size": size, "heads": heads, "kv_heads": heads, "head_dim": size // heads, "bias": True}

    def attention(self, **particulars: Any) -> AttentionSizes:
        return AttentionSizes(**self.attention_sizes, **particulars)

    def maths_beyond_shapes(self) -> dict[str, Any]:
        keys = {"num_attention_heads", "layer_norm_epsilon", "post_layernorm_residual"}
        return self.model_dump(include=keys) | {"hidden_act": "fast_gelu" if self.gelu == "fast" else "gelu"}

    def changes_for_verifying(self, layout: Layout) -> dict[str, Any]:
        return {key: 0.0 for key in self.dropout_keys if getattr(self, key)}

    def changes_from(self, pretrained: ModelConfig) -> list[str]:
        assert isinstance(pretrained, GptConfig)
        if self.gelu == pretrained.gelu:
            return []
        return [
            f"hidden_act is {self.hidden_act}, but the pretrained weights were trained with {pretrained.hidden_act}."
        ]

    def problems(self, layout: Layout, rows: RowShape) -> list[str]:
        heads = self.num_attention_heads
        return layout.indivisible({"num_heads": heads}, heads, has_experts=False)
