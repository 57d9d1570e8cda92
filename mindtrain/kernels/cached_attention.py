"""Attention that reads a KV cache where it lies: CANN's inference kernel, or plain matmuls.

A kernel is called as `kernel(q, keys, values, mask_input)`. q is [rows x queries, heads, D], and the caches are
[rows, kv_heads, slots, width]. Each kernel states its `width` and `value_width`, and makes a slot's contents with
`as_keys` and `as_values`, so that nothing is done to the whole cache for each token.
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.attention import AttentionShape, PortableAttention, widened
from mindtrain.kernels.attention_masks import CachedMask, Mask, causal_tile
from mindtrain.kernels.choice import KernelChoice
from mindtrain.operators import narrow, to_host

_WIDTH_STEP = 16
_GIVEN_MASK, _BOTTOM_RIGHT_CAUSAL, _BAND = 0, 3, 4
_HIGH_PRECISION = 0
_EXACT_INTEGERS = 256
"""bfloat16 holds every integer up to this."""
_ALIBI_COLUMNS = 4


def _heads_first(x: Tensor, rows: int) -> Tensor:
    """From [rows x tokens, heads, D], return [rows, heads, tokens, D]."""
    if x.shape[0] == rows:
        return x.reshape(rows, x.shape[1], 1, x.shape[2])
    return ops.transpose(x.reshape((rows, -1) + x.shape[1:]), (0, 2, 1, 3))


def _tokens_first(x: Tensor) -> Tensor:
    by_token = x if x.shape[2] == 1 else ops.transpose(x, (0, 2, 1, 3))
    return by_token.reshape(-1, x.shape[1], x.shape[3])


def _width(head_dim: int, mask: Mask) -> int:
    needed = head_dim + _ALIBI_COLUMNS * mask.has_bias
    return needed + -needed % _WIDTH_STEP


class _AlibiColumns(nn.Cell):
    """Further columns of q and k, whose product is a head's slope times the key's position.

    The kernel's own bias would need an entry for every slot. The softmax cannot tell this from ALiBi, as the two differ
    by a constant for each query. Both factors are sums of two terms, because 16 bits cannot hold either exactly.
    """

    def __init__(self, slopes: np.ndarray, tokens: int, dtype: ms.dtype.Type) -> None:
        super().__init__()
        held_as = ms.dtype_to_nptype(dtype)
        rounded = slopes.astype(held_as).astype(np.float64)
        terms = np.stack([rounded, rounded, slopes - rounded, slopes - rounded], 1)
        self.of_queries = Tensor(np.tile(terms, (tokens, 1, 1)).astype(held_as))

    def of_keys(self, k: Tensor, positions: Tensor) -> Tensor:
        places = ops.cast(positions, ms.float32).reshape(-1, 1, 1)
        coarse = ops.floor(places / _EXACT_INTEGERS) * _EXACT_INTEGERS
        return ops.tile(ops.cast(ops.concat((coarse, places - coarse), 2), k.dtype), (1, k.shape[1], 2))


class FusedCachedAttention(nn.Cell):
    """Under a causal mask, the kernel is told how many slots of each row are filled, and reads no others."""

    def __init__(self, shape: AttentionShape, kv_heads: int, mask: Mask, dtype: ms.dtype.Type) -> None:
        super().__init__()
        self.rows, self.queries, self.value_dim = shape.rows, shape.queries, shape.value_dim or shape.head_dim
        # The kernel takes keys and values of one shape.
        self.width = self.value_width = _width(shape.head_dim, mask)
        self.mask, self.has_alibi, self.is_causal = mask, mask.has_bias, isinstance(mask, CachedMask)
        # A row's only query is its newest token, which sees every filled slot within its window.
        self.tile = causal_tile() if self.is_causal and shape.queries > 1 else None
        sparse: dict[str, int] = {"sparse_mode": _GIVEN_MASK if self.tile is None else _BOTTOM_RIGHT_CAUSAL}
        if mask.window and self.tile is not None:
            sparse = {"sparse_mode": _BAND, "pre_tokens": mask.window - 1, "next_tokens": 0}
        # With one query a row the kernel ignores its sparse mode, so a window must then be a mask.
        self.masks_window = mask.window is not None and self.tile is None
        if self.has_alibi:
            self.alibi = _AlibiColumns(np.array(mask.head_slopes) / shape.scale, shape.rows * shape.queries, dtype)
        self.attend = internals.FusedInferAttentionScore(
            num_heads=shape.heads,
            num_key_value_heads=kv_heads,
            scale_value=shape.scale,
            input_layout="BNSD",
            inner_precise=_HIGH_PRECISION,
            **sparse,
        )

    def as_keys(self, k: Tensor, positions: Tensor | None) -> Tensor:
        return self.by_head(k, self.alibi.of_keys(k, positions)) if self.has_alibi else self.by_head(k)

    def as_values(self, v: Tensor) -> Tensor:
        return self.by_head(v)

    def construct(self, q: Tensor, keys: Tensor, values: Tensor, mask_input: Tensor) -> Tensor:
        q = self.by_head(q, self.alibi.of_queries) if self.has_alibi else self.by_head(q)
        blocked, filled = mask_input, None
        if self.is_causal:
            blocked = self.mask.blocked(mask_input) if self.masks_window else self.tile
            # CANN reads the lengths on the host. The compiler merges every layer's copy of them into one.
            filled = to_host(narrow(mask_input, 1, 0, 1).reshape(-1) + self.queries)
        mixed = self.attend(q, (keys,), (values,), None, blocked, None, filled)[0]
        return narrow(_tokens_first(mixed), 2, 0, self.value_dim)

    def by_head(self, x: Tensor, *columns: Tensor) -> Tensor:
        """Append `columns` and then zeros to each head, and put the heads first."""
        joined = ops.concat((x,) + columns, 2) if len(columns) > 0 else x
        return _heads_first(widened(joined, self.width), self.rows)


class PortableCachedAttention(PortableAttention):
    """It scores every slot and masks the empty ones, but it copies none of them."""

    def __init__(self, shape: AttentionShape, mask: Mask, softmax_dtype: ms.dtype.Type) -> None:
        super().__init__(shape, mask, softmax_dtype, None)
        self.rows, self.width, self.value_width = shape.rows, shape.head_dim, shape.value_dim or shape.head_dim

    def as_keys(self, k: Tensor, positions: Tensor | None) -> Tensor:
        return _heads_first(k, self.rows)

    def as_values(self, v: Tensor) -> Tensor:
        return _heads_first(v, self.rows)

    def construct(self, q: Tensor, keys: Tensor, values: Tensor, mask_input: Tensor) -> Tensor:  # type: ignore[override]
        queries = _heads_first(q * self.scale, self.rows)
        scores = ops.BatchMatMul(transpose_b=True)(queries.reshape(keys.shape[:2] + (-1, self.width)), keys)
        masked = ops.cast(scores, self.softmax_dtype).reshape(queries.shape[:3] + (-1,)) + self.added(mask_input)
        weights = ops.cast(ops.Softmax()(masked), values.dtype).reshape(scores.shape)
        return _tokens_first(ops.BatchMatMul()(weights, values).reshape(queries.shape[:3] + (-1,)))


def cached_attention(
    choice: KernelChoice,
    shape: AttentionShape,
    kv_heads: int,
    mask: Mask,
    dtype: ms.dtype.Type,
    softmax_dtype: ms.dtype.Type,
    name: str = "Attention",
) -> nn.Cell:
    """No limit depends on the number of queries, because prefill and decode must agree on what a slot holds."""
    width, most_alibi_slots = _width(shape.head_dim, mask), _EXACT_INTEGERS**2
    limits = {
        "use_flash_attention is False": not choice.flash_attention,
        "compute_dtype is float32, and the kernel takes float16 or bfloat16": (
            dtype == ms.float32 and not choice.verifies
        ),
        f"head size {shape.head_dim} needs {width} columns, more than 512": width > 512,
        f"{shape.heads} heads a rank are more than 256": shape.heads > 256,
        f"{shape.heads // kv_heads} heads share a KV head, more than 64": shape.heads > 64 * kv_heads,
        f"{shape.rows:,} prompts at once are more than 65,535": shape.rows > 65535,
        f"{shape.keys:,} slots are more than 20M": shape.keys > 20 * 2**20,
        f"ALiBi over {shape.keys:,} slots is more than {most_alibi_slots:,}": (
            mask.has_bias and shape.keys > most_alibi_slots
        ),
    }
    if not choice.fuses(f"{name} over the KV cache", limits):
        return PortableCachedAttention(shape, mask, softmax_dtype)
    if width > shape.head_dim:
        choice.note(f"The KV cache pads head size {shape.head_dim} to {width}.")
    return FusedCachedAttention(shape, kv_heads, mask, dtype)
