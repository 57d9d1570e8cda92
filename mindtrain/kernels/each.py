"""Doing one thing to every weight inside a graph.

A Python loop that indexes a tuple takes the compiler time quadratic in its length, and Tensor's
operators take it far longer than bare primitives. With hundreds of weights, both matter.
"""

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain import internals
from mindtrain.operators import on_ascend

each = ops.Map()
"""each(function, *tuples) calls the function on their items in step, and returns a tuple."""

_cast, _multiply, _assign, _assign_add = ops.Cast(), ops.Mul(), ops.Assign(), ops.AssignAdd()


def _item(items: tuple[Any, ...], index: int) -> Any:
    return items[index]


def picked(items: tuple[Any, ...], indices: tuple[int, ...]) -> tuple[Any, ...]:
    return each(ops.partial(_item, items), indices)


def as_float32(x: Tensor) -> Tensor:
    return _cast(x, ms.float32)


def l2_norm(x: Tensor) -> Tensor:
    if on_ascend():
        return internals.LinalgVectorNorm()(x)
    # The CPU sums along a matrix's rows ten times as fast as over anything else.
    return ops.Sqrt()(ops.ReduceSum()(ops.ReduceSum()(ops.Reshape()(ops.Square()(x), (-1, x.shape[-1])), 1)))


def times(factor: Tensor, x: Tensor) -> Tensor:
    return _multiply(x, factor)


def copy_into(target: ms.Parameter, value: Tensor) -> Any:
    return internals.InplaceCopy()(target, value) if on_ascend() else _assign(target, _cast(value, target.dtype))


def add_into(target: ms.Parameter, value: Tensor) -> Any:
    return internals.InplaceAddExt()(target, value) if on_ascend() else _assign_add(target, _cast(value, ms.float32))
