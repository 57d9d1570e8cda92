"""RMSNorm and LayerNorm over the last axes, with their gradients."""

import numpy as np

from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.registry import (
    AlikeOut,
    AnyFloats,
    Floats,
    Ints,
    Moved,
    Out,
    Statistic,
    StatisticOut,
    Stored,
    aclnn,
    aclop,
)
from mindtrain.rehearsal.card.tensors import FLOAT32, Array, widened

_MAX_AXES = 8
_OLDER_GRAD_EPSILON = 1e-12


def _last_axes(x: Array, shape: Ints) -> Ints:
    require(1 <= len(shape) <= x.ndim <= _MAX_AXES, "x and the gain have 1 to 8 axes")
    require(x.shape[-len(shape) :] == shape, "the gain's shape is x's last axes")
    return tuple(range(-len(shape), 0))


def _rms_gain(gain: Array, like_x: Array) -> Array:
    require(gain.dtype in (like_x.dtype, FLOAT32), "the gain has x's dtype, or is float32")
    return widened(gain)


def _scaling_grads(dy: Array, x: Array, rstd: Array, gain: Array) -> tuple[Array, Array]:
    """Return the gradients of x and the gain, for x * rstd * gain."""
    axes = _last_axes(x, gain.shape)
    require(dy.shape == x.shape and rstd.size * gain.size == x.size, "dy has x's shape, and rstd one value a row")
    rstd = rstd.reshape(x.shape[: -gain.ndim] + (1,) * gain.ndim)
    normed, pulled = x * rstd, dy * gain
    along_x = (pulled * normed).mean(axes, keepdims=True)
    return rstd * (pulled - normed * along_x), (dy * normed).reshape(-1, *gain.shape).sum(0)


@aclnn("RmsNorm", needs_910b=True)
def rms_norm(x: Floats, gain: Stored, epsilon: float, out: AlikeOut, rstd: StatisticOut) -> tuple[Array, Array]:
    require(0 < epsilon <= 1, "epsilon is in (0, 1]")
    scale = 1 / np.sqrt(np.square(x).mean(_last_axes(x, gain.shape), keepdims=True) + epsilon)
    return x * scale * _rms_gain(gain, out), scale


@aclnn("AddRmsNorm", needs_910b=True)
def add_rms_norm(
    a: Floats, b: Floats, gain: Moved, epsilon: float, out: AlikeOut, rstd: StatisticOut, total: AlikeOut
) -> tuple[Array, Array, Array]:
    require(a.shape == b.shape, "both terms have one shape")
    x = a + b
    return *rms_norm(x, gain, epsilon, out, rstd), x


@aclnn("RmsNormGrad", needs_910b=True)
def rms_norm_grad(
    dy: Floats, x: Floats, rstd: Statistic, gain: Stored, dx: AlikeOut, d_gain: StatisticOut
) -> tuple[Array, Array]:
    return _scaling_grads(dy, x, rstd, _rms_gain(gain, dx))


def _layer_norm(x: Array, gain: Array, bias: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """Return the result, the mean and the variance."""
    require(gain.shape == bias.shape, "the gain and the bias have one shape")
    axes = _last_axes(x, gain.shape)
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    variance = np.square(centred).mean(axes, keepdims=True)
    return centred / np.sqrt(variance + epsilon) * gain + bias, mean, variance


def _layer_norm_grads(dy: Array, x: Array, mean: Array, rstd: Array, gain: Array) -> tuple[Array, Array, Array]:
    dx, d_gain = _scaling_grads(dy, x - mean, rstd, gain)
    return dx - dx.mean(_last_axes(x, gain.shape), keepdims=True), d_gain, dy.reshape(-1, *gain.shape).sum(0)


@aclnn("LayerNorm")
def layer_norm(
    x: Floats, shape: Ints, gain: AnyFloats, bias: AnyFloats, epsilon: float,
    out: AlikeOut, mean: Out | None, rstd: Out | None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    require(gain.shape == shape, "the gain has the normalised shape")
    y, centre, variance = _layer_norm(x, gain, bias, epsilon)
    return y, centre, 1 / np.sqrt(variance + epsilon)


@aclnn("LayerNormBackward")
def layer_norm_grad(
    dy: Floats, x: Floats, shape: Ints, mean: AnyFloats, rstd: AnyFloats, gain: AnyFloats, _bias: Stored | None,
    wanted: Ints, dx: Out | None, d_gain: Out | None, d_bias: Out | None,
) -> tuple[Array | None, ...]:  # fmt: skip
    require(gain.shape == shape, "the gain has the normalised shape")
    grads = _layer_norm_grads(dy, x, mean, rstd, gain)
    return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True))


@aclop("LayerNorm")
def older_layer_norm(x: Floats, gain: AnyFloats, bias: AnyFloats, *, epsilon: float) -> tuple[Array, Array, Array]:
    return _layer_norm(x, gain, bias, epsilon)


@aclop("LayerNormGrad")
def older_layer_norm_grad(
    dy: Floats, x: Floats, variance: AnyFloats, mean: AnyFloats, gain: AnyFloats
) -> tuple[Array, Array, Array]:
    """MindSpore does not pass on the forward operator's epsilon."""
    return _layer_norm_grads(dy, x, mean, 1 / np.sqrt(variance + _OLDER_GRAD_EPSILON), gain)
