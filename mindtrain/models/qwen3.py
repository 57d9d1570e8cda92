"""Qwen3 is the shared decoder with an RMSNorm on each head of q and k."""

from typing import Any, ClassVar

from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.models.decoder.model import CausalLM
from mindtrain.registry import register


@register("config", "Qwen3Config", "qwen3")
class Qwen3Config(DecoderConfig):
    architecture: ClassVar[str] = "Qwen3ForCausalLM"
    other_architectures: ClassVar[tuple[str, ...]] = ("Qwen3RewardModel",)
    hugging_face_type: ClassVar[str] = "qwen3"
    norms_heads: ClassVar[bool] = True
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "qwen3": {"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096},
        "qwen3_moe": {"num_key_value_heads": 4, "sliding_window": 4096},
    }

    @classmethod
    def keys_that_transformers_ignores(cls, published: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        return {"mlp_bias": (False,)}


@register("model")
class Qwen3ForCausalLM(CausalLM[Qwen3Config]):
    pass


@register("model")
class Qwen3RewardModel(Qwen3ForCausalLM):
    fixed_task = "reward"
