"""Flash attention and its gradient.

The forward pass stores each row's softmax maximum and sum, and the backward pass rebuilds the probabilities from them
and uses the saved output, as the real kernel does. A graph that saves the wrong tensors gets a wrong gradient here too.
"""

from typing import Annotated

import numpy as np

from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.attention_call import AttentionCall
from mindtrain.rehearsal.card.kernels.registry import (
    AlikeOut,
    Floats,
    Ints,
    Out,
    Parameter,
    Statistic,
    StatisticOut,
    Stored,
    aclnn,
)
from mindtrain.rehearsal.card.tensors import FLOAT32, Array

_Mask = Annotated[Array, Parameter(dtypes=(np.dtype(np.bool_), np.dtype(np.uint8)))]
_DropMask = Annotated[Array, Parameter(dtypes=(np.dtype(np.uint8),))]
_Results = tuple[Array | None, ...]
_DISCARDED_SCORE = np.float32(-1e30)


def _times_kv(x: Array, kv: Array) -> Array:
    """Multiply [N, S, A] by [KV heads, A, B]. A KV head's queries are stacked, so that kv needs no repeating."""
    return (x.reshape(len(kv), -1, x.shape[2]) @ kv).reshape(*x.shape[:2], kv.shape[2])


def _summed_over_queries(scores: Array, x: Array, kv_heads: int) -> Array:
    """Reduce [N, S1, S2] and [N, S1, D] to [KV heads, S2, D]."""
    return scores.reshape(kv_heads, -1, scores.shape[2]).swapaxes(1, 2) @ x.reshape(kv_heads, -1, x.shape[2])


def _scores(call: AttentionCall, sequence: int, q: Array, k: Array) -> Array:
    scores = _times_kv(q, k.swapaxes(1, 2))
    # CANN scales the bias along with the products.
    if call.bias is not None:
        scores += call.bias[sequence % len(call.bias)]
    scores *= call.scale
    discarded = call.discarded(sequence, *scores.shape[1:])
    if discarded is not None:
        np.copyto(scores, _DISCARDED_SCORE, where=discarded)
    return scores


def _dropped(call: AttentionCall, sequence: int, x: Array) -> Array:
    """Apply the dropout mask, which has one bit for each score.

    The lowest bit of a byte is assumed to be for its first key.
    """
    if call.drop_mask is None:
        return x
    return x * np.unpackbits(call.drop_mask[sequence], axis=-1, bitorder="little") / call.keep_prob


def _output_shape(q: Array, k: Array, v: Array) -> Ints:
    return (*q.shape[:-1], q.shape[-1] * v.shape[-1] // k.shape[-1])


def _forward(call: AttentionCall, q: Array, k: Array, v: Array) -> _Results:
    call.check(q, k, v)
    kv_heads = call.kv_heads(q, k)
    peak, total = np.zeros((2, *call.statistic_shape(q)), FLOAT32)
    y = np.zeros(_output_shape(q, k, v), FLOAT32)
    qs, ys = (call.sequences(x, call.heads, call.q_ends) for x in (q, y))
    ks, vs = (call.sequences(x, kv_heads, call.kv_ends) for x in (k, v))
    peaks, totals = call.statistic_sequences(peak), call.statistic_sequences(total)
    for n in range(len(qs)):
        if not qs[n].size:
            continue
        weights = _scores(call, n, qs[n], ks[n])
        peaks[n][...] = weights.max(2, keepdims=True)
        weights -= peaks[n][..., :1]
        np.exp(weights, out=weights)
        totals[n][...] = weights.sum(2, keepdims=True)
        ys[n][...] = _times_kv(_dropped(call, n, weights), vs[n]) / totals[n][..., :1]
    return peak, total, None, y


def _backward(
    call: AttentionCall, q: Array, k: Array, v: Array, dy: Array, peak: Array, total: Array, y: Array
) -> _Results:
    call.check(q, k, v)
    require(dy.shape == y.shape == _output_shape(q, k, v), "dy and the saved output have the output's shape")
    require(peak.shape == total.shape == call.statistic_shape(q), "the max and sum are [B, N, S1, 8] or [T, N, 8]")
    kv_heads = call.kv_heads(q, k)
    dq, dk, dv = (np.zeros(x.shape, FLOAT32) for x in (q, k, v))
    qs, ys, dys, dqs = (call.sequences(x, call.heads, call.q_ends) for x in (q, y, dy, dq))
    ks, vs, dks, dvs = (call.sequences(x, kv_heads, call.kv_ends) for x in (k, v, dk, dv))
    peaks, totals = call.statistic_sequences(peak), call.statistic_sequences(total)
    for n in range(len(qs)):
        if not qs[n].size:
            continue
        weights = _scores(call, n, qs[n], ks[n])
        weights -= peaks[n][..., :1]
        np.exp(weights, out=weights)
        weights /= totals[n][..., :1]
        d_scores = _dropped(call, n, _times_kv(dys[n], vs[n].swapaxes(1, 2)))
        d_scores -= (dys[n] * ys[n]).sum(2, keepdims=True)
        d_scores *= weights
        dqs[n][...] = call.scale * _times_kv(d_scores, ks[n])
        dks[n][...] = call.scale * _summed_over_queries(d_scores, qs[n], kv_heads)
        dvs[n][...] = _summed_over_queries(_dropped(call, n, weights), dys[n], kv_heads)
    return dq, dk, dv, None


@aclnn("FlashAttentionScore", needs_910b=True)
def attend(
    q: Floats, k: Floats, v: Floats,
    bias: Floats | None, drop_mask: _DropMask | None, padding_mask: Stored | None, mask: _Mask | None,
    prefix: Ints | None,
    scale: float, keep_prob: float, pre_tokens: int, next_tokens: int, heads: int, layout: str,
    _inner_precise: int, sparse_mode: int,
    peak: StatisticOut, total: StatisticOut, _softmax: Out | None, y: AlikeOut,
) -> _Results:  # fmt: skip
    settings = scale, keep_prob, pre_tokens, next_tokens, heads, layout, sparse_mode
    return _forward(AttentionCall(bias, drop_mask, padding_mask, mask, prefix, (), (), *settings), q, k, v)


@aclnn("FlashAttentionVarLenScore", needs_910b=True)
def attend_packed(
    q: Floats, k: Floats, v: Floats,
    bias: Floats | None, drop_mask: _DropMask | None, padding_mask: Stored | None, mask: _Mask | None,
    prefix: Ints | None, q_ends: Ints, kv_ends: Ints,
    scale: float, keep_prob: float, pre_tokens: int, next_tokens: int, heads: int, layout: str,
    _inner_precise: int, sparse_mode: int,
    peak: StatisticOut, total: StatisticOut, _softmax: Out | None, y: AlikeOut,
) -> _Results:  # fmt: skip
    settings = scale, keep_prob, pre_tokens, next_tokens, heads, layout, sparse_mode
    return _forward(AttentionCall(bias, drop_mask, padding_mask, mask, prefix, q_ends, kv_ends, *settings), q, k, v)


@aclnn("FlashAttentionScoreGrad", needs_910b=True)
def attend_grad(
    q: Floats, k: Floats, v: Floats, dy: Floats,
    bias: Floats | None, drop_mask: _DropMask | None, padding_mask: Stored | None, mask: _Mask | None,
    peak: Statistic, total: Statistic, _softmax: Stored | None, y: Floats, prefix: Ints | None,
    scale: float, keep_prob: float, pre_tokens: int, next_tokens: int, heads: int, layout: str,
    _inner_precise: int, sparse_mode: int,
    dq: AlikeOut, dk: AlikeOut, dv: AlikeOut, _d_bias: Out | None,
) -> _Results:  # fmt: skip
    settings = scale, keep_prob, pre_tokens, next_tokens, heads, layout, sparse_mode
    call = AttentionCall(bias, drop_mask, padding_mask, mask, prefix, (), (), *settings)
    return _backward(call, q, k, v, dy, peak, total, y)


@aclnn("FlashAttentionUnpaddingScoreGrad", needs_910b=True)
def attend_packed_grad(
    q: Floats, k: Floats, v: Floats, dy: Floats,
    bias: Floats | None, drop_mask: _DropMask | None, padding_mask: Stored | None, mask: _Mask | None,
    peak: Statistic, total: Statistic, _softmax: Stored | None, y: Floats, prefix: Ints | None,
    q_ends: Ints, kv_ends: Ints,
    scale: float, keep_prob: float, pre_tokens: int, next_tokens: int, heads: int, layout: str,
    _inner_precise: int, sparse_mode: int,
    dq: AlikeOut, dk: AlikeOut, dv: AlikeOut, _d_bias: Out | None,
) -> _Results:  # fmt: skip
    settings = scale, keep_prob, pre_tokens, next_tokens, heads, layout, sparse_mode
    call = AttentionCall(bias, drop_mask, padding_mask, mask, prefix, q_ends, kv_ends, *settings)
    return _backward(call, q, k, v, dy, peak, total, y)
