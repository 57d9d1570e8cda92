"""Where images enter and leave the vision tower: tiles to tokens, and the tower's states to the text model's width."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain.kernels.layer_norm import layer_norm
from mindtrain.layers.setup import Setup, WeightSpec
from mindtrain.models.mllama.attention import IMAGE_STATES, ImageLayout
from mindtrain.models.mllama.gating import gate
from mindtrain.parallel.mesh import ROWS, Output, Split

_PIXELS: Split = ("dp", None, None, None, None, None)
_WHOLE: Split = (None, None)


def _of_grids(table: Tensor, grids: Tensor, gate: Tensor) -> Tensor:
    """Return each image's row of a table, gated, as float32."""
    return ops.cast(ops.gather(table, grids.reshape(-1), 0), ms.float32) * ops.tanh(gate)


class PatchEmbedding(nn.Cell):
    """Each tile becomes a class token, its patches and zero padding. The tables have a row for each grid of tiles."""

    def __init__(self, setup: Setup, size: int, patch: int, grids: int, eps: float, layout: ImageLayout) -> None:
        super().__init__()
        mesh, self.compute_dtype = setup.mesh, setup.precision.compute
        self.context, self.tokens, self.patch = mesh.context, mesh.tokens, patch
        self.padding = layout.tile_slots - layout.tile_tokens
        self.weight = setup.matrix((size, 3, patch, patch), (None, None, None, None))
        self.class_token = setup.weight(WeightSpec((size,), (None,), 0.0, size**-0.5, decays=False), ms.float32)
        self.of_tile, self.tile_gate = setup.matrix((grids + 1, layout.tiles * size), _WHOLE), gate(setup)
        self.of_position = setup.matrix((layout.tile_tokens, size), _WHOLE, ms.float32, std=size**-0.5)
        self.of_tile_and_position = setup.matrix((grids + 1, layout.tiles * layout.tile_tokens * size), _WHOLE)
        self.position_gate = gate(setup)
        self.norm_weight, self.norm_bias = setup.gain(size), setup.bias((size,), (None,), setup.precision.norm)
        self.norm = layer_norm(setup.kernels, eps)
        self.kept_bytes = setup.activation_bytes(3 * size, ms.float32)
        states = Output(
            mesh.hidden, self.compute_dtype, lambda pixels, *_: (pixels[0] * pixels[1] * layout.image_slots, size)
        )
        self.run = mesh.per_rank(self.local, [_PIXELS, ROWS, *(each.spec.split for each in self.weights())], states)

    def weights(self) -> tuple[Tensor, ...]:
        tables = (self.of_tile, self.tile_gate, self.of_position, self.of_tile_and_position, self.position_gate)
        return (self.weight, self.class_token) + tables + (self.norm_weight, self.norm_bias)

    def construct(self, pixels: Tensor, grids: Tensor) -> Tensor:
        return self.run(pixels, grids, *self.weights())

    def local(self, pixels: Tensor, grids: Tensor, weight: Tensor, class_token: Tensor, *rest: Tensor) -> Tensor:
        of_tile, tile_gate, of_position, of_tile_and_position, position_gate, norm_weight, norm_bias = rest
        tiles, size = pixels.shape[0] * pixels.shape[1] * pixels.shape[2], weight.shape[0]
        x = ops.MatMul(transpose_b=True)(self.patches(pixels, tiles), weight.reshape(size, -1))
        x = ops.cast(x, ms.float32).reshape(tiles, -1, size)
        x = x + _of_grids(of_tile, grids, tile_gate).reshape(tiles, 1, size)
        x = ops.concat((ops.broadcast_to(class_token, (tiles, 1, size)), x), 1)
        x = x + of_position * (1 - ops.tanh(position_gate))
        x = x + _of_grids(of_tile_and_position, grids, position_gate).reshape(x.shape)
        x = ops.cast(self.norm(x.reshape(-1, size), norm_weight, norm_bias), self.compute_dtype)
        x = ops.concat((x.reshape(tiles, -1, size), ops.zeros((tiles, self.padding, size), x.dtype)), 1)
        return self.tokens.own_part(self.context.own_part(x.reshape(-1, size)))

    def patches(self, pixels: Tensor, tiles: int) -> Tensor:
        """A convolution whose stride is its size is a matmul over these rows."""
        across = pixels.shape[5] // self.patch
        cut = ops.cast(pixels, self.compute_dtype).reshape(tiles, 3, across, self.patch, across, self.patch)
        return ops.stop_gradient(ops.transpose(cut, (0, 2, 4, 1, 3, 5)).reshape(tiles * across * across, -1))


class TileEmbedding(nn.Cell):
    """Adds a gated vector for each tile's place in its image's grid."""

    def __init__(self, setup: Setup, size: int, grids: int, layout: ImageLayout) -> None:
        super().__init__()
        mesh = setup.mesh
        self.context, self.tokens, self.slots = mesh.context, mesh.tokens, layout.tile_slots
        self.weight, self.gate = setup.matrix((grids + 1, layout.tiles * size), _WHOLE), gate(setup)
        inputs = [mesh.hidden, ROWS, _WHOLE, (None,)]
        self.run = mesh.per_rank(self.local, inputs, Output(mesh.hidden, setup.precision.compute))

    def construct(self, x: Tensor, grids: Tensor) -> Tensor:
        return self.run(x, grids, self.weight, self.gate)

    def local(self, x: Tensor, grids: Tensor, table: Tensor, gate: Tensor) -> Tensor:
        size = x.shape[1]
        by_tile = ops.cast(_of_grids(table, grids, gate), x.dtype).reshape(-1, 1, size)
        by_slot = ops.broadcast_to(by_tile, (by_tile.shape[0], self.slots, size)).reshape(-1, size)
        return x + self.tokens.own_part(self.context.own_part(by_slot))


class Projector(nn.Cell):
    """Maps the tower's last state, followed by its taps interleaved channel by channel, to the text model's width.

    An empty slot comes out as 0, so cross-attention adds nothing to a row with no image.
    """

    MAX_TAPS = 10

    def __init__(self, setup: Setup, size: int, taps: int, text_size: int, layout: ImageLayout) -> None:
        super().__init__()
        mesh = setup.mesh
        self.context, self.tokens, self.slots = mesh.context, mesh.tokens, layout.image_slots
        self.weight, self.bias = setup.matrix((text_size, size * (1 + taps)), _WHOLE), setup.bias((text_size,), (None,))
        self.forward_flops_per_row = 2 * self.weight.size * layout.images * layout.image_slots
        own_share = 1 / mesh.layout.mp if mesh.layout.sequence_parallel else 1
        self.kept_bytes = setup.activation_bytes(size * (1 + taps) * own_share + 2 * text_size)
        states = Output(IMAGE_STATES, setup.precision.compute, lambda last, *_: (last[0], text_size))
        self.run = mesh.per_rank(self.local, [mesh.hidden, ROWS, _WHOLE, (None,), *[mesh.hidden] * taps], states)

    def construct(self, last: Tensor, grids: Tensor, *taps: Tensor) -> Tensor:
        return self.run(last, grids, self.weight, self.bias, *taps)

    def local(self, last: Tensor, grids: Tensor, weight: Tensor, bias: Tensor, *taps: Tensor) -> Tensor:
        features = ops.concat((last, ops.stack(taps, 2).reshape(last.shape[0], -1)), 1)
        filled = ops.cast(grids.reshape(-1, 1) > 0, last.dtype)
        filled = self.context.own_part(ops.broadcast_to(filled, (filled.shape[0], self.slots)).reshape(-1, 1))
        states = ops.MatMul(transpose_b=True)(features, weight) + bias
        return self.tokens.gather(states * ops.stop_gradient(self.tokens.own_part(filled)))
