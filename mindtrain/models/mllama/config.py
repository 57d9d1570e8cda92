"""The text model's settings are the config's own, as in any decoder's. The vision tower's are under `vision`."""

from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from mindtrain import limits
from mindtrain.config.schema import Count, Index, Positive, Section
from mindtrain.kernels.gelu import GeluForm
from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.models.mllama.attention import ImageLayout
from mindtrain.models.mllama.nesting import TAPS_ARE, parse_nested
from mindtrain.models.sizes import COMMON_SIZES, SizeChange, changed_sizes
from mindtrain.parallel.layout import Layout
from mindtrain.registry import register
from mindtrain.rows import RowShape

_GELU_FORMS: dict[str, GeluForm] = {
    "gelu": "erf",
    "gelu_pytorch_tanh": "tanh",
    "gelu_new": "tanh",
    "quick_gelu": "fast",
}
_EXTRA_EMBEDDINGS = 8
_TAPS = "intermediate_layers_indices"
_VISION_SIZES = (*COMMON_SIZES, "num_global_layers", _TAPS, "image_size", "patch_size", "max_num_tiles")


class VisionConfig(Section):
    spellings: ClassVar[dict[str, str]] = {"attention_heads": "num_attention_heads"}

    hidden_size: Count = 1280
    """The width of the vision tower's hidden states."""
    intermediate_size: Count = 5120
    """The width of its MLPs."""
    num_attention_heads: Count = 16
    """The number of its attention heads."""
    num_hidden_layers: Count = 32
    """The layers of its first, local encoder."""
    num_global_layers: Count = 8
    """The gated layers of the global encoder that follows."""
    hidden_act: Literal["gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu"] = "gelu"
    """Its MLPs' activation. `gelu` is the exact form, `quick_gelu` the sigmoid form, and the others the tanh form."""
    norm_eps: Positive = 1e-5
    """The epsilon of its layers' LayerNorms."""
    image_size: Count = 560
    """The side of a tile, in pixels."""
    patch_size: Count = 14
    """The side, in pixels, of the patch that becomes one token."""
    num_channels: Literal[3] = 3
    """The colour channels of an image."""
    max_num_tiles: Count = Field(4, le=limits.PARTS_OF_A_LAYER)
    """The most tiles that an image is cut into."""
    supported_aspect_ratios: list[tuple[Count, Count]] | None = None
    """Only checked: it must list every grid of up to `max_num_tiles` tiles."""
    intermediate_layers_indices: list[Index] = Field([3, 7, 15, 23, 30], min_length=1, max_length=limits.LAYERS)
    """The local layers, from 0, whose inputs are joined to the tower's output."""
    vision_output_dim: Count | None = None
    """Only checked: it must be `hidden_size` x (1 + the number of `intermediate_layers_indices`)."""

    @model_validator(mode="after")
    def _sizes_agree(self) -> "VisionConfig":
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"num_attention_heads {self.num_attention_heads} does not divide {self.hidden_size}")
        if self.image_size % self.patch_size:
            raise ValueError(f"patch_size {self.patch_size} does not divide image_size {self.image_size}")
        if (deepest := max(self.intermediate_layers_indices)) > self.num_hidden_layers:
            raise ValueError(f"intermediate_layers_indices has {deepest}, past {self.num_hidden_layers} layers")
        if self.vision_output_dim not in (None, self.output_size):
            raise ValueError(f"vision_output_dim should be hidden_size x (taps + 1), which is {self.output_size}")
        if self.supported_aspect_ratios not in (None, list(self.grids)):
            expected = [list(grid) for grid in self.grids]
            raise ValueError(f"supported_aspect_ratios should be all grids of up to max_num_tiles: {expected}")
        return self

    @property
    def grids(self) -> tuple[tuple[int, int], ...]:
        """The rows and columns of tiles that an image may be cut into."""
        most = self.max_num_tiles
        return tuple((rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1))

    @property
    def output_size(self) -> int:
        return self.hidden_size * (1 + len(self.intermediate_layers_indices))

    @property
    def gelu_form(self) -> GeluForm:
        return _GELU_FORMS[self.hidden_act]

    def layout(self, rows: RowShape) -> ImageLayout:
        return ImageLayout(max(rows.images, 1), self.max_num_tiles, (self.image_size // self.patch_size) ** 2 + 1)


@register("config", "MllamaConfig", "mllama")
class MllamaConfig(DecoderConfig):
    spellings: ClassVar[dict[str, str]] = DecoderConfig.spellings | {
        "dropout": "attention_dropout",
        "max_position_embeddings": "max_position_embedding",
    }
    architecture: ClassVar[str] = "MllamaForConditionalGeneration"
    hugging_face_type: ClassVar[str] = "mllama_text_model"
    lighter_settings: ClassVar[dict[str, Any]] = {"stage": 1, "freeze_vision": True}
    size_keys: ClassVar[tuple[str, ...]] = (*DecoderConfig.size_keys, "cross_attention_layers")
    image_processor: ClassVar[str] = "MllamaProcessor"
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {"mllama_text_model": {"num_key_value_heads": 8}}

    vision: VisionConfig
    """The vision tower's keys. The text model's may likewise stand under `text_model.model_config`."""
    cross_attention_layers: list[Index] = Field([3, 8, 13, 18, 23, 28, 33, 38], min_length=1)
    """The text model's layers, from 0, that attend to the images."""
    stage: Literal[1, 2] = 2
    """1 freezes the text model apart from its cross-attention layers; 2 trains all of it."""
    freeze_vision: bool = True
    """Freezes the vision tower. The projector after it always trains."""
    max_position_embedding: Count = 131072
    """The context length, in tokens, which bounds a row and which an export states."""
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 500000.0
    attention_bias: Literal[False] = False
    attn_proj_has_bias: Literal[False] | None = None
    mlp_bias: Literal[False] = False
    fp32_residual_connection: Literal[False] = False
    tie_word_embeddings: Literal[False] = False

    @classmethod
    def from_nested(cls, published: dict[str, Any], written: dict[str, Any]) -> "MllamaConfig":
        return parse_nested(cls, VisionConfig, published, written)

    @model_validator(mode="after")
    def _layers_exist(self) -> "MllamaConfig":
        if (deepest := max(self.cross_attention_layers)) >= self.num_hidden_layers:
            raise ValueError(
                f"cross_attention_layers has {deepest}, but the last layer is {self.num_hidden_layers - 1}"
            )
        if self.attention.heads * self.attention.head_dim != self.hidden_size:
            raise ValueError(f"num_attention_heads x head_dim should be hidden_size, {self.hidden_size}")
        return self

    @property
    def embedding_rows(self) -> int:
        """The image token, and some spare ones, can be read but not predicted."""
        return self.vocab_size + _EXTRA_EMBEDDINGS

    @property
    def stated_positions(self) -> int:
        return self.max_position_embedding

    def size_changes(self, published: dict[str, Any]) -> list[SizeChange]:
        vision = dict(published.get("vision_config") or {})
        if vision.get(TAPS_ARE) == "outputs":  # Such a file gives the same taps other numbers.
            vision.pop(_TAPS, None)
        return super().size_changes(published) + changed_sizes(self.vision, vision, _VISION_SIZES, "vision.")

    def maths_beyond_shapes(self) -> dict[str, Any]:
        keys = {"num_attention_heads", "hidden_act", "norm_eps", "intermediate_layers_indices"}
        vision = {f"the vision model's {key}": value for key, value in self.vision.model_dump(include=keys).items()}
        return super().maths_beyond_shapes() | vision

    def sizes_split_by_mp(self, layout: Layout) -> dict[str, int]:
        vision = {"the vision model's intermediate_size": self.vision.intermediate_size}
        return super().sizes_split_by_mp(layout) | vision

    def problems(self, layout: Layout, rows: RowShape) -> list[str]:
        found, vision = super().problems(layout, rows), self.vision
        if not rows.images:
            found.append("train_dataset_task.type: Mllama takes the rows of ModalToTextSFTDataset.")
        degrees = f"parallel_config: model_parallel {layout.mp} x context_parallel {layout.cp} does not divide"
        if vision.num_attention_heads % (layout.mp * layout.cp):
            found.append(f"{degrees} the vision model's num_attention_heads {vision.num_attention_heads}.")
        elif (slots := vision.layout(rows).image_slots) % (layout.cp * (layout.mp if layout.sequence_parallel else 1)):
            found.append(f"{degrees} an image's {slots} tokens.")
        return found
