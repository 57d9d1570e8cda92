"""The two attentions that involve images. They are split over ranks as self-attention is.

Image states are [images x tiles x slots, width]. Each tile's tokens are followed by padding, up to a multiple of 8.
"""

import math
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.kernels.dropout import HashedDropout
from mindtrain.kernels.masked_attention import MaskedShape, masked_attention
from mindtrain.kernels.rms_norm import rms_norm
from mindtrain.layers.attention import AttentionSizes
from mindtrain.layers.kv_cache import cache_tensor, halves
from mindtrain.layers.setup import Setup
from mindtrain.models.mllama.gating import CROSS_MASK
from mindtrain.parallel.mesh import ROWS, Output, Split

TILE_MASK: Split = ("dp", None, None)
IMAGE_STATES: Split = (("dp", "cp"), None)
"""Whole on each rank of a tensor-parallel group, so that they are gathered once for all the layers that read them."""
_BY_HEAD: Split = (("dp", "cp"), "mp")


@dataclass(frozen=True)
class ImageLayout:
    images: int
    """Slots for images in a row."""
    tiles: int
    tile_tokens: int

    @property
    def tile_slots(self) -> int:
        return math.ceil(self.tile_tokens / 8) * 8

    @property
    def image_slots(self) -> int:
        return self.tiles * self.tile_slots

    def real_slots(self) -> Tensor:
        """float32 [slots]: 1 on a tile's tokens, and 0 on its padding."""
        return Tensor((np.arange(self.tile_slots) < self.tile_tokens).astype(np.float32))


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return ops.MatMul(transpose_b=True)(x, weight)


class PatchAttention(nn.Cell):
    """Among all tiles of one image. As the released weights expect, padding is hidden only from other padding."""

    def __init__(self, setup: Setup, hidden_size: int, heads: int, layout: ImageLayout) -> None:
        super().__init__()
        mesh, degrees, precision = setup.mesh, setup.mesh.layout, setup.precision
        self.tokens, self.context, self.head_dim = mesh.tokens, mesh.context, hidden_size // heads
        self.real_slots = layout.real_slots()
        self.q, self.k, self.v = (setup.matrix((hidden_size, hidden_size), ("mp", None)) for _ in "qkv")
        self.out = setup.matrix((hidden_size, hidden_size), (None, "mp"))
        own_heads, images = heads // (degrees.mp * degrees.cp), degrees.micro_rows * layout.images
        shape = MaskedShape(own_heads, self.head_dim, images, layout.image_slots, layout.image_slots)
        self.kernel = masked_attention(setup.kernels, "Vision attention", shape, precision.compute, precision.softmax)
        self.kept_bytes = setup.activation_bytes(hidden_size + 4 * hidden_size / degrees.mp)
        splits = [weight.spec.split for weight in (self.q, self.k, self.v, self.out)]
        self.run = mesh.per_rank(self.local, [mesh.hidden, TILE_MASK, *splits], Output(mesh.hidden, precision.compute))

    def construct(self, x: Tensor, tiles_in_use: Tensor) -> Tensor:
        return self.run(x, tiles_in_use, self.q, self.k, self.v, self.out)

    def local(self, x: Tensor, tiles_in_use: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        x, images = self.tokens.gather(x), tiles_in_use.shape[0] * tiles_in_use.shape[1]
        is_padding = ops.cast(tiles_in_use, ms.float32).reshape(-1, 1) * self.real_slots == 0
        blocked = ops.logical_and(is_padding.reshape(images, 1, -1, 1), is_padding.reshape(images, 1, 1, -1))
        mixed = self.kernel(self.heads(x, q), self.heads(x, k), self.heads(x, v), ops.stop_gradient(blocked), None)
        return self.tokens.reduce(_linear(self.context.all_to_all(mixed, 0, 1).reshape(x.shape[0], -1), out))

    def heads(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.context.all_to_all(_linear(x, weight).reshape(x.shape[0], -1, self.head_dim), 1, 0)


class CrossAttention(nn.Cell):
    """From text to a row's images, with an RMSNorm over each head of q and k, and no positions.

    A token that may see no tile attends to every tile of the row's images, as the released weights expect.
    """

    def __init__(self, setup: Setup, sizes: AttentionSizes, eps: float, layout: ImageLayout) -> None:
        super().__init__()
        mesh, degrees, precision = setup.mesh, setup.mesh.layout, setup.precision
        self.tokens, self.context, self.head_dim = mesh.tokens, mesh.context, sizes.head_dim
        self.kv_copies = degrees.cp // math.gcd(degrees.cp, sizes.kv_heads // degrees.mp)
        self.is_padding = Tensor(layout.real_slots().asnumpy() == 0)
        self.first_slot = Tensor(np.eye(1, layout.images, dtype=np.float32))

        q_size, kv_size = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.q = setup.matrix((q_size, sizes.hidden_size), ("mp", None))
        self.k, self.v = (setup.matrix((kv_size, sizes.hidden_size), ("mp", None)) for _ in "kv")
        self.out = setup.matrix((sizes.hidden_size, q_size), (None, "mp"))
        self.q_norm, self.k_norm = setup.gain(sizes.head_dim), setup.gain(sizes.head_dim)
        self.head_norm = rms_norm(setup.kernels, eps)

        length, keys = setup.rows.seq_length, layout.images * layout.image_slots
        shape = MaskedShape(sizes.heads // (degrees.mp * degrees.cp), sizes.head_dim, degrees.micro_rows, length, keys)
        lines, part = shape.heads * length, mesh.tensor.index * degrees.cp + mesh.context.index
        own_lines = range(part * lines, (part + 1) * lines)
        dropout = (
            HashedDropout(sizes.dropout, next(setup.salts), own_lines, keys, precision.compute)
            if sizes.dropout
            else None
        )
        self.kernel = masked_attention(
            setup.kernels, "Cross-attention", shape, precision.compute, precision.softmax, dropout
        )
        self.kept_bytes = setup.activation_bytes(
            sizes.hidden_size + 4 * (q_size + kv_size * keys / length) / degrees.mp
        )
        projections = sizes.hidden_size * (length * q_size + keys * kv_size)
        self.forward_flops_per_row = 4 * (projections + length * keys * q_size)

        projected = Output(_BY_HEAD, precision.compute, lambda states, *_: (states[0], kv_size))
        self.run_keys = mesh.per_rank(self.local_keys, [IMAGE_STATES, ("mp", None), (None,)], projected)
        self.run_values = mesh.per_rank(_linear, [IMAGE_STATES, ("mp", None)], projected)
        inputs = [mesh.hidden, _BY_HEAD, _BY_HEAD, CROSS_MASK, ROWS, ROWS, ("mp", None), (None,), (None, "mp")]
        result = Output(mesh.hidden, precision.compute)
        self.run = mesh.per_rank(self.local, inputs, result)
        self.caches = setup.generation is not None and setup.generation.cache_length > 0
        if self.caches:
            self.cache = cache_tensor(setup, keys, kv_size)
            split = self.cache.spec.split
            self.run_and_remember = mesh.per_rank(
                self.local_remembering, [inputs[0], split, *inputs[1:]], result, writes=1
            )
            self.run_from_cache = mesh.per_rank(self.local_from_cache, [inputs[0], split, *inputs[3:]], result)

    def construct(self, x: Tensor, states: Tensor | None, mask: Tensor, grids: Tensor, seeds: Tensor) -> Tensor:
        """With no `states`, it attends to the images that it was last given."""
        rest = (mask, grids, seeds, self.q, self.q_norm, self.out)
        if states is None:
            return self.run_from_cache(x, self.cache, *rest)
        keys, values = self.run_keys(states, self.k, self.k_norm), self.run_values(states, self.v)
        if self.caches:
            return self.run_and_remember(x, self.cache, keys, values, *rest)
        return self.run(x, keys, values, *rest)

    def local_remembering(self, x: Tensor, cache: Tensor, keys: Tensor, values: Tensor, *rest: Tensor) -> Tensor:
        return ops.depend(self.local(x, keys, values, *rest), ops.assign(cache, ops.concat((keys, values))))

    def local_from_cache(self, x: Tensor, cache: Tensor, *rest: Tensor) -> Tensor:
        keys, values = halves(cache)
        return self.local(x, keys, values, *rest)

    def local_keys(self, states: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
        return self.head_norm(self.split_heads(_linear(states, weight)), gain).reshape(states.shape[0], -1)

    def local(
        self,
        x: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        grids: Tensor,
        seeds: Tensor,
        q: Tensor,
        gain: Tensor,
        out: Tensor,
    ) -> Tensor:
        x = self.tokens.gather(x)
        queries = self.context.all_to_all(self.head_norm(self.split_heads(_linear(x, q)), gain), 1, 0)
        mixed = self.kernel(
            queries, self.of_all_images(keys), self.of_all_images(values), self.blocked(mask, grids), seeds
        )
        return self.tokens.reduce(_linear(self.context.all_to_all(mixed, 0, 1).reshape(x.shape[0], -1), out))

    def split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.head_dim)

    def of_all_images(self, x: Tensor) -> Tensor:
        if self.kv_copies > 1:
            x = ops.tile(self.split_heads(x), (1, 1, self.kv_copies))
        return self.context.all_to_all(self.split_heads(x), 1, 0)

    def blocked(self, mask: Tensor, grids: Tensor) -> Tensor:
        rows, length, images, _ = mask.shape
        visible = ops.cast(mask, ms.float32)
        # A row with no image is left its first slot, whose values are all 0.
        present = (ops.cast(grids, ms.float32) + self.first_slot).reshape(rows, 1, images, 1)
        hidden_tiles = visible + (1 - ops.ReduceMax(True)(visible, (2, 3))) * present == 0
        blocked = ops.logical_or(hidden_tiles.reshape(-1, 1), self.is_padding)
        return ops.stop_gradient(blocked.reshape(rows, 1, length, -1))
