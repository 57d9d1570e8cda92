"""Causal self-attention with grouped KV heads, and with rotary positions, ALiBi or neither.

Tensor parallelism splits the heads. Context parallelism splits the tokens everywhere except in
the kernel itself, where an all-to-all trades that split for a further split of the heads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mindspore import Tensor, nn, ops

from mindtrain.kernels.attention import AttentionShape, attention
from mindtrain.kernels.attention_masks import CausalMask, alibi_slopes
from mindtrain.kernels.dropout import HashedDropout
from mindtrain.kernels.rms_norm import rms_norm
from mindtrain.layers.base import Flops, Layer, Weights
from mindtrain.layers.kv_cache import CACHE, CacheWriter, cache_tensor
from mindtrain.layers.linear import Linear
from mindtrain.layers.rope import RopeScaling, Rotary
from mindtrain.layers.setup import Setup
from mindtrain.parallel.mesh import ROWS, Output, Split


@dataclass(frozen=True)
class AttentionSizes:
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float | None = None
    rope_scaling: RopeScaling = RopeScaling()
    bias: bool = False
    dropout: float = 0.0
    head_norm_eps: float | None = None
    """If set, q and k get an RMSNorm over each head."""
    alibi: bool = False
    qkv_std: float | None = None
    out_std: float | None = None


def _kernel(setup: Setup, sizes: AttentionSizes) -> nn.Cell:
    mesh, layout, length = setup.mesh, setup.mesh.layout, setup.rows.seq_length
    count = sizes.heads // (layout.mp * layout.cp)
    first = (mesh.tensor.index * layout.cp + mesh.context.index) * count
    slopes = tuple(alibi_slopes(sizes.heads)[first : first + count]) if sizes.alibi else ()
    cache_length = setup.generation.cache_length if setup.generation else 0
    shape = AttentionShape(count, sizes.head_dim, setup.micro_rows, length, cache_length or length)
    mask = CausalMask(setup.rows, slopes, cache_length)
    dropout = None
    if sizes.dropout:
        lines = range(first * length, (first + count) * length)
        dropout = HashedDropout(sizes.dropout, next(setup.salts), lines, length, setup.precision.compute)
    return attention(setup.kernels, shape, mask, setup.precision.compute, setup.precision.softmax, dropout)


class SelfAttention(Layer):
    def __init__(self, setup: Setup, sizes: AttentionSizes, other_inputs: Sequence[Split] = ()) -> None:
        """`other_inputs` are the splits of any further tensors that a subclass is called with."""
        super().__init__()
        mesh, layout, precision = setup.mesh, setup.mesh.layout, setup.precision
        self.tokens, self.context = mesh.tokens, mesh.context
        self.head_dim, self.masks_padding = sizes.head_dim, setup.rows.masks_padding
        self.norms_heads = sizes.head_norm_eps is not None
        self.kv_copies = layout.cp // math.gcd(layout.cp, sizes.kv_heads // layout.mp)

        q_size, kv_size = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.q = Linear(setup, "q", sizes.hidden_size, q_size, "column", sizes.bias, sizes.qkv_std)
        self.k = Linear(setup, "k", sizes.hidden_size, kv_size, "column", sizes.bias, sizes.qkv_std)
        self.v = Linear(setup, "v", sizes.hidden_size, kv_size, "column", sizes.bias, sizes.qkv_std)
        self.out = Linear(setup, "out", q_size, sizes.hidden_size, "row", sizes.bias, sizes.out_std)
        if sizes.head_norm_eps is not None:
            self.q_norm, self.k_norm = setup.gain(sizes.head_dim, "q_norm"), setup.gain(sizes.head_dim, "k_norm")
            self.head_norm = rms_norm(setup.kernels, sizes.head_norm_eps)
        # A token's scores and its mix of values are each a product with a whole row.
        self.score_flops = Flops(12 * q_size * setup.rows.seq_length)

        self.rotates = sizes.rope_theta is not None
        if sizes.rope_theta is not None:
            self.rotary = Rotary(setup, sizes.heads // layout.mp, sizes.head_dim, sizes.rope_theta, sizes.rope_scaling)
        self.kernel = _kernel(setup, sizes)
        self.caches = setup.generation is not None and setup.generation.cache_length > 0
        if setup.generation and self.caches:
            # At the width that the kernel reads, so that it need not pad the whole cache at every token.
            shape = setup.generation.cache_length, sizes.kv_heads, sizes.head_dim + self.kernel.padding
            self.cache = cache_tensor(setup, *shape)
            self.write_cache = CacheWriter()
        q_and_k = (q_size + kv_size) / layout.mp
        self.kept_bytes = (
            setup.activation_bytes(sizes.hidden_size + 2 * q_and_k)
            + setup.activation_bytes(q_and_k * self.norms_heads, precision.norm)
            + setup.activation_bytes(q_and_k * self.rotates, precision.rotary)
        )
        inputs = [mesh.hidden, ROWS, ROWS, *[ROWS] * self.masks_padding, *other_inputs]
        result = Output(mesh.hidden, precision.compute)
        self.run = self.per_rank(mesh, self.local, inputs, result, writes=CACHE if self.caches else None)

    def flops(self) -> Flops:
        return super().flops() + self.score_flops

    def construct(
        self, x: Tensor, positions: Tensor, seeds: Tensor, lengths: Tensor | None = None, *others: Tensor
    ) -> Tensor:
        """`lengths` is read only where the rows mask their padding."""
        if not self.masks_padding:
            return self.run(x, positions, seeds, *others)
        if lengths is None:
            raise ValueError("This task masks the padding, so the model must pass `lengths` to SelfAttention.")
        return self.run(x, positions, seeds, lengths, *others)

    def local(self, weights: Weights, x: Tensor, positions: Tensor, seeds: Tensor, *rest: Tensor) -> Tensor:
        lengths, others = (rest[:1], rest[1:]) if self.masks_padding else ((), rest)
        x = self.tokens.gather(x)
        q = self.heads(self.q(self.query_states(x, *others), weights))
        k, v = self.heads(self.k(x, weights)), self.heads(self.v(x, weights))
        if self.norms_heads:
            q, k = self.head_norm(q, weights["q_norm"]), self.head_norm(k, weights["k_norm"])
        if self.rotates:
            q, k = self.rotary(q, k, self.context.own_part(positions.reshape(-1)))
        if self.caches:
            k, v = self.write_cache(weights[CACHE], k, v, positions)
        q, k, v = self.context.all_to_all(q, 1, 0), self.whole_rows(k), self.whole_rows(v)
        mixed = self.context.all_to_all(self.kernel(q, k, v, seeds, positions, *lengths), 0, 1)
        return self.out(self.weigh_heads(mixed).reshape(x.shape[0], -1), weights)

    def query_states(self, x: Tensor, *others: Tensor) -> Tensor:
        """Return what the queries are projected from."""
        return x

    def weigh_heads(self, mixed: Tensor) -> Tensor:
        """Return the heads' results, [tokens, this rank's heads, D], as they go into the output projection."""
        return mixed

    def heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.head_dim)

    def whole_rows(self, kv: Tensor) -> Tensor:
        if self.kv_copies > 1:
            kv = ops.tile(kv, (1, 1, self.kv_copies)).reshape(kv.shape[0], -1, self.head_dim)
        return self.context.all_to_all(kv, 1, 0)
