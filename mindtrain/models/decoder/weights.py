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
    "mlp.gate_up": Stored(["mlp.gate_proj.weight", "mlp.up_proj.weight"], axes=(2, 0, 1)),
    "mlp.gate_up_bias": Stored(["mlp.gate_proj.bias", "mlp.up_proj.bias"], axes=(0, 1)),
    "mlp.down": Stored(["mlp.down_proj.weight"]),
    "mlp.down_bias": Stored(["mlp.down_proj.bias"]),
}
# Hugging Face -> (mcore, legacy), where MindFormers keeps the tensor on its own
_UPSTREAM_MODULES = {
    "input_layernorm": ("input_layernorm", "attention_norm"),
    "post_attention_layernorm": ("pre_mlp_layernorm", "ffn_norm"),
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
_EXPORTED_KEYS = {
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps",
    "rope_theta", "attention_bias", "attention_dropout", "mlp_bias", "tie_word_embeddings", "initializer_range",
}  # fmt: skip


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

    def upstream_parts(self, hugging_face_name: str) -> list[Part]:
        for name, *upstream in _OUTSIDE_LAYERS.values():
            if name == hugging_face_name:
                return [Part(each) for each in upstream]
        _, _, layer, *module, kind = hugging_face_name.split(".")
        return self.parts_in_a_layer(layer, ".".join(module), kind)

    def parts_in_a_layer(self, layer: str, module: str, kind: str) -> list[Part]:
        config = self.config
        mcore, legacy = f"decoder.layers.{layer}", f"model.layers.{layer}"
        parts = [Part(f"{root}.{name}.{kind}") for root, name in zip((mcore, legacy), _UPSTREAM_MODULES[module])]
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
        config, scaling, is_qwen3 = self.config, self.config.rope_scaling, self.config.norms_heads
        has_mlp_biases = config.mlp_bias and len(config.sparse_layers) < config.num_hidden_layers
        settings = config.model_dump(include=_EXPORTED_KEYS) | {
            "architectures": [config.architecture],
            "model_type": config.hugging_face_type,
            "hidden_act": "silu",
            "mlp_bias": has_mlp_biases,
            "num_key_value_heads": config.attention.kv_heads,
            "head_dim": config.attention.head_dim,
            "rope_scaling": None if scaling.rope_type == "default" else scaling.for_transformers(),
            "use_sliding_window": config.window is not None,
            "sliding_window": config.window,
        }
        if scaling.longest_exact:
            settings["max_position_embeddings"] = scaling.longest_exact
        lacking = {
            "mlp_bias: transformers' Qwen3 has no MLP biases, and would leave them out.": has_mlp_biases and is_qwen3,
            "sliding_window: transformers' Llama has no window, and would differ on longer texts.": (
                config.window and not is_qwen3
            ),
        }
        return Export(settings, inexpressible=[reason for reason, applies in lacking.items() if applies])
