"""The decoder's weights under their Hugging Face names, and under those of both MindFormers model stacks."""

from typing import Generic, TypeVar

import numpy as np

from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.models.weight_table import Export, Part, Stored, WeightTable

Config = TypeVar("Config", bound=DecoderConfig)

# Ours -> (Hugging Face, MindFormers "mcore", MindFormers legacy)
_OUTSIDE_LAYERS = {
    "embedding.weight": (
        "model.embed_tokens.weight",
        "embedding.word_embeddings.weight",
        "model.tok_embeddings.embedding_weight",
    ),
    "norm.weight": ("model.norm.weight", "decoder.final_layernorm.weight", "model.norm_out.weight"),
    "head.weight": ("lm_head.weight", "output_layer.weight", "lm_head.weight"),
}
_IN_A_LAYER = {
    "attention_norm.weight": Stored(["input_layernorm.weight"]),
    "mlp_norm.weight": Stored(["post_attention_layernorm.weight"]),
    "attention.q": Stored(["self_attn.q_proj.weight"]),
    "attention.k": Stored(["self_attn.k_proj.weight"]),
    "attention.v": Stored(["self_attn.v_proj.weight"]),
    "attention.out": Stored(["self_attn.o_proj.weight"]),
    "attention.q_bias": Stored(["self_attn.q_proj.bias"]),
    "attention.k_bias": Stored(["self_attn.k_proj.bias"]),
    "attention.v_bias": Stored(["self_attn.v_proj.bias"]),
    "attention.out_bias": Stored(["self_attn.o_proj.bias"]),
    "attention.q_norm": Stored(["self_attn.q_norm.weight"]),
    "attention.k_norm": Stored(["self_attn.k_norm.weight"]),
    "attention.q_down": Stored(["self_attn.q_a_proj.weight"]),
    "attention.q_down_bias": Stored(["self_attn.q_a_proj.bias"]),
    "attention.q_latent_norm": Stored(["self_attn.q_a_layernorm.weight"]),
    "attention.q_up": Stored(["self_attn.q_b_proj.weight"]),
    "attention.kv_down": Stored(["self_attn.kv_a_proj_with_mqa.weight"]),
    "attention.kv_down_bias": Stored(["self_attn.kv_a_proj_with_mqa.bias"]),
    "attention.kv_latent_norm": Stored(["self_attn.kv_a_layernorm.weight"]),
    "attention.kv_up": Stored(["self_attn.kv_b_proj.weight"]),
    "after_attention.norm.weight": Stored(["post_self_attn_layernorm.weight"]),
    "after_mlp.norm.weight": Stored(["post_mlp_layernorm.weight"]),
    "mlp.gate_up": Stored(["mlp.gate_proj.weight", "mlp.up_proj.weight"], axes=(2, 0, 1)),
    "mlp.gate_up_bias": Stored(["mlp.gate_proj.bias", "mlp.up_proj.bias"], axes=(0, 1)),
    "mlp.down": Stored(["mlp.down_proj.weight"]),
    "mlp.down_bias": Stored(["mlp.down_proj.bias"]),
}
# Hugging Face -> (mcore, legacy), where MindFormers keeps the tensor on its own
_UPSTREAM_MODULES: dict[str, tuple[str, ...]] = {
    "input_layernorm": ("input_layernorm", "attention_norm"),
    "post_attention_layernorm": ("pre_mlp_layernorm", "ffn_norm"),
    "post_self_attn_layernorm": ("post_self_attn_layernorm",),
    "post_mlp_layernorm": ("post_mlp_layernorm",),
    "self_attn.q_proj": ("self_attention.linear_q", "attention.wq"),
    "self_attn.k_proj": ("self_attention.linear_k", "attention.wk"),
    "self_attn.v_proj": ("self_attention.linear_v", "attention.wv"),
    "self_attn.o_proj": ("self_attention.linear_proj", "attention.wo"),
    "self_attn.q_norm": ("self_attention.q_layernorm", "attention.q_norm"),
    "self_attn.k_norm": ("self_attention.k_layernorm", "attention.k_norm"),
    "mlp.gate_proj": ("mlp.gating", "feed_forward.w1"),
    "mlp.up_proj": ("mlp.hidden", "feed_forward.w3"),
    "mlp.down_proj": ("mlp.linear_fc2", "feed_forward.w2"),
}
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
_COMMON_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "rms_norm_eps", "rope_theta", "rope_scaling", "attention_dropout", "tie_word_embeddings",
    "initializer_range",
)  # fmt: skip


class DecoderWeights(WeightTable, Generic[Config]):
    head_names = _OUTSIDE_LAYERS["head.weight"]
    can_untie_head = True

    def __init__(self, config: Config) -> None:
        self.config = config
        self.in_a_layer = dict(_IN_A_LAYER)

    def stored_as(self, name: str) -> Stored:
        if name in _OUTSIDE_LAYERS:
            return Stored([_OUTSIDE_LAYERS[name][0]])
        _, layer, member = name.split(".", 2)
        stored = self.in_a_layer[member]
        return Stored([f"model.layers.{layer}.{tail}" for tail in stored.names], stored.axes)

    def upstream_name(self, hugging_face_name: str) -> str | None:
        """Return the name in MindFormers' LlamaForCausalLM, which also runs Qwen2 and Mistral."""
        for name, _, legacy in _OUTSIDE_LAYERS.values():
            if name == hugging_face_name:
                return legacy
        _, _, layer, *module, kind = hugging_face_name.split(".")
        legacy_names = _UPSTREAM_MODULES.get(".".join(module), ())[1:]
        is_llama = not (self.config.use_qk_norm or self.config.rotary_interleaved)
        return f"model.layers.{layer}.{legacy_names[0]}.{kind}" if legacy_names and is_llama else None

    def upstream_parts(self, hugging_face_name: str) -> list[Part]:
        for name, *upstream in _OUTSIDE_LAYERS.values():
            if name == hugging_face_name:
                return [Part(each) for each in upstream]
        _, _, layer, *module, kind = hugging_face_name.split(".")
        return self.parts_in_a_layer(layer, ".".join(module), kind)

    def parts_in_a_layer(self, layer: str, module: str, kind: str) -> list[Part]:
        config = self.config
        mcore, legacy, upstream = f"decoder.layers.{layer}", f"model.layers.{layer}", _UPSTREAM_MODULES.get(module, ())
        parts = [Part(f"{root}.{name}.{kind}") for root, name in zip((mcore, legacy), upstream)]
        columns = (config.hidden_size,) if kind == "weight" else ()

        def fused(name: str, widths: list[int], groups: int, member: int) -> Part:
            """Rows come in `groups` equal runs, and each run has `widths[i]` rows of member i."""
            rows = np.flatnonzero(np.tile(np.repeat(range(len(widths)), widths), groups) == member)
            return Part(f"{name}.{kind}", (sum(widths) * groups, *columns), rows)

        if module in _QKV:
            sizes = config.attention
            widths = [sizes.heads * sizes.head_dim, *[sizes.kv_heads * sizes.head_dim] * 2]
            mcore_groups = 1 if config.use_contiguous_weight_layout_attention else sizes.kv_heads
            for name, groups in (
                (f"{mcore}.self_attention.linear_qkv", mcore_groups),
                (f"{legacy}.attention.w_qkv", sizes.kv_heads),
            ):
                parts.append(fused(name, [width // groups for width in widths], groups, _QKV.index(module)))
        elif module in _GATE_UP:
            width = config.intermediate_size
            mcore_groups = width if config.use_interleaved_weight_layout_mlp else 1
            for name, groups in (
                (f"{mcore}.mlp.linear_fc1", mcore_groups),
                (f"{legacy}.feed_forward.w_gate_hidden", width),
            ):
                parts.append(fused(name, [width // groups] * 2, groups, _GATE_UP.index(module)))
        return parts

    def export(self) -> Export:
        config, values = self.config, self.config.for_transformers()
        ours = {key: config.spellings.get(key, key) for key in (*_COMMON_KEYS, *config.transformers_keys)}
        settings = {key: values[own] for key, own in ours.items()}
        settings |= {
            "architectures": [config.architecture],
            "model_type": config.hugging_face_type,
            "hidden_act": "silu",
        }
        if longest := config.rope_scaling.longest_exact:
            settings["max_position_embeddings"] = longest
        read = {own: values[own] for own in ours.values() if own in config.optional_keys}
        meant, built = config.structure(), config.model_copy(update=config.fixed_in_transformers() | read).structure()
        inexpressible = [
            f"{key}: it is {meant[key]}, but transformers' {config.architecture} would take {built.get(key)}."
            for key in meant
            if meant[key] != built.get(key)
        ]
        return Export(settings, inexpressible=inexpressible)
