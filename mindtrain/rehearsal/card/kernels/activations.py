"""GELU, SiLU, SwiGLU and softmax, with their gradients."""

import math

import numpy as np
from scipy.special import ndtr

from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.registry import Alike, AlikeOut, Floats, Out, Stored, aclnn, aclop
from mindtrain.rehearsal.card.tensors import Array

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
_FAST_GELU_SCALE = 1.702


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _silu_slope(x: Array) -> Array:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


@aclnn("Silu")
def silu(x: Floats, out: AlikeOut) -> Array:
    return x * sigmoid(x)


@aclnn("SiluBackward")
def silu_grad(dy: Floats, x: Floats, dx: AlikeOut) -> Array:
    return dy * _silu_slope(x)


def _gelu_tanh(x: Array) -> Array:
    return np.tanh(_TANH_SCALE * x * (1 + _TANH_CUBIC * x * x))


@aclop("Gelu")
def approximate_gelu(x: Floats) -> Array:
    return 0.5 * x * (1 + _gelu_tanh(x))


@aclop("GeluGrad")
def approximate_gelu_grad(dy: Floats, x: Floats, _y: Stored | None = None) -> Array:
    tanh = _gelu_tanh(x)
    return 0.5 * dy * (1 + tanh + x * (1 - tanh * tanh) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x))


@aclnn("Gelu")
def gelu(x: Floats, out: AlikeOut) -> Array:
    return approximate_gelu(x)


@aclnn("GeluBackward")
def gelu_grad(dy: Floats, x: Floats, dx: AlikeOut) -> Array:
    return approximate_gelu_grad(dy, x)


@aclnn("GeluV2")
def gelu_v2(x: Floats, approximate: int, out: AlikeOut) -> Array:
    require(approximate in (0, 1), "approximate is 0 or 1")
    return approximate_gelu(x) if approximate else x * ndtr(x)


@aclnn("GeluBackwardV2")
def gelu_v2_grad(dy: Floats, x: Floats, approximate: str, dx: AlikeOut) -> Array:
    require(approximate in ("none", "tanh"), "approximate is 'none' or 'tanh'")
    if approximate == "tanh":
        return approximate_gelu_grad(dy, x)
    return dy * (ndtr(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


@aclop("FastGelu")
def fast_gelu(x: Floats) -> Array:
    return x * sigmoid(_FAST_GELU_SCALE * x)


@aclop("FastGeluGrad")
def fast_gelu_grad(dy: Floats, x: Floats) -> Array:
    return dy * _silu_slope(_FAST_GELU_SCALE * x)


def _halves(x: Array, axis: int) -> list[Array]:
    require(-x.ndim <= axis < x.ndim and x.shape[axis] % 2 == 0, "the split axis exists and is even")
    return np.split(x, 2, axis)


@aclnn("SwiGlu", needs_910b=True)
def swiglu(x: Floats, axis: int, out: AlikeOut) -> Array:
    gate, up = _halves(x, axis)
    return gate * sigmoid(gate) * up


@aclnn("SwiGluGrad", needs_910b=True)
def swiglu_grad(dy: Floats, x: Floats, axis: int, dx: AlikeOut) -> Array:
    require(x.size, "the input is not empty")
    gate, up = _halves(x, axis)
    require(dy.shape == gate.shape, "dy has the shape of half of x")
    share = sigmoid(gate)
    pulled = dy * share
    return np.concatenate([pulled * up * (1 + gate * (1 - share)), pulled * gate], axis)


@aclnn("Softmax")
def softmax(x: Array, axis: int, out: Out) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    powers /= powers.sum(axis, keepdims=True)
    return powers


@aclnn("SoftmaxBackward")
def softmax_grad(dy: Alike, y: Alike, axis: int, dx: Out) -> Array:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@aclnn("LogSoftmax")
def log_softmax(x: Array, axis: int, out: Out) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@aclnn("LogSoftmaxBackward")
def log_softmax_grad(dy: Alike, y: Alike, axis: int, dx: Out) -> Array:
    return dy - np.exp(y) * dy.sum(axis, keepdims=True)
