"""Operators that work element by element. One NumPy function serves the tensor, scalar and in-place forms."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import erf

from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.activations import sigmoid
from mindtrain.rehearsal.card.kernels.registry import (
    Alike,
    AlikeOut,
    InOut,
    Int32,
    Moved,
    Out,
    Scalar,
    Stored,
    aclnn,
    aclop,
)
from mindtrain.rehearsal.card.tensors import FLOAT32, Array

_Function = Callable[..., Any]


def _floor_divide(a: Array, b: Array) -> Array:
    """The card divides integers in float32 too, so those beyond 2^24 are rounded first."""
    return np.floor(np.asarray(a, FLOAT32) / np.asarray(b, FLOAT32))


def _truncating_divide(a: Array, b: Array) -> Array:
    return np.trunc(np.asarray(a, FLOAT32) / np.asarray(b, FLOAT32))


# These have the same name in both interfaces.
_UNARY: dict[str, _Function] = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Erf": erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "IsFinite": np.isfinite,
    "IsInf": np.isinf,
    "Log": np.log,
    "Log1p": np.log1p,
    "LogicalNot": np.logical_not,
    "Neg": np.negative,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Tanh": np.tanh,
}

# Each row has a function, its aclnn names and its aclop names.
_BINARY: tuple[tuple[_Function, str, str], ...] = (
    (np.add, "", "Add"),
    (np.subtract, "", "Sub"),
    (np.multiply, "Mul Muls", "Mul"),
    (np.true_divide, "Div Divs", "RealDiv"),
    (_floor_divide, "FloorDivide FloorDivides", "FloorDiv"),
    (np.mod, "RemainderTensorTensor RemainderTensorScalar", "FloorMod"),
    (np.fmod, "FmodTensor FmodScalar", "Mod"),
    (np.power, "PowTensorTensor PowTensorScalar PowScalarTensor", "Pow"),
    (np.maximum, "Maximum ClampMin ClampMinTensor", "Maximum"),
    (np.minimum, "Minimum ClampMax ClampMaxTensor", "Minimum"),
    (np.equal, "EqTensor EqScalar", "Equal"),
    (np.not_equal, "NeTensor NeScalar", "NotEqual"),
    (np.less, "LtTensor LtScalar", "Less"),
    (np.less_equal, "LeTensor LeScalar", "LessEqual"),
    (np.greater, "GtTensor GtScalar", "Greater"),
    (np.greater_equal, "GeTensor GeScalar", "GreaterEqual"),
    (np.logical_and, "LogicalAnd", "LogicalAnd"),
    (np.logical_or, "LogicalOr", "LogicalOr"),
    (np.logical_xor, "LogicalXor", ""),
    (np.bitwise_and, "BitwiseAndTensor BitwiseAndScalar", "BitwiseAnd"),
    (np.bitwise_or, "BitwiseOrTensor BitwiseOrScalar", "BitwiseOr"),
    (np.bitwise_xor, "BitwiseXorTensor BitwiseXorScalar", "BitwiseXor"),
    (lambda dy, y: dy * y * (1 - y), "SigmoidBackward", ""),
    (lambda dy, y: dy * (1 - y * y), "TanhBackward", ""),
    (lambda y, dy: dy * y * (1 - y), "", "SigmoidGrad"),
    (lambda y, dy: dy * (1 - y * y), "", "TanhGrad"),
    (lambda y, dy: 0.5 * dy / y, "", "SqrtGrad"),
    (lambda y, dy: -0.5 * dy * y * y * y, "", "RsqrtGrad"),
    (lambda y, dy: -dy * y * y, "", "ReciprocalGrad"),
    (lambda x, dy: dy * np.sign(x), "", "AbsGrad"),
)


def _register_unary(function: _Function, name: str) -> None:
    @aclnn(name)
    def prebuilt(x: Array, out: Out) -> Array:
        return function(x)

    @aclop(name)
    def older(x: Array) -> Array:
        return function(x)


def _register_binary(function: _Function, aclnn_names: list[str], aclop_names: list[str]) -> None:
    """The aclnn forms promote mixed dtypes, and the aclop forms do not."""

    @aclnn(*aclnn_names)
    def prebuilt(a: Array, b: Array, out: Out) -> Array:
        return function(a, b)

    @aclnn(*(f"Inplace{name}" for name in aclnn_names))
    def in_place(a: InOut, b: Array) -> Array:
        return function(a, b)

    @aclop(*aclop_names)
    def older(a: Alike, b: Alike) -> Array:
        return function(a, b)


def _register_scaled(function: _Function, name: str) -> None:
    """Register an operator with a scaled operand.

    It promotes dtypes too, so a 16-bit term may be added to a float32 sum.
    """

    @aclnn(name, f"{name}s")
    def prebuilt(a: Array, b: Array, alpha: Scalar, out: Out) -> Array:
        result = function(a, b if alpha == 1 else alpha * b)
        require(result.dtype.kind != "f" or out.dtype.kind not in "biu", "a result in floats is stored as floats")
        return result

    @aclnn(f"Inplace{name}", f"Inplace{name}s")
    def in_place(a: InOut, b: Array, alpha: Scalar) -> Array:
        return prebuilt(a, b, alpha, a)


for _name, _function in _UNARY.items():
    _register_unary(_function, _name)
for _function, _aclnn_names, _aclop_names in _BINARY:
    _register_binary(_function, _aclnn_names.split(), _aclop_names.split())
_register_scaled(np.add, "Add")
_register_scaled(np.subtract, "Sub")


@aclnn("BitwiseNot")
def bitwise_not(x: Alike, out: AlikeOut) -> Array:
    return np.invert(x)


@aclnn("DivMod", "DivMods")
def divide_and_round(a: Array, b: Array, mode: Int32, out: Out) -> Array:
    require(mode in (0, 1, 2), "the rounding mode is 0, 1 or 2")
    divisions: tuple[_Function, ...] = (np.true_divide, _truncating_divide, _floor_divide)
    return divisions[mode](a, b)


@aclnn("Clamp", "ClampTensor")
def clamp(x: Array, low: Array | None, high: Array | None, out: Out) -> Array:
    return np.clip(x, low, high)


@aclop("AddN")
def add_all(*terms: Alike) -> Array:
    require(len({term.shape for term in terms}) == 1, "all terms have one shape")
    return sum(terms[1:], terms[0])


@aclnn("Cast")
def cast(x: Stored, _dtype: Int32, out: Out) -> Array:
    return x


@aclop("Cast")
def older_cast(x: Stored) -> Array:
    return x


@aclop("Select", "SelectV2", only_moves=True)
def select(condition: Array, a: Moved, b: Moved) -> Array:
    require(condition.dtype in (np.bool_, np.uint8), "the condition is bool or uint8")
    return np.where(condition, a, b)


@aclnn("SWhere", only_moves=True)
def where(condition: Array, a: Moved, b: Moved, out: Out) -> Array:
    return select(condition, a, b)
