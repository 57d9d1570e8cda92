"""Bloom's weights under their Hugging Face and MindFormers names. Either may lack the leading `transformer.`."""

from dataclasses import replace

import numpy as np

from mindtrain.models.bloom.config import BloomConfig
from mindtrain.models.gpt.weights import NORM_WEIGHTS, QKV, joined_qkv, module_and_kind, upstream_part
from mindtrain.models.weight_table import Export, Part, Stored, WeightTable

_ROOT = "transformer."
# Ours -> (Hugging Face, MindFormers)
_OUTSIDE_LAYERS = {"embedding.weight": ("word_embeddings.weight", "embedding.word_embedding.embedding_table")} | {
    f"{ours}.{kind}": (f"{theirs}.{kind}", f"{upstream}.{upstream_kind}")
    for ours, theirs, upstream in (
        ("embedding_norm", "word_embeddings_layernorm", "embedding.norm"),
        ("norm", "ln_f", "ln_f"),
    )
    for kind, upstream_kind in NORM_WEIGHTS.items()
}
_MODULES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention.out": "self_attention.dense",
    "mlp.up": "mlp.dense_h_to_4h",
    "mlp.down": "mlp.dense_4h_to_h",
    # These three are only ever parts of the fused tensor.
    **{f"attention.{letter}": f"self_attention.query_key_value[{letter}]" for letter in QKV},
}
_FUSED = "h.{}.self_attention.query_key_value.{}"


class BloomWeights(WeightTable):
    def __init__(self, config: BloomConfig) -> None:
        self.config = config
        self._ours: dict[str, str] = {}

    def stored_as(self, name: str) -> Stored:
        if name in _OUTSIDE_LAYERS:
            theirs = _OUTSIDE_LAYERS[name][0]
        else:
            _, layer, member = name.split(".", 2)
            module, kind = module_and_kind(member)
            theirs = f"h.{layer}.{_MODULES[module]}.{kind}"
        self._ours[_ROOT + theirs] = name
        return Stored([_ROOT + theirs])

    def upstream_parts(self, hugging_face_name: str) -> list[Part]:
        name, own = self._ours[hugging_face_name], Part(hugging_face_name.removeprefix(_ROOT))
        if name in _OUTSIDE_LAYERS:
            parts = [own, Part(_OUTSIDE_LAYERS[name][1])]
        else:
            _, layer, member = name.split(".", 2)
            parts = [self._in_fused(layer, member) or own, upstream_part(self.config, f"blocks.{layer}", member, True)]
        return [replace(part, name=root + part.name) for part in parts for root in ("", _ROOT)]

    def _in_fused(self, layer: str, member: str) -> Part | None:
        """transformers keeps each head's q, k and v together."""
        (module, kind), size = module_and_kind(member), self.config.hidden_size
        if (letter := module.removeprefix("attention.")) not in QKV:
            return None
        rows = np.arange(3 * size).reshape(self.config.num_attention_heads, 3, -1)[:, QKV.index(letter)].reshape(-1)
        return Part(_FUSED.format(layer, kind), (3 * size, size) if kind == "weight" else (3 * size,), rows)

    def export(self) -> Export:
        config = self.config
        settings = config.model_dump(include={"vocab_size", "hidden_size", "layer_norm_epsilon", "initializer_range"})
        settings |= {
            "architectures": ["BloomForCausalLM"],
            "model_type": "bloom",
            "n_layer": config.num_hidden_layers,
            "n_head": config.num_attention_heads,
            "hidden_dropout": config.hidden_dropout_rate,
            "attention_dropout": config.attention_dropout_rate,
            "apply_residual_connection_post_layernorm": config.post_layernorm_residual,
            # transformers ignores these two. They record what an approximate export was trained with.
            "hidden_act": config.hidden_act,
            "expand_ratio": config.expand_ratio,
        }
        lacking = {
            "hidden_act: transformers' Bloom has no fast_gelu, and would use the tanh GELU.": config.gelu == "fast",
            "expand_ratio: transformers' Bloom always has 4, and could not load this one.": config.expand_ratio != 4,
        }
        return Export(
            settings,
            inexpressible=[reason for reason, applies in lacking.items() if applies],
            joined=joined_qkv(config, _ROOT + _FUSED, config.num_attention_heads, transposed=False),
        )
