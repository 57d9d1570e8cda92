"""Causal attention with grouped KV heads, in which packed samples never see each other.

q is [tokens, heads, D] and k and v are [tokens, kv_heads, D], for whole rows laid end to end.
With a cache, k and v are its slots. `positions` decide what each query sees, and `seeds` are for dropout.
"""

import functools
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.dropout import HashedDropout
from mindtrain.kernels.score_rules import AttentionShape, ScoreRules, sample_numbers

_MAX_SEQUENCES = 1024
_HEAD_DIM_STEP = 16
_GIVEN_MASK, _TOP_LEFT_CAUSAL, _BOTTOM_RIGHT_CAUSAL = 0, 2, 3
_UNLIMITED = 2**31 - 1


@functools.cache
def _causal_tile() -> Tensor:
    """The kernel's causal modes read this fixed tile, whatever the sequence length. 1 discards."""
    return Tensor(np.triu(np.ones((2048, 2048), np.uint8), 1))


def _settings(shape: AttentionShape, layout: str, sparse_mode: int) -> dict[str, Any]:
    # CANN adds the bias before it scales the scores, so with ALiBi the queries are scaled beforehand instead.
    scale = 1.0 if shape.slopes else shape.head_dim**-0.5
    # All are stated, because the gradient operator has other defaults than the forward one.
    window = {
        "pre_tokens": _UNLIMITED,
        "next_tokens": _UNLIMITED if shape.cache_length else 0,
        "sparse_mode": sparse_mode,
    }
    return {"head_num": shape.heads, "scale_value": scale, "inner_precise": 0, "input_layout": layout, **window}


class _Flash(nn.Cell):
    def __init__(self, shape: AttentionShape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.padding = -shape.head_dim % _HEAD_DIM_STEP
        self.tile = _causal_tile()

    def construct(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, seeds: Tensor) -> Tensor:
        mixed = self.attend(self.widen(q), self.widen(k), self.widen(v), positions, seeds)
        return ops.narrow(mixed, 2, 0, self.head_dim) if self.padding else mixed

    def widen(self, x: Tensor) -> Tensor:
        if x.shape[2] == self.head_dim + self.padding:
            return x
        return ops.concat((x, ops.zeros(x.shape[:2] + (self.padding,), x.dtype)), 2)


class FlashAttention(_Flash):
    """Row by row. With one sample a row, padding comes last, so the kernel's own causal mode is enough."""

    def __init__(self, shape: AttentionShape, dropout: HashedDropout | None) -> None:
        super().__init__(shape)
        self.rules, self.dropout = ScoreRules(shape), dropout
        self.keep = 1.0 if dropout is None else 1 - dropout.rate
        mode = _TOP_LEFT_CAUSAL if self.rules.is_only_causal else _GIVEN_MASK
        self.flash = internals.FlashAttentionScore(keep_prob=self.keep, **_settings(shape, "BSND", mode))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, seeds: Tensor) -> Tensor:
        rows, length = positions.shape
        mask = self.tile if self.rules.is_only_causal else self.rules.blocked(positions)
        bias = kept = None
        if self.rules.has_bias:
            q, bias = q * self.head_dim**-0.5, self.rules.bias(positions, q.dtype)
        q_shape, kv_shape = (rows, length) + q.shape[1:], (rows, -1) + k.shape[1:]
        v = v.reshape(kv_shape)
        if self.dropout is not None:
            kept = self.dropout.packed_mask(q, seeds).reshape(rows, q.shape[1], length, -1)
            # The kernel scales up every row, also one that drops nothing.
            v = v * ops.cast(1 - ops.cast(seeds == 0, ms.float32) * (1 - self.keep), v.dtype).reshape(-1, 1, 1, 1)
        return self.flash(q.reshape(q_shape), k.reshape(kv_shape), v, bias, kept, None, mask)[3].reshape(q.shape)


class _CallWithLengths(nn.Cell):
    """Saves the lengths as tensors. The stock gradient saves tuples, at a host operator for each entry."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.flash = internals.FlashAttentionScore(**settings)
        self.flash_grad = internals.FlashAttentionScoreGrad(**settings)

    def construct(self, q: Tensor, k: Tensor, v: Tensor, tile: Tensor, q_ends: Tensor, kv_ends: Tensor) -> Any:
        return self.flash(q, k, v, None, None, None, tile, None, q_ends, kv_ends)

    def bprop(
        self, q: Tensor, k: Tensor, v: Tensor, tile: Tensor, q_ends: Tensor, kv_ends: Tensor, out: Any, dout: Any
    ) -> Any:
        grads = self.flash_grad(
            q, k, v, dout[3], None, None, None, tile, out[0], out[1], out[2], out[3], None, q_ends, kv_ends
        )
        return grads[0], grads[1], grads[2], tile, q_ends, kv_ends


class PackedFlashAttention(_Flash):
    """Several samples a row, passed as cumulative lengths.

    The list of lengths has a fixed size, so that the graph is static. The kernel allows a sequence
    with no queries but not one with no keys, so the list's unused entries are given spare zero keys.
    """

    def __init__(self, shape: AttentionShape) -> None:
        super().__init__(shape)
        self.call = _CallWithLengths(_settings(shape, "TND", _BOTTOM_RIGHT_CAUSAL))
        rows_that_fit = (_MAX_SEQUENCES - 1) // shape.rows.max_documents
        rows_a_call = max(n for n in range(1, rows_that_fit + 1) if shape.micro_rows % n == 0)
        self.calls = shape.micro_rows // rows_a_call
        self.slots = rows_a_call * shape.rows.max_documents + 1
        self.slot_numbers = Tensor(np.arange(1, self.slots + 1, dtype=np.int32))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, seeds: Tensor) -> Tensor:
        if self.calls == 1:
            return self.attend_once(q, k, v, positions)
        split = ops.Split(0, self.calls)
        parts = zip(split(q), split(k), split(v), split(positions))
        return ops.concat([self.attend_once(part[0], part[1], part[2], part[3]) for part in parts])

    def attend_once(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        samples = sample_numbers(positions.reshape(-1))
        q_ends = ops.cast(samples.reshape(1, -1) <= self.slot_numbers.reshape(-1, 1), ms.int32).sum(1)
        unused = ops.cast(self.slot_numbers > samples.max(), ms.int32)
        kv_ends = q_ends + unused * self.slot_numbers
        spare = ops.zeros((self.slots,) + k.shape[1:], k.dtype)
        k, v = ops.concat((k, spare)), ops.concat((v, spare))
        q_ends, kv_ends = ops.cast(q_ends, ms.int64), ops.cast(kv_ends, ms.int64)
        return self.call(q, k, v, self.tile, q_ends, kv_ends)[3]


class PortableAttention(nn.Cell):
    """Plain matmuls, with the mask worked out on the device."""

    cheap_to_recompute = True

    def __init__(self, shape: AttentionShape, softmax_dtype: ms.dtype.Type, dropout: HashedDropout | None) -> None:
        super().__init__()
        self.rules, self.dropout = ScoreRules(shape), dropout
        self.scale, self.padding = shape.head_dim**-0.5, 0
        self.softmax_dtype = softmax_dtype
        scores = shape.micro_rows * shape.heads * shape.rows.seq_length * shape.keys
        self.kept_bytes, self.passing_bytes = 6 * scores, 8 * scores
        self.blocked_score = -3e4 if softmax_dtype == ms.float16 else -1e30

    def construct(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, seeds: Tensor) -> Tensor:
        rows, length = positions.shape
        heads, kv_heads, head_dim = q.shape[1], k.shape[1], k.shape[2]
        # A KV head's queries are stacked along the sequence axis, so k and v need no repeating.
        stacked = self.heads_first(q * self.scale, rows).reshape(rows, kv_heads, -1, head_dim)
        scores = ops.BatchMatMul(transpose_b=True)(stacked, self.heads_first(k, rows))
        masked = ops.cast(scores, self.softmax_dtype).reshape(rows, heads, length, -1) + self.added(positions)
        weights = ops.cast(ops.Softmax()(masked), v.dtype)
        if self.dropout is not None:
            weights = self.dropout(weights.reshape(-1, length), seeds)
        mixed = ops.BatchMatMul()(weights.reshape(scores.shape), self.heads_first(v, rows))
        return ops.transpose(mixed.reshape(rows, heads, length, head_dim), (0, 2, 1, 3)).reshape(q.shape)

    def heads_first(self, x: Tensor, rows: int) -> Tensor:
        return ops.transpose(x.reshape((rows, -1) + x.shape[1:]), (0, 2, 1, 3))

    def added(self, positions: Tensor) -> Tensor:
        mask = ops.cast(self.rules.blocked(positions), self.softmax_dtype) * self.blocked_score
        return mask + self.rules.bias(positions, self.softmax_dtype) if self.rules.has_bias else mask


def attention(
    choice: KernelChoice,
    shape: AttentionShape,
    dtype: ms.dtype.Type,
    softmax_dtype: ms.dtype.Type,
    dropout: HashedDropout | None = None,
) -> nn.Cell:
    samples = shape.rows.max_documents
    limits = {
        "use_flash_attention is False": not choice.flash_attention,
        f"its dropout needs a seq_length that 8 divides, not {shape.keys}": dropout is not None and shape.keys % 8 > 0,
        "compute_dtype is float32, and the kernel takes float16 or bfloat16": (
            dtype == ms.float32 and not choice.verifies
        ),
        f"head size {shape.head_dim} is above 512": shape.head_dim > 512,
        f"{shape.heads} heads a rank are more than 256": shape.heads > 256,
        f"{shape.micro_rows} rows a micro-batch are more than 2,000": shape.micro_rows > 2000,
        f"seq_length {shape.rows.seq_length} is above 512k": shape.rows.seq_length > 512 * 1024,
        f"a row holds {samples} samples, more than {_MAX_SEQUENCES - 1:,}": samples >= _MAX_SEQUENCES,
    }
    if not choice.fuses("Attention", limits):
        return PortableAttention(shape, softmax_dtype, dropout)
    if shape.head_dim % _HEAD_DIM_STEP:
        choice.note(f"Flash attention pads head size {shape.head_dim} to a multiple of {_HEAD_DIM_STEP}.")
    # Lengths spare the kernel all work between samples, but its bias and dropout then have no fixed shape.
    by_lengths = samples > 1 and dropout is None and not shape.slopes
    return PackedFlashAttention(shape) if by_lengths else FlashAttention(shape, dropout)
