"""Mllama's weights under the names of the released files, those of transformers in memory, and MindFormers'."""

import re

from mindtrain.models.decoder.weights import DecoderWeights
from mindtrain.models.mllama.config import MllamaConfig
from mindtrain.models.mllama.nesting import TAPS_ARE
from mindtrain.models.weight_table import Export, Part, Stored, WeightTable

_OUTSIDE_LAYERS = {
    "vision.patches.weight": "vision_model.patch_embedding.weight",
    "vision.patches.class_token": "vision_model.class_embedding",
    "vision.patches.of_tile": "vision_model.pre_tile_positional_embedding.embedding.weight",
    "vision.patches.tile_gate": "vision_model.pre_tile_positional_embedding.gate",
    "vision.patches.of_position": "vision_model.gated_positional_embedding.embedding",
    "vision.patches.of_tile_and_position": "vision_model.gated_positional_embedding.tile_embedding.weight",
    "vision.patches.position_gate": "vision_model.gated_positional_embedding.gate",
    "vision.patches.norm_weight": "vision_model.layernorm_pre.weight",
    "vision.patches.norm_bias": "vision_model.layernorm_pre.bias",
    "vision.norm.weight": "vision_model.layernorm_post.weight",
    "vision.norm.bias": "vision_model.layernorm_post.bias",
    "vision.tiles.weight": "vision_model.post_tile_positional_embedding.embedding.weight",
    "vision.tiles.gate": "vision_model.post_tile_positional_embedding.gate",
    "projector.weight": "multi_modal_projector.weight",
    "projector.bias": "multi_modal_projector.bias",
}
_STACKS = {"layers": "transformer", "global_layers": "global_transformer"}
_IN_A_VISION_LAYER = {
    "attention_norm.weight": "input_layernorm.weight",
    "attention_norm.bias": "input_layernorm.bias",
    "mlp_norm.weight": "post_attention_layernorm.weight",
    "mlp_norm.bias": "post_attention_layernorm.bias",
    "attention.q": "self_attn.q_proj.weight",
    "attention.k": "self_attn.k_proj.weight",
    "attention.v": "self_attn.v_proj.weight",
    "attention.out": "self_attn.o_proj.weight",
    "mlp.up": "mlp.fc1.weight",
    "mlp.up_bias": "mlp.fc1.bias",
    "mlp.down": "mlp.fc2.weight",
    "mlp.down_bias": "mlp.fc2.bias",
    "add_attention.gate": "gate_attn",
    "add_mlp.gate": "gate_ffn",
}
_TEXT = "language_model."
_CROSS_GATES = {"add_attention.gate": "cross_attn_attn_gate", "add_mlp.gate": "cross_attn_mlp_gate"}
# Each is a pattern in a released name, and what stands there instead.
_UPSTREAM_RENAMES = {
    r"embed_tokens\.weight": "tok_embeddings.embedding_weight",
    r"(language_model\.model)\.norm\.": r"\1.norm_out.",
    r"(language_model.*)(?:self|cross)_attn\.([qkvo])_proj": r"\1attention.w\2",
    r"cross_attn\.([qk])_norm": r"attention.w\1_norm",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
    r"(language_model.*)input_layernorm": r"\1attention_norm",
    r"(language_model.*)post_attention_layernorm": r"\1ffn_norm",
    r"cross_attn_mlp_gate": "cross_attn_ff_gate",
    r"(vision_model.*layernorm\w*)\.weight": r"\1.gamma",
    r"(vision_model.*layernorm\w*)\.bias": r"\1.beta",
    r"(\.(tile_)?embedding)\.weight": r"\1.embedding_table",
}
_IN_MEMORY_RENAMES = {
    r"^(vision_model|multi_modal_projector)": r"model.\1",
    r"^language_model\.model": "model.language_model",
    r"^language_model\.lm_head": "lm_head",
}
_NOT_IN_TEXT_CONFIG = ("architectures", "attention_bias", "mlp_bias", "attention_dropout", "head_dim")


def _renamed(name: str, renames: dict[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


class MllamaWeights(WeightTable):
    def __init__(self, config: MllamaConfig) -> None:
        self.config, self.text = config, DecoderWeights(config)
        self.text.in_a_layer |= {ours: Stored([theirs]) for ours, theirs in _CROSS_GATES.items()}

    def stored_as(self, name: str) -> Stored:
        if name in _OUTSIDE_LAYERS:
            return Stored([_OUTSIDE_LAYERS[name]])
        if name.startswith("vision."):
            _, stack, layer, member = name.split(".", 3)
            return Stored([f"vision_model.{_STACKS[stack]}.layers.{layer}.{_IN_A_VISION_LAYER[member]}"])
        stored = self.text.stored_as(name)
        is_cross = name.startswith("layers.") and int(name.split(".")[1]) in self.config.cross_attention_layers
        names = [each.replace("self_attn", "cross_attn") if is_cross else each for each in stored.names]
        return Stored([_TEXT + each for each in names], stored.axes)

    def name_in_memory(self, hugging_face_name: str) -> str:
        return _renamed(hugging_face_name, _IN_MEMORY_RENAMES)

    def upstream_name(self, hugging_face_name: str) -> str:
        return _renamed(hugging_face_name, _UPSTREAM_RENAMES)

    def upstream_parts(self, hugging_face_name: str) -> list[Part]:
        others = dict.fromkeys([self.upstream_name(hugging_face_name), self.name_in_memory(hugging_face_name)])
        return [Part(name) for name in others if name != hugging_face_name]

    def export(self) -> Export:
        config, decoder, taps = self.config, self.text.export(), self.config.vision.intermediate_layers_indices
        text = {key: value for key, value in decoder.config.items() if key not in _NOT_IN_TEXT_CONFIG}
        text |= {
            "cross_attention_layers": config.cross_attention_layers,
            "max_position_embeddings": config.rope_scaling.longest_exact or config.max_position_embedding,
            "dropout": config.attention_dropout,
            "rope_scaling": text["rope_scaling"] or {"rope_type": "default"},
        }
        whole = {"architectures": [config.architecture], "model_type": "mllama", "image_token_index": config.vocab_size}
        outputs = [max(index - 1, 0) for index in taps]
        tapping_outputs = self._vision_config(outputs, "outputs")
        note = (
            f"The export is for transformers 4.57, which taps layers' outputs: intermediate_layers_indices {taps} "
            f"are written as {outputs}. For a release that taps their inputs, change them back."
        )
        if 0 not in taps:
            settings = whole | {"text_config": text, "vision_config": tapping_outputs}
            return Export(settings, inexpressible=decoder.inexpressible, notes=[note])
        first_tap = (
            "intermediate_layers_indices: transformers 4.57 cannot tap the input of layer 0, and would tap its output."
        )
        return Export(
            whole | {"text_config": text, "vision_config": self._vision_config(taps, "inputs")},
            inexpressible=[*decoder.inexpressible, first_tap],
            nearest={"vision_config": tapping_outputs},
            notes=[note],
        )

    def _vision_config(self, taps: list[int], convention: str) -> dict[str, object]:
        vision = self.config.vision
        return vision.model_dump() | {
            "model_type": "mllama_vision_model",
            "attention_heads": vision.num_attention_heads,
            "supported_aspect_ratios": vision.grids,
            "vision_output_dim": vision.output_size,
            "intermediate_layers_indices": taps,
            TAPS_ARE: convention,
        }
