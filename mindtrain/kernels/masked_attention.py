"""Attention with no order, under an explicit mask: among an image's patches, or from text to images.

q is [rows x S1, heads, D], k and v are [rows x S2, kv_heads, D], and `blocked` is bool [rows, 1, S1, S2].
Every query must be left at least one key. `seeds` are for dropout, which needs an S2 that 8 divides.
"""

from dataclasses import dataclass

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.dropout import HashedDropout

_NO_WINDOW = 2**31 - 1
_HEAD_DIM_STEP = 16


@dataclass(frozen=True)
class MaskedShape:
    """One rank's share of the work."""

    heads: int
    head_dim: int
    rows: int
    queries: int
    keys: int


class FlashMaskedAttention(nn.Cell):
    def __init__(self, shape: MaskedShape, dropout: HashedDropout | None) -> None:
        super().__init__()
        self.dropout, self.keep = dropout, 1.0 if dropout is None else 1 - dropout.rate
        self.head_dim, self.padding = shape.head_dim, -shape.head_dim % _HEAD_DIM_STEP
        self.flash = internals.FlashAttentionScore(
            head_num=shape.heads,
            keep_prob=self.keep,
            scale_value=shape.head_dim**-0.5,
            pre_tokens=_NO_WINDOW,
            next_tokens=_NO_WINDOW,
            inner_precise=0,
            input_layout="BSND",
            sparse_mode=0,
        )
        self.kept_bytes = shape.rows * shape.queries * shape.keys

    def construct(self, q: Tensor, k: Tensor, v: Tensor, blocked: Tensor, seeds: Tensor | None) -> Tensor:
        rows, kept = blocked.shape[0], None
        values = self.by_row(v, rows)
        if self.dropout is not None and seeds is not None:
            kept = self.dropout.packed_mask(q, seeds).reshape(rows, q.shape[1], blocked.shape[2], -1)
            # Undo the kernel's scaling up in the rows that drop nothing.
            undone = ops.cast(seeds == 0, ms.float32) * (self.keep - 1) + 1
            values = values * ops.cast(undone, v.dtype).reshape(rows, 1, 1, 1)
        mixed = self.flash(self.by_row(q, rows), self.by_row(k, rows), values, None, kept, None, blocked)
        return (ops.narrow(mixed[3], 3, 0, self.head_dim) if self.padding else mixed[3]).reshape(q.shape)

    def by_row(self, x: Tensor, rows: int) -> Tensor:
        if self.padding:
            x = ops.concat((x, ops.zeros((x.shape[0], x.shape[1], self.padding), x.dtype)), 2)
        return x.reshape(rows, -1, x.shape[1], x.shape[2])


class PortableMaskedAttention(nn.Cell):
    cheap_to_recompute = True

    def __init__(self, shape: MaskedShape, softmax_dtype: ms.dtype.Type, dropout: HashedDropout | None) -> None:
        super().__init__()
        self.scale, self.softmax_dtype, self.dropout = shape.head_dim**-0.5, softmax_dtype, dropout
        self.blocked_score = -3e4 if softmax_dtype == ms.float16 else -1e30
        scores = shape.rows * shape.heads * shape.queries * shape.keys
        self.kept_bytes, self.passing_bytes = 6 * scores, 8 * scores

    def construct(self, q: Tensor, k: Tensor, v: Tensor, blocked: Tensor, seeds: Tensor | None) -> Tensor:
        rows, _, queries, keys = blocked.shape
        # All the query heads of one KV head are one matrix, so k and v need no repeating.
        grouped = _by_head(q * self.scale, rows).reshape(rows, k.shape[1], -1, q.shape[2])
        scores = ops.BatchMatMul(transpose_b=True)(grouped, _by_head(k, rows))
        penalty = ops.cast(blocked, self.softmax_dtype) * self.blocked_score
        masked = ops.cast(scores, self.softmax_dtype).reshape(rows, -1, queries, keys) + penalty
        weights = ops.cast(ops.Softmax()(masked), v.dtype)
        if self.dropout is not None:
            weights = self.dropout(weights.reshape(-1, keys), seeds)
        mixed = ops.BatchMatMul()(weights.reshape(scores.shape), _by_head(v, rows))
        return ops.transpose(mixed.reshape(rows, -1, queries, q.shape[2]), (0, 2, 1, 3)).reshape(q.shape)


def _by_head(x: Tensor, rows: int) -> Tensor:
    return ops.transpose(x.reshape(rows, -1, x.shape[1], x.shape[2]), (0, 2, 1, 3))


def masked_attention(
    choice: KernelChoice,
    name: str,
    shape: MaskedShape,
    dtype: ms.dtype.Type,
    softmax_dtype: ms.dtype.Type,
    dropout: HashedDropout | None = None,
) -> nn.Cell:
    """`name` is what the log calls this attention."""
    limits = {
        "use_flash_attention is False": not choice.flash_attention,
        "compute_dtype is float32": dtype == ms.float32 and not choice.verifies,
        "it has over 256 heads a rank, or a head size above 512": shape.heads > 256 or shape.head_dim > 512,
        "it has over 2,000 sequences a micro-batch, or one above 512k": (
            shape.rows > 2000 or max(shape.queries, shape.keys) > 512 * 1024
        ),
    }
    if choice.fuses(name, limits):
        return FlashMaskedAttention(shape, dropout)
    return PortableMaskedAttention(shape, softmax_dtype, dropout)
