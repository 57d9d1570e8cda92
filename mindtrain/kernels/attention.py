"""Attention with grouped KV heads, under any of the masks in attention_masks.py: fused, or as plain matmuls.

A kernel is called as `kernel(q, k, v, seeds, *mask_inputs)`. q is [rows x queries, heads, D], and k and v are
[rows x keys, kv_heads, D], though v's heads may be narrower. `seeds` are for dropout.
"""

from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.attention_masks import GivenMask, Mask, causal_tile, sample_numbers
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.dropout import HashedDropout
from mindtrain.kernels.stash import Stashing
from mindtrain.operators import as_lengths, count_true, narrow, split_evenly

_MAX_SEQUENCES = 1024
_HEAD_DIM_STEP = 16
_GIVEN_MASK, _TOP_LEFT_CAUSAL, _BOTTOM_RIGHT_CAUSAL, _BAND = 0, 2, 3, 4
_UNLIMITED = 2**31 - 1


@dataclass(frozen=True)
class AttentionShape:
    """One rank's share of the work."""

    heads: int
    head_dim: int
    rows: int
    queries: int
    keys: int
    value_dim: int | None = None
    """The size of v's heads, where that is below `head_dim`."""
    pads_values: bool = False
    """Whether the fused kernel is given narrower values padded to `head_dim`."""
    score_factor: float = 1.0

    @property
    def scale(self) -> float:
        return self.score_factor * self.head_dim**-0.5


def _settings(shape: AttentionShape, mask: Mask, layout: str, sparse_mode: int) -> dict[str, Any]:
    # CANN adds the bias before it scales the scores, so with ALiBi the queries are scaled beforehand instead.
    scale = 1.0 if mask.has_bias else shape.scale
    slides = mask.window is not None and sparse_mode != _GIVEN_MASK
    # All are stated, because the gradient operator has other defaults than the forward one.
    window = {
        "pre_tokens": mask.window - 1 if mask.window and slides else _UNLIMITED,
        "next_tokens": 0 if mask.is_triangular else _UNLIMITED,
        "sparse_mode": _BAND if slides else sparse_mode,
    }
    return {"head_num": shape.heads, "scale_value": scale, "inner_precise": 0, "input_layout": layout, **window}


def widened(x: Tensor, width: int) -> Tensor:
    """Append zeros to each head of x, which is [tokens, heads, D]."""
    if x.shape[2] == width:
        return x
    return ops.concat((x, ops.zeros(x.shape[:2] + (width - x.shape[2],), x.dtype)), 2)


class _Flash(Stashing):
    def __init__(self, shape: AttentionShape) -> None:
        super().__init__()
        self.scale, self.value_dim = shape.scale, shape.value_dim or shape.head_dim
        self.width = shape.head_dim + -shape.head_dim % _HEAD_DIM_STEP
        self.value_width = self.width if shape.pads_values else self.value_dim + -self.value_dim % _HEAD_DIM_STEP
        self.tile = causal_tile()

    def construct(self, q: Tensor, k: Tensor, v: Tensor, seeds: Tensor | None, *mask_inputs: Tensor) -> Tensor:
        q, k, v = widened(q, self.width), widened(k, self.width), widened(v, self.value_width)
        return narrow(self.attend(q, k, v, seeds, *mask_inputs), 2, 0, self.value_dim)


class FlashAttention(_Flash):
    """Row by row. With one sample a row, padding comes last, so the kernel's own causal mode is enough."""

    def __init__(self, shape: AttentionShape, mask: Mask, dropout: HashedDropout | None) -> None:
        super().__init__(shape)
        self.mask, self.dropout = mask, dropout
        self.keep = 1.0 if dropout is None else 1 - dropout.rate
        mode = _TOP_LEFT_CAUSAL if mask.is_only_causal else _GIVEN_MASK
        self.flash = internals.FlashAttentionScore(keep_prob=self.keep, **_settings(shape, mask, "BSND", mode))
        self.kept_bytes = shape.rows * shape.queries * shape.keys * isinstance(mask, GivenMask)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, seeds: Tensor, *mask_inputs: Tensor) -> Tensor:
        rows = mask_inputs[0].shape[0]
        blocked = self.tile if self.mask.is_only_causal else self.mask.blocked(*mask_inputs)
        bias = kept = None
        if self.mask.has_bias:
            q, bias = q * self.scale, self.mask.bias(q.dtype, *mask_inputs)
        q_shape, k_shape = (rows, -1) + q.shape[1:], (rows, -1) + k.shape[1:]
        v = v.reshape((rows, -1) + v.shape[1:])
        if self.dropout is not None:
            kept = self.dropout.packed_mask(q, seeds).reshape(rows, q.shape[1], q.shape[0] // rows, -1)
            # The kernel scales up every row, also one that drops nothing.
            v = v * ops.cast(1 - ops.cast(seeds == 0, ms.float32) * (1 - self.keep), v.dtype).reshape(-1, 1, 1, 1)
        qkv = self.stash(q.reshape(q_shape)), self.stash(k.reshape(k_shape)), self.stash(v)
        mixed = self.flash(*qkv, bias, kept, None, blocked)[3]
        return mixed.reshape(q.shape[:2] + (self.value_width,))


class _CallWithLengths(nn.Cell):
    """Saves the lengths as tensors. The stock gradient saves tuples, at a host operator for each entry."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.flash = internals.FlashAttentionScore(**settings)
        self.flash_grad = internals.FlashAttentionScoreGrad(**settings)

    def construct(self, q: Tensor, k: Tensor, v: Tensor, tile: Tensor, ends: Tensor) -> Any:
        return self.flash(q, k, v, None, None, None, tile, None, ends, ends)

    def bprop(self, q: Tensor, k: Tensor, v: Tensor, tile: Tensor, ends: Tensor, out: Any, dout: Any) -> Any:
        grads = self.flash_grad(
            q, k, v, dout[3], None, None, None, tile, out[0], out[1], out[2], out[3], None, ends, ends
        )
        return grads[0], grads[1], grads[2], tile, ends


class PackedFlashAttention(_Flash):
    """Attention over rows that hold several samples, which the kernel is given as cumulative lengths.

    The list has a fixed size, so that the graph is static. Its unused entries come last and repeat the end, and CANN
    leaves those out. Queries and keys share the list, which CANN's fastest backward kernel needs.
    """

    def __init__(self, shape: AttentionShape, mask: Mask) -> None:
        super().__init__(shape)
        self.call = _CallWithLengths(_settings(shape, mask, "TND", _BOTTOM_RIGHT_CAUSAL))
        rows_that_fit = _MAX_SEQUENCES // mask.most_samples
        rows_a_call = max(n for n in range(1, rows_that_fit + 1) if shape.rows % n == 0)
        self.calls = shape.rows // rows_a_call
        self.slot_numbers = Tensor(np.arange(rows_a_call * mask.most_samples, dtype=np.int32).reshape(-1, 1) + 1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        if self.calls == 1:
            return self.attend_once(q, k, v, positions)
        parts = zip(*[split_evenly(whole, self.calls, 0) for whole in (q, k, v, positions)])
        return ops.concat([self.attend_once(part[0], part[1], part[2], part[3]) for part in parts])

    def attend_once(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        ends = count_true(sample_numbers(positions.reshape(1, -1)) <= self.slot_numbers, 1)
        # CANN reads the list on the host. The compiler merges every layer's copy of it into one.
        return self.call(self.stash(q), self.stash(k), self.stash(v), self.tile, as_lengths(ends))[3]


class PortableAttention(nn.Cell):
    cheap_to_recompute = True
    kept_kind = "scores"

    def __init__(
        self, shape: AttentionShape, mask: Mask, softmax_dtype: ms.dtype.Type, dropout: HashedDropout | None
    ) -> None:
        super().__init__()
        self.mask, self.dropout = mask, dropout
        self.scale = shape.scale
        self.softmax_dtype = softmax_dtype
        scores = shape.rows * shape.heads * shape.queries * shape.keys
        self.kept_bytes, self.passing_bytes = 6 * scores, 8 * scores
        self.blocked_score = -3e4 if softmax_dtype == ms.float16 else -1e30

    def construct(self, q: Tensor, k: Tensor, v: Tensor, seeds: Tensor | None, *mask_inputs: Tensor) -> Tensor:
        rows = mask_inputs[0].shape[0]
        queries, heads, kv_heads, head_dim = q.shape[0] // rows, q.shape[1], k.shape[1], k.shape[2]
        # A KV head's queries are stacked along the sequence axis, so k and v need no repeating.
        stacked = self.heads_first(q * self.scale, rows).reshape(rows, kv_heads, -1, head_dim)
        scores = ops.BatchMatMul(transpose_b=True)(stacked, self.heads_first(k, rows))
        masked = ops.cast(scores, self.softmax_dtype).reshape(rows, heads, queries, -1) + self.added(*mask_inputs)
        weights = ops.cast(ops.Softmax()(masked.reshape(-1, scores.shape[3])), v.dtype)
        if self.dropout is not None:
            weights = self.dropout(weights, seeds)
        mixed = ops.BatchMatMul()(weights.reshape(scores.shape), self.heads_first(v, rows))
        return ops.transpose(mixed.reshape(rows, heads, queries, -1), (0, 2, 1, 3)).reshape(q.shape[:2] + v.shape[2:])

    def heads_first(self, x: Tensor, rows: int) -> Tensor:
        return ops.transpose(x.reshape((rows, -1) + x.shape[1:]), (0, 2, 1, 3))

    def added(self, *mask_inputs: Tensor) -> Tensor:
        penalty = ops.cast(self.mask.blocked(*mask_inputs), self.softmax_dtype) * self.blocked_score
        return penalty + self.mask.bias(self.softmax_dtype, *mask_inputs) if self.mask.has_bias else penalty


def attention(
    choice: KernelChoice,
    shape: AttentionShape,
    mask: Mask,
    dtype: ms.dtype.Type,
    softmax_dtype: ms.dtype.Type,
    dropout: HashedDropout | None = None,
    name: str = "Attention",
) -> nn.Cell:
    """`name` is what the log calls this attention."""
    samples, longest = mask.most_samples, max(shape.queries, shape.keys)
    limits = {
        "use_flash_attention is False": not choice.flash_attention,
        f"its dropout needs a seq_length that 8 divides, not {shape.keys}": dropout is not None and shape.keys % 8 > 0,
        "compute_dtype is float32, and the kernel takes float16 or bfloat16": (
            dtype == ms.float32 and not choice.verifies
        ),
        f"head size {shape.head_dim} is above 512": shape.head_dim > 512,
        f"{shape.heads} heads a rank are more than 256": shape.heads > 256,
        f"{shape.rows} rows a micro-batch are more than 2,000": shape.rows > 2000,
        f"seq_length {longest} is above 512k": longest > 512 * 1024,
        f"a row holds {samples} samples, more than {_MAX_SEQUENCES:,}": samples > _MAX_SEQUENCES,
    }
    if not choice.fuses(name, limits):
        return PortableAttention(shape, mask, softmax_dtype, dropout)
    if shape.head_dim % _HEAD_DIM_STEP:
        choice.note(f"Flash attention pads head size {shape.head_dim} to a multiple of {_HEAD_DIM_STEP}.")
    # Lengths spare the kernel all work between samples, but its bias and dropout then have no fixed shape.
    by_lengths = samples > 1 and dropout is None and not mask.has_bias
    return PackedFlashAttention(shape, mask) if by_lengths else FlashAttention(shape, mask, dropout)
