"""Llama in which some layers attend to the images instead of the text. Images never take up positions in a row."""

from dataclasses import replace
from typing import ClassVar

from mindspore import Tensor, nn

from mindtrain.layers.base import Layer
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.mlp import GatedMLP
from mindtrain.layers.norm import RMSNorm
from mindtrain.layers.relay import Relay
from mindtrain.layers.setup import Setup
from mindtrain.models.decoder.model import Block
from mindtrain.models.language_model import LanguageModel, Rows, Side, rows_of
from mindtrain.models.mllama.attention import IMAGE_STATES, CrossAttention, ImageLayout
from mindtrain.models.mllama.config import MllamaConfig
from mindtrain.models.mllama.gating import GatedAdd
from mindtrain.models.mllama.patches import Projector
from mindtrain.models.mllama.vision import VisionTower
from mindtrain.models.mllama.weights import MllamaWeights
from mindtrain.parallel.mesh import Output
from mindtrain.registry import register
from mindtrain.rows import RowShape


class CrossBlock(Layer):
    def __init__(self, config: MllamaConfig, setup: Setup, layout: ImageLayout) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.attention = CrossAttention(setup, config.attention, config.rms_norm_eps, layout)
        self.add_attention = GatedAdd(setup, config.hidden_size)
        self.mlp_norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(setup, config.hidden_size, config.intermediate_size)
        self.add_mlp = GatedAdd(setup, config.hidden_size, masked=True)

    def construct(
        self, hidden: Tensor, rows: Rows, states: Tensor | None, mask: Tensor, grids: Tensor, *side: Tensor
    ) -> tuple[Tensor, ...]:
        attended = self.attention(self.attention_norm(hidden), states, mask, grids, rows["seeds"])
        hidden = self.add_attention(hidden, attended)
        return (self.add_mlp(hidden, self.mlp(self.mlp_norm(hidden), rows["seeds"]), mask),) + side


@register("model")
class MllamaForConditionalGeneration(LanguageModel):
    takes_images: ClassVar[bool] = True
    extra_columns = ("cross_attention_mask", "aspect_ratio_ids", "aspect_ratio_mask", "pixel_values")

    def __init__(self, config: MllamaConfig, setup: Setup) -> None:
        super().__init__()
        self.weight_table = MllamaWeights(config)
        vision, layout = config.vision, config.vision.layout(setup.rows)
        for_images = replace(setup, rows=RowShape(layout.images * layout.image_slots))
        self.vision = VisionTower(vision, for_images, layout)
        self.projector = Projector(for_images, vision.hidden_size, len(self.vision.taps), config.hidden_size, layout)

        self.is_cross = tuple(index in config.cross_attention_layers for index in range(config.num_hidden_layers))
        self.embedding = Embedding(setup, config.embedding_rows, config.hidden_size, shared_with_head=False)
        self.layers = nn.CellList(
            [
                CrossBlock(config, setup, layout) if is_cross else Block(config, setup, index=index)
                for index, is_cross in enumerate(self.is_cross)
            ]
        )
        self.relays = nn.CellList([Relay(setup, Output(IMAGE_STATES, setup.precision.compute)) for _ in self.is_cross])
        self.norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.head = self.make_head(setup, config.vocab_size, config.hidden_size, tied=False)

        text: list[nn.Cell] = [
            self.embedding,
            *(layer for layer in self.layers if isinstance(layer, Block)),
            self.norm,
            self.head,
        ]
        for cell in [self.vision] * config.freeze_vision + text * (config.stage == 1):
            for weight in cell.get_parameters():
                weight.requires_grad = False

    def image_states(self, pixels: Tensor, grids: Tensor, tiles_in_use: Tensor, seeds: Tensor) -> Tensor:
        """Return the images as the text model sees them."""
        features = self.vision(pixels, grids, tiles_in_use, seeds)
        return self.projector(features[0], grids, seeds, *features[1:])

    def decode(  # type: ignore[override]
        self,
        input_ids: Tensor,
        positions: Tensor,
        lengths: Tensor,
        row_weights: Tensor,
        seeds: Tensor,
        mask: Tensor,
        grids: Tensor,
        tiles_in_use: Tensor | None = None,
        pixels: Tensor | None = None,
    ) -> tuple[Tensor, Side]:
        """With no `pixels`, the images' keys and values are read from the cache."""
        states = None if pixels is None else self.image_states(pixels, grids, tiles_in_use, seeds)
        hidden, rows = self.embedding(input_ids), rows_of(positions, lengths, row_weights, seeds)
        for index, layer in enumerate(self.layers):
            if states is not None:
                states = self.relays[index](states)
            hidden = (layer(hidden, rows, states, mask, grids) if self.is_cross[index] else layer(hidden, rows))[0]
        return self.norm(hidden), ()

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        return [*self.vision.in_order(), self.projector, self.embedding], list(self.layers), [self.norm, self.head]

    def beside_layers(self) -> list[nn.Cell]:
        return list(self.relays)
