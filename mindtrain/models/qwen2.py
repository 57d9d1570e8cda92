"""Qwen2 and Qwen2.5 are the shared decoder with biases on q, k and v. Qwen2-MoE adds a gated shared expert."""

from typing import Any, ClassVar

from mindtrain.models.decoder.config import WINDOW_KEYS, DecoderConfig
from mindtrain.models.decoder.model import CausalLM
from mindtrain.models.decoder.moe_config import MoeConfig
from mindtrain.registry import register


@register("config", "Qwen2Config", "qwen2")
class Qwen2Config(DecoderConfig):
    architecture: ClassVar[str] = "Qwen2ForCausalLM"
    hugging_face_type: ClassVar[str] = "qwen2"
    transformers_keys: ClassVar[tuple[str, ...]] = WINDOW_KEYS
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
    }

    attention_bias: bool = True
    attn_proj_has_bias: bool | None = False


@register("config", "Qwen2MoeConfig", "qwen2_moe")
class Qwen2MoeConfig(MoeConfig):
    architecture: ClassVar[str] = "Qwen2MoeForCausalLM"
    hugging_face_type: ClassVar[str] = "qwen2_moe"
    transformers_keys: ClassVar[tuple[str, ...]] = (
        "qkv_bias", "num_experts", "moe_intermediate_size", "shared_expert_intermediate_size", "decoder_sparse_step",
        "mlp_only_layers", "norm_topk_prob", "router_aux_loss_coef",
    )  # fmt: skip
    """Its window is left out, because transformers' attention implementations differ on which layers have it."""
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "qwen2_moe": {"num_key_value_heads": 16, "shared_expert_intermediate_size": 5632}
    }

    attention_bias: bool = True
    attn_proj_has_bias: bool | None = False
    use_shared_expert_gating: bool = True


@register("model")
class Qwen2ForCausalLM(CausalLM[Qwen2Config]):
    pass


@register("model")
class Qwen2MoeForCausalLM(CausalLM[Qwen2MoeConfig]):
    pass
