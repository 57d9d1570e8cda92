"""Qwen3 is the shared decoder with an RMSNorm on each head of q and k."""

from typing import Any, ClassVar

from mindtrain.models.decoder.config import WINDOW_KEYS, DecoderConfig
from mindtrain.models.decoder.model import CausalLM
from mindtrain.registry import register


@register("config", "Qwen3Config", "qwen3")
class Qwen3Config(DecoderConfig):
    architecture: ClassVar[str] = "Qwen3ForCausalLM"
    other_architectures: ClassVar[tuple[str, ...]] = ("Qwen3RewardModel",)
    hugging_face_type: ClassVar[str] = "qwen3"
    transformers_keys: ClassVar[tuple[str, ...]] = ("attention_bias", *WINDOW_KEYS)
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "qwen3": {"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28},
        "qwen3_moe": {"num_key_value_heads": 4, "sliding_window": 4096},
    }

    use_qk_norm: bool = True


@register("model")
class Qwen3ForCausalLM(CausalLM[Qwen3Config]):
    pass


@register("model")
class Qwen3RewardModel(Qwen3ForCausalLM):
    fixed_task = "reward"
