"""PanGu-alpha's weights under GPT-2's Hugging Face names, and under those of ModelZoo and MindFormers."""

from dataclasses import replace

import numpy as np

from mindtrain.models.gpt.weights import QKV, joined_qkv, module_and_kind, upstream_part
from mindtrain.models.pangu.config import PANGUALPHAConfig
from mindtrain.models.weight_table import Export, Part, Stored, WeightTable

_ROOT, _UPSTREAM_ROOT = "transformer.", "backbone."
# Ours -> (Hugging Face, upstream)
_OUTSIDE_LAYERS = {
    "embedding.weight": ("wte.weight", "word_embedding.embedding_table"),
    "position_embedding.weight": ("wpe.weight", "position_embedding.embedding_table"),
    "query_embedding.weight": ("top_query_embedding.weight", "top_query_embedding.embedding_table"),
    "norm.weight": ("ln_f.weight", "layernorm.gamma"),
    "norm.bias": ("ln_f.bias", "layernorm.beta"),
}
# GPT-2 keeps these three matrices as [in, out], just as upstream does.
_IN_OUT = {"attention.out": "attn.c_proj", "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}
_MODULES = {
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
    **_IN_OUT,
    **{f"attention.{letter}": f"attn.c_attn[{letter}]" for letter in QKV},  # only ever parts of the fused tensor
}
_FUSED = "h.{}.attn.c_attn.{}"


class PanguWeights(WeightTable):
    def __init__(self, config: PANGUALPHAConfig) -> None:
        self.config = config
        self._ours: dict[str, str] = {}

    def stored_as(self, name: str) -> Stored:
        if name in _OUTSIDE_LAYERS:
            stored = Stored([_ROOT + _OUTSIDE_LAYERS[name][0]])
        else:
            _, layer, member = name.split(".", 2)
            module, kind = module_and_kind(member)
            stored = Stored([f"{_ROOT}h.{layer}.{_MODULES[module]}.{kind}"], (1, 0) if member in _IN_OUT else None)
        self._ours[stored.names[0]] = name
        return stored

    def upstream_parts(self, hugging_face_name: str) -> list[Part]:
        config, name = self.config, self._ours[hugging_face_name]
        own = Part(hugging_face_name.removeprefix(_ROOT))
        if name in _OUTSIDE_LAYERS:
            return [own, *(Part(_UPSTREAM_ROOT + inner + _OUTSIDE_LAYERS[name][1]) for inner in ("", "embedding."))]
        _, layer, member = name.split(".", 2)
        is_top = config.use_top_query_attention and int(layer) == config.num_hidden_layers - 1
        blocks = ["top_query_layer"] * is_top + [f"blocks.{layer}"]
        fused = self._in_fused(layer, member)
        return [
            *([fused, replace(fused, name=_ROOT + fused.name)] if fused else [own]),
            *(upstream_part(config, _UPSTREAM_ROOT + block, member, transposed=False) for block in blocks),
        ]

    def _in_fused(self, layer: str, member: str) -> Part | None:
        (module, kind), size = module_and_kind(member), self.config.hidden_size
        if (letter := module.removeprefix("attention.")) not in QKV:
            return None
        name, first = _FUSED.format(layer, kind), QKV.index(letter) * size
        if kind == "bias":
            return Part(name, (3 * size,), range(first, first + size))
        return Part(name, (size, 3 * size), range(size), slice(first, first + size), transposed=True)

    def export(self) -> Export:
        config, heads = self.config, self.config.num_attention_heads
        is_gpt2 = not (config.use_top_query_attention or config.post_layernorm_residual)
        own_keys = {"use_top_query_attention", "post_layernorm_residual", "final_norm", "expand_ratio", "eod_reset"}
        settings = config.model_dump(include={"vocab_size", "layer_norm_epsilon", "initializer_range", *own_keys})
        settings |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), config.dropout_rate) | {
            "architectures": ["GPT2LMHeadModel" if is_gpt2 else config.architecture],
            "model_type": "gpt2" if is_gpt2 else "pangu_alpha",
            "n_embd": config.hidden_size,
            "n_inner": config.width,
            "n_layer": config.num_hidden_layers,
            "n_head": heads,
            "n_positions": config.positions,
            "max_position_embeddings": config.positions,
            "seq_length": config.seq_length,
            "activation_function": "quick_gelu" if config.gelu == "fast" else "gelu_new",
        }
        # A masked head is folded into the columns of the output projection that read it.
        factors = {
            f"layers.{layer}.attention.out": np.repeat(~np.isin(range(heads), masked), config.hidden_size // heads)
            for layer, masked in config.mask_layerWithHead_config.items()
        }
        note = (
            "transformers has no model with a top-query layer or post_layernorm_residual, so it cannot load this "
            "folder. It still works as pretrained_model_dir."
        )
        joined = joined_qkv(config, _ROOT + _FUSED, 1, transposed=True)
        return Export(settings, factors, joined=joined, notes=[note] * (not is_gpt2))
