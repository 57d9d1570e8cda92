"""Llama in which some layers attend to the images instead of the text. Images never take up positions in a row."""

from dataclasses import replace
from typing import ClassVar

from mindspore import Tensor, nn

from mindtrain.layers.embedding import Embedding
from mindtrain.layers.head import LanguageModelHead
from mindtrain.layers.mlp import GatedMLP
from mindtrain.layers.norm import RMSNorm
from mindtrain.layers.relay import Relay
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure, Model
from mindtrain.models.decoder.model import Block
from mindtrain.models.mllama.attention import IMAGE_STATES, CrossAttention, ImageLayout
from mindtrain.models.mllama.config import MllamaConfig
from mindtrain.models.mllama.gating import GatedAdd
from mindtrain.models.mllama.patches import Projector
from mindtrain.models.mllama.vision import VisionTower
from mindtrain.models.mllama.weights import MllamaWeights
from mindtrain.parallel.mesh import Output
from mindtrain.registry import register
from mindtrain.rows import RowShape


class CrossBlock(nn.Cell):
    def __init__(self, config: MllamaConfig, setup: Setup, layout: ImageLayout) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.attention = CrossAttention(setup, config.attention, config.rms_norm_eps, layout)
        self.add_attention = GatedAdd(setup, config.hidden_size)
        self.mlp_norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(setup, config.hidden_size, config.intermediate_size)
        self.add_mlp = GatedAdd(setup, config.hidden_size, masked=True)

    def construct(self, hidden: Tensor, states: Tensor | None, mask: Tensor, grids: Tensor, seeds: Tensor) -> Tensor:
        hidden = self.add_attention(hidden, self.attention(self.attention_norm(hidden), states, mask, grids, seeds))
        return self.add_mlp(hidden, self.mlp(self.mlp_norm(hidden)), mask)


@register("model")
class MllamaForConditionalGeneration(Model):
    takes_images: ClassVar[bool] = True

    def __init__(self, config: MllamaConfig, setup: Setup) -> None:
        super().__init__()
        self.figures, self.weight_table = (Figure("lm_loss", 1.0),), MllamaWeights(config)
        vision, layout = config.vision, config.vision.layout(setup.rows)
        for_images = replace(setup, rows=RowShape(layout.images * layout.image_slots))
        self.vision = VisionTower(vision, for_images, layout)
        self.projector = Projector(for_images, vision.hidden_size, len(self.vision.taps), config.hidden_size, layout)

        self.is_cross = tuple(index in config.cross_attention_layers for index in range(config.num_hidden_layers))
        self.embedding = Embedding(setup, config.embedding_rows, config.hidden_size, shared_with_head=False)
        self.layers = nn.CellList(
            [CrossBlock(config, setup, layout) if is_cross else Block(config, setup) for is_cross in self.is_cross]
        )
        self.relays = nn.CellList([Relay(setup, Output(IMAGE_STATES, setup.precision.compute)) for _ in self.is_cross])
        self.norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)
        self.head = LanguageModelHead(setup, config.vocab_size, config.hidden_size, None)

        text: list[nn.Cell] = [
            self.embedding,
            *(layer for layer in self.layers if isinstance(layer, Block)),
            self.norm,
            self.head,
        ]
        for cell in [self.vision] * config.freeze_vision + text * (config.stage == 1):
            for weight in cell.get_parameters():
                weight.requires_grad = False

    def image_states(self, pixels: Tensor, grids: Tensor, tiles_in_use: Tensor) -> Tensor:
        """Return the images as the text model sees them."""
        features = self.vision(pixels, grids, tiles_in_use)
        return self.projector(features[0], grids, *features[1:])

    def decode(
        self, input_ids: Tensor, positions: Tensor, seeds: Tensor, states: Tensor | None, mask: Tensor, grids: Tensor
    ) -> Tensor:
        """Return the final hidden states."""
        hidden = self.embedding(input_ids)
        for index, layer in enumerate(self.layers):
            if states is not None:
                states = self.relays[index](states)
            if self.is_cross[index]:
                hidden = layer(hidden, states, mask, grids, seeds)
            else:
                hidden = layer(hidden, positions, seeds)
        return self.norm(hidden)

    def construct(
        self,
        input_ids: Tensor,
        labels: Tensor,
        positions: Tensor,
        lengths: Tensor,
        target_weights: Tensor,
        row_weights: Tensor,
        seeds: Tensor,
        pixel_values: Tensor,
        aspect_ratio_ids: Tensor,
        aspect_ratio_mask: Tensor,
        cross_attention_mask: Tensor,
    ) -> Tensor:
        states = self.image_states(pixel_values, aspect_ratio_ids, aspect_ratio_mask)
        hidden = self.decode(input_ids, positions, seeds, states, cross_attention_mask, aspect_ratio_ids)
        return self.head(hidden, labels, target_weights)

    def predict(  # type: ignore[override]
        self,
        input_ids: Tensor,
        positions: Tensor,
        lengths: Tensor,
        row_weights: Tensor,
        seeds: Tensor,
        mask: Tensor,
        grids: Tensor,
        *tiles: Tensor,
    ) -> Tensor:
        """`tiles` are those in use and their pixels; decode has neither."""
        states = self.image_states(tiles[1], grids, tiles[0]) if len(tiles) > 0 else None
        return self.head.at_ends(self.decode(input_ids, positions, seeds, states, mask, grids), lengths)

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        return [*self.vision.in_order(), self.projector, self.embedding], list(self.layers), [self.norm, self.head]

    def beside_layers(self) -> list[nn.Cell]:
        return list(self.relays)
