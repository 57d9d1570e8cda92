"""DeepSeek-V3: latent attention, experts chosen by biased sigmoid scores within groups, and multi-token prediction."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from mindtrain.config.decoder_dialects import LATENT_SPELLINGS
from mindtrain.config.schema import Count, Index
from mindtrain.layers.latent_attention import LatentSizes
from mindtrain.models.decoder.lookahead import LookaheadConfig, LookaheadLM
from mindtrain.registry import register

_LATENT_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


@register("config", "DeepseekV3Config", "deepseek_v3")
class DeepseekV3Config(LookaheadConfig):
    spellings: ClassVar[dict[str, str]] = LookaheadConfig.spellings | LATENT_SPELLINGS
    architecture: ClassVar[str] = "DeepseekV3ForCausalLM"
    hugging_face_type: ClassVar[str] = "deepseek_v3"
    comes_with_code: ClassVar[bool] = True
    size_keys: ClassVar[tuple[str, ...]] = (*LookaheadConfig.size_keys, *_LATENT_KEYS)
    transformers_keys: ClassVar[tuple[str, ...]] = (
        *LookaheadConfig.transformers_keys,
        *_LATENT_KEYS,
        "rope_interleave",
    )
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "deepseek_v3": {
            "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 3,
            "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
        }
    }  # fmt: skip

    q_lora_rank: Index = 1536
    """The width that the queries are expanded from. With 0 or null, they come straight from the hidden states."""
    kv_lora_rank: Count = 512
    """The width that the keys and values are expanded from."""
    qk_nope_head_dim: Count = 128
    """The channels of each head of q and k that RoPE leaves as they are."""
    qk_rope_head_dim: Count = 64
    """The channels of each head of q and k that RoPE rotates."""
    v_head_dim: Count = 128
    """The width of each head of v."""
    rotary_interleaved: bool = True
    pad_v_heads: bool = False
    """Pads v to the width of q for flash attention, in case the installed CANN refuses a narrower one."""

    @classmethod
    def respell(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return super().respell(values) | ({"q_lora_rank": 0} if values.get("q_lora_rank", 1) in (None, "None") else {})

    @classmethod
    def from_transformers(cls, published: dict[str, Any], written: set[str]) -> dict[str, Any]:
        """Both of these follow from the other sizes."""
        values = super().from_transformers(published, written)
        return {key: value for key, value in values.items() if key not in ("head_dim", "num_key_value_heads")}

    @model_validator(mode="after")
    def _suits_latent_attention(self) -> "DeepseekV3Config":
        if self.num_key_value_heads not in (None, self.num_attention_heads):
            raise ValueError("in latent attention, num_key_value_heads must equal num_attention_heads")
        if self.head_dim or self.use_qk_norm or self.partial_rotary_factor != 1:
            raise ValueError("latent attention has no head_dim, use_qk_norm or partial_rotary_factor")
        if self.v_head_dim > self.attention.head_dim:
            raise ValueError(f"v_head_dim {self.v_head_dim} is above qk_nope_head_dim + qk_rope_head_dim")
        return self

    @property
    def attention(self) -> LatentSizes:
        scaling = self.rope_scaling
        own: dict[str, Any] = {
            "head_dim": self.qk_nope_head_dim + self.qk_rope_head_dim,
            "rotary_dim": self.qk_rope_head_dim,
            "value_dim": self.v_head_dim,
            "pads_values": self.pad_v_heads,
            "score_factor": scaling.magnitude(scaling.mscale_all_dim or 0) ** 2,
        }
        return LatentSizes(**vars(super().attention) | own, q_rank=self.q_lora_rank, kv_rank=self.kv_lora_rank)

    def for_transformers(self) -> dict[str, Any]:
        return super().for_transformers() | {"head_dim": self.qk_rope_head_dim, "q_lora_rank": self.q_lora_rank or None}


@register("model")
class DeepseekV3ForCausalLM(LookaheadLM):
    pass
