"""GLM-4 rotates half of each head, in neighbouring pairs. transformers calls it `glm`, or `glm4` with sandwich norms.

GLM-4.5, which is `glm4_moe`, rotates its half as Llama does, and has DeepSeek-V3's experts.
"""

from dataclasses import replace
from typing import Any, ClassVar

from mindtrain.config.decoder_dialects import from_chatglm
from mindtrain.config.schema import Count, Fraction, Index, Positive
from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.models.decoder.lookahead import LookaheadConfig, LookaheadLM
from mindtrain.models.decoder.model import CausalLM
from mindtrain.models.decoder.weights import DecoderWeights
from mindtrain.models.weight_table import Export, Part
from mindtrain.registry import register

_OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": ("embedding.word_embeddings.weight", "embedding.embedding_weight"),
    "model.norm.weight": ("encoder.final_layernorm.weight",),
    "lm_head.weight": ("output_layer.weight",),
}
# Hugging Face -> ChatGLM's own, or MindFormers' where ChatGLM has the tensor only fused
_CHATGLM_MODULES = {
    "self_attn.q_proj": "self_attention.wq",
    "self_attn.k_proj": "self_attention.wk",
    "self_attn.v_proj": "self_attention.wv",
    "self_attn.o_proj": "self_attention.dense",
    "mlp.gate_proj": "mlp.dense_left",
    "mlp.up_proj": "mlp.dense_right",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}
_CHATGLM_CONSTANTS = {
    "rmsnorm": True, "post_layer_norm": True, "apply_residual_connection_post_layernorm": False,
    "add_bias_linear": False, "pre_seq_len": None, "quantization_bit": 0,
}  # fmt: skip


@register("config", "GlmConfig", "glm", "ChatGLM2Config", "chatglm")
class GlmConfig(DecoderConfig):
    architecture: ClassVar[str] = "GlmForCausalLM"
    other_architectures: ClassVar[tuple[str, ...]] = (
        "ChatGLM2ForConditionalGeneration",
        "ChatGLMModel",
        "ChatGLMForConditionalGeneration",
        "ChatGLMForSequenceClassification",
    )
    hugging_face_type: ClassVar[str] = "glm"
    comes_with_code: ClassVar[bool] = True
    lacking_keys: ClassVar[dict[str, Any]] = DecoderConfig.lacking_keys | _CHATGLM_CONSTANTS
    transformers_keys: ClassVar[tuple[str, ...]] = ("attention_bias", "partial_rotary_factor")
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        name: {"num_key_value_heads": 2} for name in ("glm", "glm4")
    }

    head_dim: Count | None = 128
    rms_norm_eps: Positive = 1.5625e-7
    partial_rotary_factor: Fraction = 0.5
    rotary_interleaved: bool = True
    attention_bias: bool = True
    attn_proj_has_bias: bool | None = False

    @classmethod
    def from_recipe(cls, written: dict[str, Any], published: dict[str, Any]) -> dict[str, Any]:
        return super().from_recipe(from_chatglm(written), published)

    @classmethod
    def from_transformers(cls, published: dict[str, Any], written: set[str]) -> dict[str, Any]:
        """In ChatGLM's own folders, seq_length is the longest text that the model takes, and not a row's length."""
        values = super().from_transformers(from_chatglm(published), written)
        return {"max_position_embeddings": values.pop("seq_length", None)} | values


@register("config", "Glm4Config", "glm4")
class Glm4Config(GlmConfig):
    architecture: ClassVar[str] = "Glm4ForCausalLM"
    other_architectures: ClassVar[tuple[str, ...]] = ()
    hugging_face_type: ClassVar[str] = "glm4"
    comes_with_code: ClassVar[bool] = False

    sandwich_norm: bool = True


@register("config", "Glm4MoeConfig", "glm4_moe")
class Glm4MoeConfig(LookaheadConfig):
    architecture: ClassVar[str] = "Glm4MoeForCausalLM"
    hugging_face_type: ClassVar[str] = "glm4_moe"
    transformers_keys: ClassVar[tuple[str, ...]] = (
        *LookaheadConfig.transformers_keys,
        "partial_rotary_factor",
        "use_qk_norm",
    )
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "glm4_moe": {
            "num_key_value_heads": 8,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1408,
        }
    }

    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Fraction = 0.5
    attn_proj_has_bias: bool | None = False
    first_k_dense_replace: Index = 1


class GlmWeights(DecoderWeights[GlmConfig]):
    """Folders hold gate and up as one tensor. ChatGLM's own, and MindFormers' files, hold q, k and v as one too."""

    def upstream_parts(self, hugging_face_name: str) -> list[Part]:
        own = [Part(f"transformer.{name}") for name in _OUTSIDE_LAYERS.get(hugging_face_name, ())]
        return [*super().upstream_parts(hugging_face_name), *own]

    def parts_in_a_layer(self, layer: str, module: str, kind: str) -> list[Part]:
        config, sizes, chatglm = self.config, self.config.attention, f"transformer.encoder.layers.{layer}"
        q_size, kv_size, width = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim, config.intermediate_size
        qkv = {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
        gate_up = {"mlp.gate_proj": width, "mlp.up_proj": width}
        parts = []
        for name, members in (
            (f"model.layers.{layer}.mlp.gate_up_proj", gate_up),
            (f"{chatglm}.mlp.dense_h_to_4h", gate_up),
            (f"{chatglm}.self_attention.query_key_value", qkv),
        ):
            if module in members:
                start = sum(list(members.values())[: list(members).index(module)])
                shape = (sum(members.values()), *[config.hidden_size] * (kind == "weight"))
                parts.append(Part(f"{name}.{kind}", shape, range(start, start + members[module])))
        alone = Part(f"{chatglm}.{_CHATGLM_MODULES.get(module, module)}.{kind}")
        return [*parts, alone, *super().parts_in_a_layer(layer, module, kind)]

    def export(self) -> Export:
        mlps = [f"model.layers.{layer}.mlp" for layer in range(self.config.num_hidden_layers)]
        joined = {f"{mlp}.gate_up_proj.weight": [f"{mlp}.gate_proj.weight", f"{mlp}.up_proj.weight"] for mlp in mlps}
        return replace(super().export(), concatenated=joined)


@register("model", "GlmForCausalLM", "ChatGLM2ForConditionalGeneration")
class GlmForCausalLM(CausalLM[GlmConfig]):
    weight_table_class = GlmWeights


@register("model")
class Glm4ForCausalLM(GlmForCausalLM):
    pass


@register("model")
class Glm4MoeForCausalLM(LookaheadLM):
    pass
