"""The two attentions that involve images. They are split over ranks as self-attention is.

Image states are [images x tiles x slots, width]. Each tile's tokens are followed by padding, up to a multiple of 8.
"""

import math
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain.kernels.attention import AttentionShape, attention
from mindtrain.kernels.attention_masks import GivenMask
from mindtrain.kernels.cached_attention import cached_attention
from mindtrain.kernels.dropout import HashedDropout
from mindtrain.kernels.rms_norm import rms_norm
from mindtrain.layers.attention import AttentionSizes
from mindtrain.layers.base import Flops, Layer, Weights
from mindtrain.layers.kv_cache import KEYS, VALUES, cache_slots, cache_tensors
from mindtrain.layers.kv_heads import KvHeads
from mindtrain.layers.linear import ColumnLinears, Linear
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role
from mindtrain.models.mllama.gating import CROSS_MASK
from mindtrain.parallel.mesh import ROWS, Output, Split

TILE_MASK: Split = ("dp", None, None)
IMAGE_STATES: Split = (("dp", "cp"), None)
"""Whole on each rank of a tensor-parallel group, so that they are gathered once for all the layers that read them."""
_BY_HEAD: Split = (("dp", "cp"), "mp")


def _passes(layer: Layer) -> int:
    """In forward passes. A layer that trains passes gradients back, and also makes them for its own matrices."""
    trained = layer.trainable_params()
    return 1 + bool(trained) + any(weight.spec.role is Role.MATRIX and not weight.spec.is_added for weight in trained)


@dataclass(frozen=True)
class ImageLayout:
    images: int
    """The number of images that a row has room for."""
    tiles: int
    tile_tokens: int

    @property
    def tile_slots(self) -> int:
        return math.ceil(self.tile_tokens / 8) * 8

    @property
    def image_slots(self) -> int:
        return self.tiles * self.tile_slots

    def flops(self, layer: Layer, forward_a_slot: float) -> Flops:
        """Return what a row costs a layer that works on each slot."""
        return Flops(per_row=forward_a_slot * self.images * self.image_slots * _passes(layer))

    def real_slots(self) -> Tensor:
        """float32 [slots]: 1 on a tile's tokens, and 0 on its padding."""
        return Tensor((np.arange(self.tile_slots) < self.tile_tokens).astype(np.float32))


class PatchAttention(Layer):
    """Attention among an image's tiles. As the released weights expect, padding is hidden only from padding."""

    def __init__(self, setup: Setup, hidden_size: int, heads: int, layout: ImageLayout) -> None:
        super().__init__()
        mesh, degrees, precision = setup.mesh, setup.mesh.layout, setup.precision
        self.tokens, self.context, self.head_dim = mesh.tokens, mesh.context, hidden_size // heads
        self.real_slots = layout.real_slots()
        self.qkv = ColumnLinears(setup, hidden_size, dict.fromkeys("qkv", hidden_size))
        self.out = Linear(setup, "out", hidden_size, hidden_size, "row")
        own_heads, images = heads // (degrees.mp * degrees.cp), degrees.micro_rows * layout.images
        shape = AttentionShape(own_heads, self.head_dim, images, layout.image_slots, layout.image_slots)
        dtypes = precision.compute, precision.softmax
        self.kernel = attention(setup.kernels, shape, GivenMask(), *dtypes, name="Vision attention")
        self.kept_bytes = setup.activation_bytes(hidden_size + 4 * hidden_size / degrees.mp)
        self.run = self.per_rank(mesh, self.local, [mesh.hidden, TILE_MASK], Output(mesh.hidden, precision.compute))

    def construct(self, x: Tensor, tiles_in_use: Tensor, seeds: Tensor) -> Tensor:
        return self.run.with_seeds(seeds, x, tiles_in_use)

    def local(self, weights: Weights, x: Tensor, tiles_in_use: Tensor) -> Tensor:
        x, images = self.tokens.gather(x), tiles_in_use.shape[0] * tiles_in_use.shape[1]
        is_padding = ops.cast(tiles_in_use, ms.float32).reshape(-1, 1) * self.real_slots == 0
        blocked = ops.logical_and(is_padding.reshape(images, 1, -1, 1), is_padding.reshape(images, 1, 1, -1))
        q, k, v = [self.heads(projected) for projected in self.qkv(x, weights)]
        mixed = self.kernel(q, k, v, None, ops.stop_gradient(blocked))
        return self.out(self.context.all_to_all(mixed, 0, 1).reshape(x.shape[0], -1), weights)

    def heads(self, x: Tensor) -> Tensor:
        return self.context.all_to_all(x.reshape(x.shape[0], -1, self.head_dim), 1, 0)


class CrossAttention(Layer):
    """Attention from text to a row's images, with an RMSNorm over each head of q and k, and no positions.

    A token that may see no tile attends to every tile of the row's images, as the released weights expect.
    """

    def __init__(self, setup: Setup, sizes: AttentionSizes, eps: float, layout: ImageLayout) -> None:
        super().__init__()
        mesh, degrees, precision = setup.mesh, setup.mesh.layout, setup.precision
        self.tokens, self.context, self.head_dim = mesh.tokens, mesh.context, sizes.head_dim
        self.kv_heads = KvHeads(mesh, sizes.kv_heads, sizes.head_dim)
        self.is_padding = Tensor(layout.real_slots().asnumpy() == 0)
        self.first_slot = Tensor(np.eye(1, layout.images, dtype=np.float32))

        q_size, kv_size = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.q = Linear(setup, "q", sizes.hidden_size, q_size, "column")
        self.k, self.v = (Linear(setup, name, sizes.hidden_size, kv_size, "column") for name in "kv")
        self.out = Linear(setup, "out", q_size, sizes.hidden_size, "row")
        self.q_norm, self.k_norm = setup.gain(sizes.head_dim, "q_norm"), setup.gain(sizes.head_dim, "k_norm")
        self.head_norm = rms_norm(setup.kernels, eps)

        length, keys = setup.rows.seq_length, layout.images * layout.image_slots
        own_heads = sizes.heads // (degrees.mp * degrees.cp)
        shape = AttentionShape(own_heads, sizes.head_dim, degrees.micro_rows, length, keys)
        lines, part = shape.heads * length, mesh.tensor.index * degrees.cp + mesh.context.index
        own_lines = range(part * lines, (part + 1) * lines)
        dropout = (
            HashedDropout(sizes.dropout, next(setup.salts), own_lines, keys, precision.compute)
            if sizes.dropout
            else None
        )
        self.caches, dtypes, name = cache_slots(setup) > 0, (precision.compute, precision.softmax), "Cross-attention"
        if self.caches:
            self.kernel = cached_attention(setup.kernels, shape, self.kv_heads.own, GivenMask(), *dtypes, name)
        else:
            self.kernel = attention(setup.kernels, shape, GivenMask(), *dtypes, dropout, name)
        self.kept_bytes = setup.activation_bytes(
            sizes.hidden_size + 4 * (q_size + kv_size * keys / length) / degrees.mp
        )
        projections = sizes.hidden_size * (length * q_size + keys * kv_size)
        self.forward_flops = 4 * (projections + length * keys * q_size)

        held_size = self.kv_heads.own * degrees.mp * sizes.head_dim
        projected = Output(_BY_HEAD, precision.compute, lambda states, *_: (states[0], held_size))
        self.run_keys = self.per_rank(mesh, self.local_keys, [IMAGE_STATES], projected, self.key_weights)
        self.run_values = self.per_rank(mesh, self.local_values, [IMAGE_STATES], projected, self.value_weights)
        of_text, result = [mesh.hidden, CROSS_MASK, ROWS, ROWS], Output(mesh.hidden, precision.compute)
        if self.caches:
            self.keys, self.values = cache_tensors(setup, self.kv_heads.own, keys, self.kernel)
            self.run_from_cache = self.per_rank(mesh, self.local_from_cache, of_text, result, self.text_weights)
        inputs, written = [*of_text, _BY_HEAD, _BY_HEAD], (KEYS, VALUES) if self.caches else None
        self.run = self.per_rank(mesh, self.local, inputs, result, self.text_weights, written)

    def flops(self) -> Flops:
        return Flops(per_row=self.forward_flops * _passes(self))

    def key_weights(self) -> dict[str, ms.Parameter]:
        return self.k.weights() | {"k_norm": self.k_norm}

    def value_weights(self) -> dict[str, ms.Parameter]:
        return self.v.weights()

    def text_weights(self) -> dict[str, ms.Parameter]:
        cache = {KEYS: self.keys, VALUES: self.values} if self.caches else {}
        return cache | self.q.weights() | {"q_norm": self.q_norm} | self.out.weights()

    def construct(self, x: Tensor, states: Tensor | None, mask: Tensor, grids: Tensor, seeds: Tensor) -> Tensor:
        """With no `states`, it attends to the images that it was last given."""
        if states is None:
            return self.run_from_cache(x, mask, grids, seeds)
        keys, values = self.run_keys.with_seeds(seeds, states), self.run_values.with_seeds(seeds, states)
        return self.run.with_seeds(seeds, x, mask, grids, seeds, keys, values)

    def local_keys(self, weights: Weights, states: Tensor) -> Tensor:
        keys = self.kv_heads.whole(self.k(states, weights))
        return self.head_norm(keys, weights["k_norm"]).reshape(states.shape[0], -1)

    def local_values(self, weights: Weights, states: Tensor) -> Tensor:
        return self.kv_heads.whole(self.v(states, weights)).reshape(states.shape[0], -1)

    def local_from_cache(self, weights: Weights, x: Tensor, mask: Tensor, grids: Tensor, seeds: Tensor) -> Tensor:
        mixed = self.kernel(self.queries(weights, x), weights[KEYS], weights[VALUES], self.blocked(mask, grids))
        return self.output(weights, mixed)

    def local(
        self, weights: Weights, x: Tensor, mask: Tensor, grids: Tensor, seeds: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        queries, keys, values = self.queries(weights, x), self.of_all_images(keys), self.of_all_images(values)
        if not self.caches:
            return self.output(weights, self.kernel(queries, keys, values, seeds, self.blocked(mask, grids)))
        keys, values = self.kernel.as_keys(keys, None), self.kernel.as_values(values)
        ops.assign(weights[KEYS], keys)
        ops.assign(weights[VALUES], values)
        return self.output(weights, self.kernel(queries, weights[KEYS], weights[VALUES], self.blocked(mask, grids)))

    def queries(self, weights: Weights, x: Tensor) -> Tensor:
        projected = self.split_heads(self.q(self.tokens.gather(x), weights))
        return self.context.all_to_all(self.head_norm(projected, weights["q_norm"]), 1, 0)

    def output(self, weights: Weights, mixed: Tensor) -> Tensor:
        mixed = self.context.all_to_all(mixed, 0, 1)
        return self.out(mixed.reshape(mixed.shape[0], -1), weights)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.head_dim)

    def of_all_images(self, x: Tensor) -> Tensor:
        return self.kv_heads.of_whole_rows(self.split_heads(x))

    def blocked(self, mask: Tensor, grids: Tensor) -> Tensor:
        rows, length, images, _ = mask.shape
        visible = ops.cast(mask, ms.float32)
        # A row with no image is left its first slot, whose values are all 0.
        present = (ops.cast(grids, ms.float32) + self.first_slot).reshape(rows, 1, images, 1)
        hidden_tiles = visible + (1 - ops.ReduceMax(True)(visible, (2, 3))) * present == 0
        blocked = ops.logical_or(hidden_tiles.reshape(-1, 1), self.is_padding)
        return ops.stop_gradient(blocked.reshape(rows, 1, length, -1))
