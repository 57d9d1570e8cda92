"""The vision tower. All tiles of an image are one sequence; hidden states are [images x tiles x slots, hidden]."""

import math

from mindspore import Tensor, nn

from mindtrain.layers.base import Flops, Layer
from mindtrain.layers.mlp import MLP
from mindtrain.layers.norm import Add, LayerNorm
from mindtrain.layers.setup import Setup
from mindtrain.models.mllama.attention import ImageLayout, PatchAttention
from mindtrain.models.mllama.config import VisionConfig
from mindtrain.models.mllama.gating import GatedAdd
from mindtrain.models.mllama.patches import PatchEmbedding, TileEmbedding

_OUTER_NORM_EPS = 1e-5
"""`norm_eps` is only the layers', as in transformers."""


class VisionBlock(Layer):
    is_encoder_block = True

    def __init__(self, config: VisionConfig, setup: Setup, layout: ImageLayout, gated: bool) -> None:
        super().__init__()
        size = config.hidden_size
        self.attention_norm = LayerNorm(setup, size, config.norm_eps)
        self.attention = PatchAttention(setup, size, config.num_attention_heads, layout)
        self.add_attention = GatedAdd(setup, size, math.pi / 4) if gated else Add(setup)
        self.mlp_norm = LayerNorm(setup, size, config.norm_eps)
        self.mlp = MLP(setup, size, config.intermediate_size, config.gelu_form)
        self.add_mlp = GatedAdd(setup, size, math.pi / 4) if gated else Add(setup)
        self.layout = layout
        self.flops_a_slot = 2 * size * (4 * size + 2 * config.intermediate_size + 2 * layout.image_slots)

    def flops(self) -> Flops:
        return self.layout.flops(self, self.flops_a_slot)

    def construct(self, hidden: Tensor, tiles_in_use: Tensor, seeds: Tensor) -> Tensor:
        hidden = self.add_attention(hidden, self.attention(self.attention_norm(hidden), tiles_in_use, seeds))
        return self.add_mlp(hidden, self.mlp(self.mlp_norm(hidden), seeds))


class VisionTower(Layer):
    def __init__(self, config: VisionConfig, setup: Setup, layout: ImageLayout) -> None:
        super().__init__()
        size, grids = config.hidden_size, len(config.grids)
        self.taps = tuple(config.intermediate_layers_indices)
        self.patches = PatchEmbedding(setup, size, config.patch_size, grids, _OUTER_NORM_EPS, layout)
        self.layers = nn.CellList([VisionBlock(config, setup, layout, False) for _ in range(config.num_hidden_layers)])
        self.norm = LayerNorm(setup, size, _OUTER_NORM_EPS)
        self.tiles = TileEmbedding(setup, size, grids, layout)
        self.global_layers = nn.CellList(
            [VisionBlock(config, setup, layout, True) for _ in range(config.num_global_layers)]
        )

    def construct(self, pixels: Tensor, grids: Tensor, tiles_in_use: Tensor, seeds: Tensor) -> tuple[Tensor, ...]:
        """Return the last state, and then the taps."""
        hidden = self.patches(pixels, grids)
        inputs = [hidden]
        for layer in self.layers:
            hidden = layer(hidden, tiles_in_use, seeds)
            inputs.append(hidden)
        hidden = self.tiles(self.norm(hidden), grids)
        for layer in self.global_layers:
            hidden = layer(hidden, tiles_in_use, seeds)
        return (hidden,) + tuple([inputs[index] for index in self.taps])

    def in_order(self) -> list[nn.Cell]:
        return [self.patches, *self.layers, self.norm, self.tiles, *self.global_layers]
