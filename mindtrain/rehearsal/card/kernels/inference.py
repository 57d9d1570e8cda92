"""The kernels of decoding: attention over a KV cache, and the write into that cache.

CANN's attention takes no float32. This one does, because `verify` runs everything in float32.
"""

from typing import Annotated

import numpy as np

from mindtrain.rehearsal.card.device import CardError, require
from mindtrain.rehearsal.card.kernels.registry import (
    AlikeOut,
    Floats,
    Indices,
    Ints,
    Moved,
    Out,
    Parameter,
    Stored,
    aclnn,
)
from mindtrain.rehearsal.card.tensors import FLOATS, Array, widened

# A cache is not widened as it arrives, because only its filled slots are read.
_Caches = Annotated[list[Array], Parameter(is_widened=False, is_alike=True, dtypes=FLOATS)]
_Mask = Annotated[Array, Parameter(dtypes=tuple(map(np.dtype, (np.bool_, np.int8, np.uint8))))]
_DEFAULT_MASK, _WHOLE_MASK, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)
_TILE = 2048


def _by_head(x: Array, layout: str, heads: int) -> Array:
    """Return a view that is [B, N, S, D]."""
    require(x.ndim == len(layout), f"a {layout} tensor has {len(layout)} axes")
    if layout == "BSH":
        require(x.shape[2] % heads == 0, "the number of heads divides H")
        x = x.reshape(*x.shape[:2], heads, -1)
    x = x if layout == "BNSD" else x.swapaxes(1, 2)
    require(x.shape[1] == heads, "the stated numbers of heads are those of the tensors")
    return x


def _check_sizes(q: Array, k: Array, layout: str) -> None:
    rows, heads, queries, width = q.shape
    require(len(k) == rows and k.shape[3] == width, "q and k share B and D")
    require(rows <= 65535 + (queries == 1), "B is at most 65,536, or 65,535 with several queries a row")
    require(heads <= 256 and width <= 512, "N is at most 256, and D at most 512")
    require(heads % k.shape[1] == 0 and heads <= 64 * k.shape[1], "N is 1 to 64 times the KV heads")
    if queries > 1:
        require(width % 16 == 0, "D is a multiple of 16, with several queries a row")
        require(layout == "BNSD" or heads * width < 65535, "N x D is below 65,535 in BSH and BSND")
        require(max(queries, k.shape[2]) <= 20 * 2**20, "S is at most 20M")


def _row_lengths(given: Ints | None, rows: int, most: int) -> Ints:
    if not given:
        return (most,) * rows
    require(len(given) == 1 or len(given) >= rows, "there is one length, or at least one for each row")
    lengths = given * rows if len(given) == 1 else given[:rows]
    require(all(0 <= length <= most for length in lengths), f"the lengths, {list(lengths)}, are from 0 to S, {most}")
    return lengths


def _whole_mask(mask: Array, rows: int, queries: int, slots: int) -> Array:
    """Return [B, S1, S2] or more: a mask may be padded."""
    if queries == 1:
        require(mask.shape[:-1] in ((rows,), (rows, 1), (rows, 1, 1)), "the mask is [B, S], [B, 1, S] or [B, 1, 1, S]")
        mask = mask.reshape(rows, 1, -1)
    require(mask.shape[:-2] in ((), (1,), (rows,), (1, 1), (rows, 1)), "the mask is for one row or each, and all heads")
    require(mask.shape[-2] >= queries and mask.shape[-1] >= slots, "the mask covers every query and slot")
    return np.broadcast_to(mask.reshape(-1, *mask.shape[-2:]) != 0, (rows, *mask.shape[-2:]))


def _check_tile(mask: Array | None) -> None:
    shapes = [(1,) * ones + (_TILE, _TILE) for ones in range(3)]
    if mask is None or mask.shape not in shapes:
        raise CardError("it requires that sparse modes 2 to 4 have a [2048, 2048] mask")
    require(np.array_equal(mask.reshape(_TILE, _TILE) == 0, np.tri(_TILE, dtype=bool)), "the mask is causal")


def _outside_band(mode: int, queries: int, keys: int, before: int, after: int) -> Array:
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * (mode in (_BOTTOM_RIGHT, _BAND))
    return ahead > 0 if mode in (_TOP_LEFT, _BOTTOM_RIGHT) else (ahead > after) | (-ahead > before)


def _attended(q: Array, k: Array, v: Array, discarded: Array, scale: float) -> Array:
    """For one row, with q [N, S1, D]. A query that may see nothing gets zeros."""
    scores = q.reshape(len(k), -1, *q.shape[1:]) @ k[:, None].swapaxes(2, 3) * np.float32(scale)
    scores = np.where(discarded, -np.inf, scores)
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
    mixed = weights @ v[:, None] / weights.sum(3, keepdims=True)
    return np.where(discarded.all(1, keepdims=True), 0, mixed).reshape(q.shape)


@aclnn("FusedInferAttentionScoreV2", needs_910b=True)
def attend_to_cache(
    query: Floats, key: _Caches, value: _Caches, bias: Stored | None, mask: _Mask | None,
    q_lengths: Ints | None, kv_lengths: Ints | None,
    dequant_scale1: Stored | None, quant_scale1: Stored | None, dequant_scale2: Stored | None,
    quant_scale2: Stored | None, quant_offset2: Stored | None,
    antiquant_scale: Stored | None, antiquant_offset: Stored | None,
    block_table: Stored | None, q_padding: Stored | None, kv_padding: Stored | None,
    key_scale: Stored | None, key_offset: Stored | None, value_scale: Stored | None, value_offset: Stored | None,
    key_prefix: Stored | None, value_prefix: Stored | None, _prefix_length: Ints | None,
    heads: int, scale: float, pre_tokens: int, next_tokens: int, layout: str, kv_heads: int,
    sparse_mode: int, inner_precise: int, _block_size: int, _antiquant_mode: int, returns_lse: bool,
    _key_mode: int, _value_mode: int,
    y: AlikeOut, _lse: Out | None,
) -> tuple[Array, None]:  # fmt: skip
    absent = {
        "bias": (bias,),
        "quantisation": (dequant_scale1, quant_scale1, dequant_scale2, quant_scale2, quant_offset2),
        "quantised cache": (antiquant_scale, antiquant_offset, key_scale, key_offset, value_scale, value_offset),
        "paged cache": (block_table,),
        "left padding": (q_padding, kv_padding),
        "shared prefix": (key_prefix, value_prefix),
        "list of caches": (*key[1:], *value[1:]),
        "log-sum-exp": (returns_lse or None,),
    }
    for feature, arguments in absent.items():
        if any(argument is not None for argument in arguments):
            raise CardError(f"the virtual card's inference attention has no {feature}")
    require(layout in ("BSH", "BSND", "BNSD"), "the layout is BSH, BSND or BNSD")
    require(heads > 0 and kv_heads >= 0, "there are heads")
    require(key[0].shape == value[0].shape, "k and v have one shape")
    require(all(x.flags.c_contiguous for x in (query, *key, *value)), "q, k and v are contiguous")
    result = np.zeros(query.shape, np.float32)
    q, out = (_by_head(x, layout, heads) for x in (query, result))
    k, v = (_by_head(x[0], layout, kv_heads or heads) for x in (key, value))
    _check_sizes(q, k, layout)

    rows, queries, slots = len(q), q.shape[2], k.shape[2]
    require(0 <= inner_precise <= (1 if queries == 1 else 3), "inner_precise is 0 to 3, and 0 or 1 for one query")
    if queries == 1:
        sparse_mode, q_lengths = _DEFAULT_MASK if mask is None else _WHOLE_MASK, None
    require(_DEFAULT_MASK <= sparse_mode <= _BAND, "the sparse mode is 0 to 4")
    require(sparse_mode != _WHOLE_MASK or mask is not None, "sparse mode 1 has a mask")
    if sparse_mode >= _TOP_LEFT:
        _check_tile(mask)
    whole = _whole_mask(mask, rows, queries, slots) if mask is not None and sparse_mode < _TOP_LEFT else None

    lengths = zip(_row_lengths(q_lengths, rows, queries), _row_lengths(kv_lengths, rows, slots))
    for row, (asked, filled) in enumerate(lengths):
        discarded = np.zeros((asked, filled), bool) if whole is None else whole[row, :asked, :filled]
        if mask is not None and sparse_mode != _WHOLE_MASK:
            discarded = discarded | _outside_band(sparse_mode, asked, filled, pre_tokens, next_tokens)
        if whole is not None and inner_precise < 2:
            require(not discarded.all(1).any(), "the mask leaves each query a key, unless inner_precise is 2 or 3")
        if asked and filled:
            cached = widened(k[row, :, :filled]), widened(v[row, :, :filled])
            out[row, :, :asked] = _attended(q[row, :, :asked], *cached, discarded, scale)
    return result, None


@aclnn("InplaceScatterUpdate", only_moves=True)
def write_runs(cache: AlikeOut, starts: Indices, updates: Moved, axis: int) -> None:
    """Write each row of `updates` along `axis`, from that row's start."""
    if starts.ndim != 1:
        raise CardError("the virtual card takes only a vector of starts")
    require(2 <= cache.ndim == updates.ndim <= 8, "the tensor and the updates have the same 2 to 8 axes")
    require(0 < abs(axis) < cache.ndim, "the axis is not the first")
    require(updates.size and len(starts) == len(updates) <= len(cache), "there is one start for each row of updates")
    target, runs = np.moveaxis(cache, axis, 1), np.moveaxis(updates, axis, 1)
    require(target.shape[2:] == runs.shape[2:], "the updates have the tensor's shape on the other axes")
    width, slots = runs.shape[1], target.shape[1]
    require(0 <= starts.min() <= starts.max() <= slots - width, f"{width} slots from each start are within {slots}")
    for row, start in enumerate(starts):
        target[row, start : start + width] = runs[row]
