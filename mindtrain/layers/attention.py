"""Causal self-attention with grouped KV heads, and with rotary positions, ALiBi or neither.

Tensor parallelism splits the heads. Context parallelism splits the tokens everywhere except in
the kernel itself, where an all-to-all trades that split for a further split of the heads.
"""

import math
from dataclasses import dataclass

import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.kernels.attention import attention
from mindtrain.kernels.dropout import HashedDropout
from mindtrain.kernels.rms_norm import rms_norm
from mindtrain.kernels.score_rules import AttentionShape, alibi_slopes
from mindtrain.layers.kv_cache import CacheWriter, cache_tensor
from mindtrain.layers.rope import RopeScaling, Rotary
from mindtrain.layers.setup import Setup
from mindtrain.parallel.mesh import ROWS, Output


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
    separate_queries: bool = False
    """Whether q is made from a second input."""
    silenced_heads: tuple[int, ...] = ()
    qkv_std: float | None = None
    out_std: float | None = None


def _kernel(setup: Setup, sizes: AttentionSizes) -> nn.Cell:
    mesh, layout, length = setup.mesh, setup.mesh.layout, setup.rows.seq_length
    count = sizes.heads // (layout.mp * layout.cp)
    first = (mesh.tensor.index * layout.cp + mesh.context.index) * count
    slopes = tuple(alibi_slopes(sizes.heads)[first : first + count]) if sizes.alibi else ()
    cache_length = setup.generation.cache_length if setup.generation else 0
    shape = AttentionShape(count, sizes.head_dim, setup.micro_rows, setup.rows, slopes, cache_length)
    dropout = None
    if sizes.dropout:
        lines = range(first * length, (first + count) * length)
        dropout = HashedDropout(sizes.dropout, next(setup.salts), lines, length, setup.precision.compute)
    return attention(setup.kernels, shape, setup.precision.compute, setup.precision.softmax, dropout)


class SelfAttention(nn.Cell):
    def __init__(self, setup: Setup, sizes: AttentionSizes) -> None:
        super().__init__()
        mesh, layout, precision = setup.mesh, setup.mesh.layout, setup.precision
        self.tokens, self.context = mesh.tokens, mesh.context
        self.head_dim, self.has_bias = sizes.head_dim, sizes.bias
        self.norms_heads = sizes.head_norm_eps is not None
        self.kv_copies = layout.cp // math.gcd(layout.cp, sizes.kv_heads // layout.mp)

        q_size, kv_size = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.q = setup.matrix((q_size, sizes.hidden_size), ("mp", None), std=sizes.qkv_std)
        self.k = setup.matrix((kv_size, sizes.hidden_size), ("mp", None), std=sizes.qkv_std)
        self.v = setup.matrix((kv_size, sizes.hidden_size), ("mp", None), std=sizes.qkv_std)
        self.out = setup.matrix((sizes.hidden_size, q_size), (None, "mp"), std=sizes.out_std)
        if sizes.head_norm_eps is not None:
            self.q_norm, self.k_norm = setup.gain(sizes.head_dim), setup.gain(sizes.head_dim)
            self.head_norm = rms_norm(setup.kernels, sizes.head_norm_eps)
        if sizes.bias:
            self.q_bias = setup.bias((q_size,), ("mp",))
            self.k_bias = setup.bias((kv_size,), ("mp",))
            self.v_bias = setup.bias((kv_size,), ("mp",))
            self.out_bias = setup.bias((sizes.hidden_size,), (None,))

        self.rotates, self.paired = sizes.rope_theta is not None, setup.rows.paired
        if sizes.rope_theta is not None:
            self.rotary = Rotary(setup, sizes.heads // layout.mp, sizes.head_dim, sizes.rope_theta, sizes.rope_scaling)
        self.kernel = _kernel(setup, sizes)
        self.silences, self.separate_queries = len(sizes.silenced_heads) > 0, sizes.separate_queries
        if self.silences:
            heard = np.isin(np.arange(sizes.heads), sizes.silenced_heads, invert=True).reshape(layout.mp, 1, -1, 1)
            self.heard = Tensor(heard[mesh.tensor.index].astype(np.float32), precision.compute)
        self.caches = setup.generation is not None and setup.generation.cache_length > 0
        if setup.generation and self.caches:
            # At the width that the kernel reads, so that it need not pad the whole cache at every token.
            shape = setup.generation.cache_length, sizes.kv_heads, sizes.head_dim + self.kernel.padding
            self.cache = cache_tensor(setup, *shape)
            self.remember = CacheWriter()
        q_and_k = (q_size + kv_size) / layout.mp
        self.kept_bytes = (
            setup.activation_bytes(sizes.hidden_size + 2 * q_and_k)
            + setup.activation_bytes(q_and_k * self.norms_heads, precision.norm)
            + setup.activation_bytes(q_and_k * self.rotates, precision.rotary)
        )
        splits = [weight.spec.split for weight in self.weights()] + [mesh.hidden] * sizes.separate_queries
        result = Output(mesh.hidden, precision.compute)
        self.cache_index = 6 if self.norms_heads else 4
        written = 3 + self.cache_index if self.caches else None
        self.run = mesh.per_rank(self.local, [mesh.hidden, ROWS, ROWS, *splits], result, writes=written)

    def weights(self) -> tuple[Tensor, ...]:
        norms = (self.q_norm, self.k_norm) if self.norms_heads else ()
        biases = (self.q_bias, self.k_bias, self.v_bias, self.out_bias) if self.has_bias else ()
        return (self.q, self.k, self.v, self.out) + norms + ((self.cache,) if self.caches else ()) + biases

    def construct(self, x: Tensor, positions: Tensor, seeds: Tensor, *queries: Tensor) -> Tensor:
        return self.run(x, positions, seeds, *self.weights(), *queries)

    def local(self, x: Tensor, positions: Tensor, seeds: Tensor, *rest: Tensor) -> Tensor:
        weights = rest[:-1] if self.separate_queries else rest
        q_bias, k_bias, v_bias, out_bias = weights[-4:] if self.has_bias else (None, None, None, None)
        x = self.tokens.gather(x)
        q = self.heads(self.tokens.gather(rest[-1]) if self.separate_queries else x, weights[0], q_bias)
        k = self.heads(x, weights[1], k_bias)
        v = self.heads(x, weights[2], v_bias)
        if self.norms_heads:
            q, k = self.head_norm(q, weights[4]), self.head_norm(k, weights[5])
        if self.rotates:
            places = ops.abs(positions) if self.paired else positions
            q, k = self.rotary(q, k, self.context.own_part(places.reshape(-1)))
        if self.caches:
            k, v = self.remember(weights[self.cache_index], k, v, positions)
        mixed = self.kernel(self.context.all_to_all(q, 1, 0), self.whole_rows(k), self.whole_rows(v), positions, seeds)
        mixed = self.context.all_to_all(mixed, 0, 1)
        mixed = (mixed * self.heard if self.silences else mixed).reshape(x.shape[0], -1)
        y = self.tokens.reduce(ops.MatMul(transpose_b=True)(mixed, weights[3]))
        return y if out_bias is None else y + out_bias

    def heads(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = ops.MatMul(transpose_b=True)(x, weight)
        return (y if bias is None else y + bias).reshape(x.shape[0], -1, self.head_dim)

    def whole_rows(self, kv: Tensor) -> Tensor:
        if self.kv_copies > 1:
            kv = ops.tile(kv, (1, 1, self.kv_copies)).reshape(kv.shape[0], -1, self.head_dim)
        return self.context.all_to_all(kv, 1, 0)
