"""Where images enter and leave the vision tower: tiles to tokens, and the tower's states to the text model's width."""

import math

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.kernels.layer_norm import layer_norm
from mindtrain.layers.base import Flops, Layer, Weights
from mindtrain.layers.linear import Linear
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec
from mindtrain.models.mllama.attention import IMAGE_STATES, ImageLayout
from mindtrain.models.mllama.gating import gate
from mindtrain.operators import take_rows
from mindtrain.parallel.mesh import ROWS, Output, Split

_PIXELS: Split = ("dp", None, None, None, None, None)


def _of_grids(table: Tensor, grids: Tensor, gate: Tensor) -> Tensor:
    """Return each image's row of a table, gated, as float32."""
    return ops.cast(take_rows(table, grids.reshape(-1)), ms.float32) * ops.tanh(gate)


def _table(
    setup: Setup, name: str, rows: int, width: int, dtype: ms.dtype.Type | None = None, std: float | None = None
) -> ms.Parameter:
    return setup.matrix((rows, width), (None, None), dtype, std, name, Role.EMBEDDING)


class PatchEmbedding(Layer):
    """Each tile becomes a class token, its patches and zero padding. The tables have a row for each grid of tiles."""

    def __init__(self, setup: Setup, size: int, patch: int, grids: int, eps: float, layout: ImageLayout) -> None:
        super().__init__()
        mesh, self.compute_dtype = setup.mesh, setup.precision.compute
        self.context, self.tokens, self.patch = mesh.context, mesh.tokens, patch
        self.layout, self.padding = layout, layout.tile_slots - layout.tile_tokens
        self.weight = setup.matrix((size, 3, patch, patch), (None, None, None, None), name="weight")
        class_token = WeightSpec((size,), (None,), 0.0, size**-0.5, Role.BIAS, "class_token")
        self.class_token = setup.weight(class_token, ms.float32)
        self.of_tile, self.tile_gate = (
            _table(setup, "of_tile", grids + 1, layout.tiles * size),
            gate(setup, "tile_gate"),
        )
        self.of_position = _table(setup, "of_position", layout.tile_tokens, size, ms.float32, size**-0.5)
        image_size = layout.tiles * layout.tile_tokens * size
        self.of_tile_and_position = _table(setup, "of_tile_and_position", grids + 1, image_size)
        self.position_gate, self.norm_weight = gate(setup, "position_gate"), setup.gain(size, "norm_weight")
        self.norm_bias = setup.bias((size,), (None,), setup.precision.norm, "norm_bias")
        self.norm = layer_norm(setup.kernels, eps)
        self.kept_bytes = setup.activation_bytes(3 * size, ms.float32)
        states = Output(
            mesh.hidden, self.compute_dtype, lambda pixels, *_: (pixels[0] * pixels[1] * layout.image_slots, size)
        )
        self.run = self.per_rank(mesh, self.local, [_PIXELS, ROWS], states)

    def flops(self) -> Flops:
        return self.layout.flops(self, 2 * math.prod(self.weight.spec.shape))

    def construct(self, pixels: Tensor, grids: Tensor) -> Tensor:
        return self.run(pixels, grids)

    def local(self, weights: Weights, pixels: Tensor, grids: Tensor) -> Tensor:
        tiles, size = pixels.shape[0] * pixels.shape[1] * pixels.shape[2], weights["weight"].shape[0]
        x = ops.MatMul(transpose_b=True)(self.patches(pixels, tiles), weights["weight"].reshape(size, -1))
        x = ops.cast(x, ms.float32).reshape(tiles, -1, size)
        x = x + _of_grids(weights["of_tile"], grids, weights["tile_gate"]).reshape(tiles, 1, size)
        x = ops.concat((ops.broadcast_to(weights["class_token"], (tiles, 1, size)), x), 1)
        x = x + weights["of_position"] * (1 - ops.tanh(weights["position_gate"]))
        x = x + _of_grids(weights["of_tile_and_position"], grids, weights["position_gate"]).reshape(x.shape)
        x = ops.cast(self.norm(x.reshape(-1, size), weights["norm_weight"], weights["norm_bias"]), self.compute_dtype)
        x = ops.concat((x.reshape(tiles, -1, size), ops.zeros((tiles, self.padding, size), x.dtype)), 1)
        return self.tokens.own_part(self.context.own_part(x.reshape(-1, size)))

    def patches(self, pixels: Tensor, tiles: int) -> Tensor:
        """A convolution whose stride is its size is a matmul over these rows."""
        across = pixels.shape[5] // self.patch
        cut = ops.cast(pixels, self.compute_dtype).reshape(tiles, 3, across, self.patch, across, self.patch)
        return ops.stop_gradient(ops.transpose(cut, (0, 2, 4, 1, 3, 5)).reshape(tiles * across * across, -1))


class TileEmbedding(Layer):
    """Adds a gated vector for each tile's place in its image's grid."""

    def __init__(self, setup: Setup, size: int, grids: int, layout: ImageLayout) -> None:
        super().__init__()
        mesh = setup.mesh
        self.context, self.tokens, self.slots = mesh.context, mesh.tokens, layout.tile_slots
        self.weight, self.gate = _table(setup, "weight", grids + 1, layout.tiles * size), gate(setup, "gate")
        self.run = self.per_rank(mesh, self.local, [mesh.hidden, ROWS], Output(mesh.hidden, setup.precision.compute))

    def construct(self, x: Tensor, grids: Tensor) -> Tensor:
        return self.run(x, grids)

    def local(self, weights: Weights, x: Tensor, grids: Tensor) -> Tensor:
        size = x.shape[1]
        by_tile = ops.cast(_of_grids(weights["weight"], grids, weights["gate"]), x.dtype).reshape(-1, 1, size)
        by_slot = ops.broadcast_to(by_tile, (by_tile.shape[0], self.slots, size)).reshape(-1, size)
        return x + self.tokens.own_part(self.context.own_part(by_slot))


class Projector(Layer):
    """Maps the tower's last state, followed by its taps interleaved channel by channel, to the text model's width.

    An empty slot comes out as 0, so cross-attention adds nothing to a row with no image.
    """

    def __init__(self, setup: Setup, size: int, taps: int, text_size: int, layout: ImageLayout) -> None:
        super().__init__()
        mesh = setup.mesh
        self.context, self.tokens, self.slots = mesh.context, mesh.tokens, layout.image_slots
        self.layout, self.projection = layout, Linear(setup, "", size * (1 + taps), text_size, bias=True)
        own_share = 1 / mesh.layout.mp if mesh.layout.sequence_parallel else 1
        self.kept_bytes = setup.activation_bytes(size * (1 + taps) * own_share + 2 * text_size)
        states = Output(IMAGE_STATES, setup.precision.compute, lambda last, *_: (last[0], text_size))
        self.run = self.per_rank(mesh, self.local, [mesh.hidden, ROWS, *[mesh.hidden] * taps], states)

    def flops(self) -> Flops:
        return self.layout.flops(self, 2 * self.projection.inputs * self.projection.outputs)

    def construct(self, last: Tensor, grids: Tensor, seeds: Tensor, *taps: Tensor) -> Tensor:
        return self.run.with_seeds(seeds, last, grids, *taps)

    def local(self, weights: Weights, last: Tensor, grids: Tensor, *taps: Tensor) -> Tensor:
        features = ops.concat((last, ops.concat([tap.expand_dims(2) for tap in taps], 2).reshape(last.shape[0], -1)), 1)
        filled = ops.cast(grids.reshape(-1, 1) > 0, last.dtype)
        filled = self.context.own_part(ops.broadcast_to(filled, (filled.shape[0], self.slots)).reshape(-1, 1))
        states = self.projection(features, weights)
        return self.tokens.gather(states * ops.stop_gradient(self.tokens.own_part(filled)))
