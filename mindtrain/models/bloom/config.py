"""Bloom's settings under MindFormers' names, with those of a Hugging Face config.json as other spellings."""

from typing import Any, ClassVar

from mindtrain.models.gpt.config import DropoutRate, GptConfig
from mindtrain.registry import register


@register("config", "BloomConfig", "bloom")
class BloomConfig(GptConfig):
    spellings: ClassVar[dict[str, str]] = GptConfig.spellings | {
        "n_embed": "hidden_size",
        "hidden_dropout": "hidden_dropout_rate",
        "attention_dropout": "attention_dropout_rate",
        "apply_residual_connection_post_layernorm": "post_layernorm_residual",
    }
    architecture: ClassVar[str] = "BloomForCausalLM"
    other_architectures: ClassVar[tuple[str, ...]] = ("BloomRewardModel", "BloomLMHeadModel")
    dropout_keys: ClassVar[tuple[str, ...]] = ("hidden_dropout_rate", "attention_dropout_rate")

    hidden_dropout_rate: DropoutRate = 0.0
    """The dropout rate on the results of attention and of the MLP."""
    attention_dropout_rate: DropoutRate = 0.0
    """The dropout rate on attention's probabilities."""

    @classmethod
    def from_transformers(cls, published: dict[str, Any], written: set[str]) -> dict[str, Any]:
        if published.get("slow_but_exact") and published.get("pretraining_tp", 1) != 1:
            raise ValueError("slow_but_exact makes transformers leave out two biases of each layer. Set it to false")
        return published

    @classmethod
    def keys_that_transformers_ignores(cls, published: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        return {"hidden_act": ("gelu", "gelu_new")}
