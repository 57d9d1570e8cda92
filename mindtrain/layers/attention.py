"""Causal self-attention with grouped KV heads, and with rotary positions, ALiBi or neither.

Tensor parallelism splits the heads. Context parallelism splits the tokens everywhere except in
the kernel itself, where an all-to-all trades that split for a further split of the heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mindspore import Tensor, nn

from mindtrain.kernels.attention import AttentionShape, attention
from mindtrain.kernels.attention_masks import CachedMask, CausalMask, alibi_slopes
from mindtrain.kernels.cache_write import cache_write
from mindtrain.kernels.cached_attention import cached_attention
from mindtrain.kernels.dropout import HashedDropout
from mindtrain.kernels.rms_norm import rms_norm
from mindtrain.layers.base import Flops, Layer, Weights
from mindtrain.layers.kv_cache import KEYS, VALUES, cache_slots, cache_tensors
from mindtrain.layers.kv_heads import KvHeads
from mindtrain.layers.linear import ColumnLinears, Linear
from mindtrain.layers.rope import RopeScaling, Rotary
from mindtrain.layers.setup import Setup
from mindtrain.operators import narrow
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
    out_bias: bool | None = None
    """Whether the output projection has a bias, where that differs from `bias`."""
    window: int | None = None
    """How many tokens each one attends to at most, itself included."""
    rotary_dim: int | None = None
    """How many of a head's channels are rotated, where not all are."""
    rotary_interleaved: bool = False
    value_dim: int | None = None
    """The size of v's heads, where that is below `head_dim`."""
    pads_values: bool = False
    score_factor: float = 1.0

    @property
    def has_out_bias(self) -> bool:
        return self.bias if self.out_bias is None else self.out_bias


def _kernel(setup: Setup, sizes: AttentionSizes, kv_heads: int) -> nn.Cell:
    mesh, layout, length = setup.mesh, setup.mesh.layout, setup.rows.seq_length
    count = sizes.heads // (layout.mp * layout.cp)
    first = (mesh.tensor.index * layout.cp + mesh.context.index) * count
    slopes = tuple(alibi_slopes(sizes.heads)[first : first + count]) if sizes.alibi else ()
    slots, dtypes = cache_slots(setup), (setup.precision.compute, setup.precision.softmax)
    narrowing = sizes.value_dim, sizes.pads_values, sizes.score_factor
    shape = AttentionShape(count, sizes.head_dim, setup.micro_rows, length, slots or length, *narrowing)
    if slots:
        return cached_attention(setup.kernels, shape, kv_heads, CachedMask(slots, slopes, sizes.window), *dtypes)
    dropout = None
    if sizes.dropout:
        lines = range(first * length, (first + count) * length)
        dropout = HashedDropout(sizes.dropout, next(setup.salts), lines, length, setup.precision.compute)
    return attention(setup.kernels, shape, CausalMask(setup.rows, slopes, sizes.window), *dtypes, dropout)


class SelfAttention(Layer):
    def __init__(self, setup: Setup, sizes: AttentionSizes, other_inputs: Sequence[Split] = ()) -> None:
        """`other_inputs` are the splits of any further tensors that a subclass is called with.

        A subclass that takes any projects its queries from `query_states`.
        """
        super().__init__()
        mesh, layout, precision = setup.mesh, setup.mesh.layout, setup.precision
        self.tokens, self.context = mesh.tokens, mesh.context
        self.head_dim, self.masks_padding = sizes.head_dim, setup.rows.masks_padding
        self.kv_heads, self.has_own_queries = KvHeads(mesh, sizes.kv_heads, sizes.head_dim), len(other_inputs) > 0
        self.add_projections(setup, sizes)
        q_size, mixed_size = sizes.heads * sizes.head_dim, sizes.heads * (sizes.value_dim or sizes.head_dim)
        self.out = Linear(setup, "out", mixed_size, sizes.hidden_size, "row", sizes.has_out_bias, sizes.out_std)
        # A token's scores and its mix of values are each a product with a whole row, or with a window of it.
        length = setup.rows.seq_length
        self.score_flops = Flops(6 * (q_size + mixed_size) * min(length, sizes.window or length))

        self.rotates = sizes.rope_theta is not None
        if sizes.rope_theta is not None:
            rope = sizes.rotary_dim or sizes.head_dim, sizes.rope_theta, sizes.rope_scaling, sizes.rotary_interleaved
            self.rotary = Rotary(setup, sizes.heads // layout.mp, *rope)
        self.kernel, self.caches = _kernel(setup, sizes, self.kv_heads.own), cache_slots(setup) > 0
        if self.caches:
            self.keys, self.values = cache_tensors(setup, self.kv_heads.own, cache_slots(setup), self.kernel)
            self.write = cache_write(setup.kernels, setup.micro_rows, self.kv_heads.own, length)
        # The kernel keeps q, k, v and its result.
        own_heads = sizes.heads / layout.mp + self.kv_heads.own
        self.kept_bytes += setup.activation_bytes(own_heads * (q_size + mixed_size) / sizes.heads)
        inputs = [mesh.hidden, ROWS, ROWS, *[ROWS] * self.masks_padding, *other_inputs]
        result = Output(mesh.hidden, precision.compute)
        self.run = self.per_rank(mesh, self.local, inputs, result, writes=(KEYS, VALUES) if self.caches else None)

    def add_projections(self, setup: Setup, sizes: AttentionSizes) -> None:
        """Make the weights that `project` uses, and state what it keeps for the backward pass."""
        q_size, kv_size = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        widths = {"q": q_size, "k": kv_size, "v": kv_size}
        if self.has_own_queries:
            self.q = Linear(setup, "q", sizes.hidden_size, widths.pop("q"), "column", sizes.bias, sizes.qkv_std)
        self.qkv = ColumnLinears(setup, sizes.hidden_size, widths, sizes.bias, sizes.qkv_std)
        self.kept_bytes, self.norms_heads = setup.activation_bytes(sizes.hidden_size), sizes.head_norm_eps is not None
        if sizes.head_norm_eps is not None:
            self.q_norm, self.k_norm = setup.gain(sizes.head_dim, "q_norm"), setup.gain(sizes.head_dim, "k_norm")
            self.head_norm = rms_norm(setup.kernels, sizes.head_norm_eps)
            q_and_k = q_size / setup.mesh.layout.mp + self.kv_heads.own * sizes.head_dim
            self.kept_bytes += setup.activation_bytes(q_and_k, self.head_norm.kept_dtype)

    def flops(self) -> Flops:
        return super().flops() + self.score_flops

    def construct(
        self, x: Tensor, positions: Tensor, seeds: Tensor, lengths: Tensor | None = None, *others: Tensor
    ) -> Tensor:
        """`lengths` is read only where the rows mask their padding."""
        if not self.masks_padding:
            return self.run.with_seeds(seeds, x, positions, seeds, *others)
        if lengths is None:
            raise ValueError("This task masks the padding, so the model must pass `lengths` to SelfAttention.")
        return self.run.with_seeds(seeds, x, positions, seeds, lengths, *others)

    def local(self, weights: Weights, x: Tensor, positions: Tensor, seeds: Tensor, *rest: Tensor) -> Tensor:
        lengths, others = (rest[:1], rest[1:]) if self.masks_padding else ((), rest)
        q, k, v = self.project(weights, x, positions, *others)
        if self.caches:
            starts = narrow(positions, 1, 0, 1).reshape(-1)
            self.write(weights[KEYS], self.kernel.as_keys(k, positions), starts)
            self.write(weights[VALUES], self.kernel.as_values(v), starts)
            mixed = self.kernel(q, weights[KEYS], weights[VALUES], positions)
        else:
            q, k, v = self.context.all_to_all(q, 1, 0), self.kv_heads.of_whole_rows(k), self.kv_heads.of_whole_rows(v)
            mixed = self.context.all_to_all(self.kernel(q, k, v, seeds, positions, *lengths), 0, 1)
        return self.out(self.weigh_heads(mixed).reshape(mixed.shape[0], -1), weights)

    def project(self, weights: Weights, x: Tensor, positions: Tensor, *others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v as the kernel takes them, each [tokens, this rank's heads, D]."""
        x = self.tokens.gather(x)
        queries = (self.q(self.query_states(x, *others), weights),) if self.has_own_queries else ()
        q, k, v = queries + self.qkv(x, weights)
        q, k, v = q.reshape(x.shape[0], -1, self.head_dim), self.kv_heads.whole(k), self.kv_heads.whole(v)
        if self.norms_heads:
            q, k = self.head_norm(q, weights["q_norm"]), self.head_norm(k, weights["k_norm"])
        if self.rotates:
            q, k = self.rotary(q, k, self.context.own_part(positions.reshape(-1)))
        return q, k, v

    def query_states(self, x: Tensor, *others: Tensor) -> Tensor:
        """Return what the queries are projected from."""
        return x

    def weigh_heads(self, mixed: Tensor) -> Tensor:
        """Return the heads' results, [tokens, this rank's heads, D], as they go into the output projection."""
        return mixed
