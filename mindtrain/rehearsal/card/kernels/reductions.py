"""Operators that work along axes: sums, means, extremes and rankings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.registry import Alike, AlikeOut, Indices, Int32, Ints, Out, Scalar, aclnn, aclop
from mindtrain.rehearsal.card.tensors import Array

_Reduction = Callable[..., Any]


def _register_older(function: _Reduction, name: str) -> None:
    @aclop(name)
    def kernel(x: Array, axes: Indices, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Array:
        if noop_with_empty_axes and not axes.size:
            return x
        return function(x, tuple(axes.reshape(-1).tolist()) or None, keepdims=keep_dims)


def _register_prebuilt(function: _Reduction, name: str) -> None:
    @aclnn(name)
    def kernel(x: Array, axes: Ints, keep_dims: bool, out: Out) -> Array:
        return function(x, axes or None, keepdims=keep_dims)


_register_older(np.sum, "ReduceSum")
_register_older(np.mean, "ReduceMean")
_register_older(np.prod, "ReduceProd")
_register_older(np.max, "ReduceMax")
_register_older(np.min, "ReduceMin")
_register_older(np.all, "ReduceAll")
_register_older(np.any, "ReduceAny")
_register_prebuilt(np.max, "Amax")
_register_prebuilt(np.min, "Amin")
_register_prebuilt(np.all, "All")
_register_prebuilt(np.any, "Any")


@aclnn("ReduceSum")
def reduce_sum(x: Array, axes: Ints, keep_dims: bool, _dtype: Int32, out: Out) -> Array:
    return x.sum(axes or None, keepdims=keep_dims)


@aclnn("Mean")
def mean(x: Array, axes: Ints, keep_dims: bool, _dtype: Int32, out: Out) -> Array:
    return x.mean(axes or None, keepdims=keep_dims)


@aclnn("LinalgVectorNorm")
def vector_norm(x: Array, order: Scalar, axes: Ints, keep_dims: bool, _dtype: Int32, out: Out) -> Array:
    require(order == 2, "the order is 2, which is the only one that the virtual card has")
    return np.sqrt(np.square(x).sum(axes or None, keepdims=keep_dims))


@aclnn("Max")
def largest_of_all(x: Array, out: Out) -> Array:
    return x.max()


@aclnn("Min")
def smallest_of_all(x: Array, out: Out) -> Array:
    return x.min()


@aclnn("ArgMax")
def argmax(x: Array, axis: int, keep_dims: bool, out: Out) -> Array:
    return x.argmax(axis, keepdims=keep_dims)


@aclnn("MaxDim")
def largest_and_place(x: Alike, axis: int, keep_dims: bool, values: AlikeOut, places: Out) -> tuple[Array, Array]:
    return x.max(axis, keepdims=keep_dims), x.argmax(axis, keepdims=keep_dims)


@aclnn("MinDim")
def smallest_and_place(x: Alike, axis: int, keep_dims: bool, values: AlikeOut, places: Out) -> tuple[Array, Array]:
    return x.min(axis, keepdims=keep_dims), x.argmin(axis, keepdims=keep_dims)


@aclnn("Cumsum")
def cumsum(x: Array, axis: int, _dtype: Int32, out: Out) -> Array:
    return x.cumsum(axis)


@aclop("Cumsum")
def older_cumsum(x: Array, axis: Indices, *, exclusive: bool = False, reverse: bool = False) -> Array:
    direction = -1 if reverse else 1
    sums = x.swapaxes(axis.item(), 0)[::direction].cumsum(0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return sums[::direction].swapaxes(axis.item(), 0)


def _top(x: Array, count: int, axis: int, largest: bool) -> tuple[Array, Array]:
    """Of equal values, the earlier comes first."""
    require(0 <= count <= x.shape[axis], f"k, {count}, is at most the axis's {x.shape[axis]}")
    keys = x if not largest else -x if x.dtype.kind == "f" else ~x
    places = np.argsort(keys, axis, kind="stable").take(np.arange(count), axis)
    return np.take_along_axis(x, places, axis), places


@aclnn("Topk", only_moves=True)
def top_k(
    x: Alike, count: int, axis: int, largest: bool, _sorted: bool, values: AlikeOut, places: Out
) -> tuple[Array, Array]:
    return _top(x, count, axis, largest)


@aclop("TopK", "TopKV2", only_moves=True)
def older_top_k(x: Array, count: Indices, *, dim: int = -1, largest: bool = True) -> tuple[Array, Array]:
    return _top(x, count.item(), dim, largest)
