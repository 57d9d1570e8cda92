"""The rotary position embedding, and its gradient."""

import numpy as np

from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.registry import AlikeOut, Floats, Out, aclnn
from mindtrain.rehearsal.card.tensors import Array

_HALVES, _INTERLEAVED = 0, 1
_LAYOUTS = ("BSN", "BNS", "SBN")


def _check(x: Array, cos: Array, sin: Array, mode: int, wants_table_grads: bool = False) -> None:
    require(mode in (_HALVES, _INTERLEAVED), "the mode is 0 or 1")
    require(x.ndim == cos.ndim == 4 and cos.shape == sin.shape, "x has four axes, and cos and sin one shape of four")
    size = x.shape[3]
    require(cos.shape[3] == size and size % 2 == 0 and size < 896, "D is shared, even and below 896")
    # The layout is not an argument, so the call is sound if any layout explains the table's shape.
    readings = []
    for layout in _LAYOUTS:
        lengths, table = dict(zip(layout, x.shape)), dict(zip(layout, cos.shape))
        batch, heads = lengths["B"], lengths["N"]
        allowed = [(1, 1), (batch, 1), (batch, heads)] if mode == _HALVES else [(1, 1)]
        if table["S"] == lengths["S"] and (table["B"], table["N"]) in allowed:
            readings.append((batch, heads))
    require(readings, "cos and sin are [1, S, 1, D] or, in halves mode, [B, S, 1, D] or x's shape")
    if mode == _INTERLEAVED:
        require(any(batch * heads < 1000 for batch, heads in readings), "B x N is below 1,000 in interleaved mode")
    require(any(max(reading) < 1000 for reading in readings), "B and N are below 1,000")
    if wants_table_grads:
        require(any(batch * heads <= 1024 for batch, heads in readings), "B x N is at most 1,024 for cos's gradient")


def _quarter_turn(x: Array, mode: int) -> Array:
    half = x.shape[3] // 2
    first, second = (np.s_[..., :half], np.s_[..., half:]) if mode == _HALVES else (np.s_[..., ::2], np.s_[..., 1::2])
    turned = np.empty_like(x)
    turned[first], turned[second] = -x[second], x[first]
    return turned


@aclnn("RotaryPositionEmbedding", needs_910b=True)
def rotate(x: Floats, cos: Floats, sin: Floats, mode: int, out: AlikeOut) -> Array:
    _check(x, cos, sin, mode)
    return x * cos + _quarter_turn(x, mode) * sin


@aclnn("RotaryPositionEmbeddingGrad", needs_910b=True)
def rotate_grad(
    dy: Floats, cos: Floats, sin: Floats, x: Floats | None, mode: int,
    dx: AlikeOut, d_cos: Out | None, d_sin: Out | None,
) -> tuple[Array, Array | None, Array | None]:  # fmt: skip
    """Without x, the gradients of cos and sin are left unwritten."""
    _check(dy, cos, sin, mode, wants_table_grads=x is not None)
    turned_back = dy * cos - _quarter_turn(dy * sin, mode)
    if x is None:
        return turned_back, None, None
    require(x.shape == dy.shape, "x and dy have one shape")
    shared = tuple(axis for axis in range(3) if cos.shape[axis] == 1)
    return turned_back, (dy * x).sum(shared, keepdims=True), (dy * _quarter_turn(x, mode)).sum(shared, keepdims=True)
