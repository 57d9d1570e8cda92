"""Everyday tensor operations, each as the primitive for which CANN has a prebuilt kernel.

MindSpore's older primitives for these are compiled on a card when first used, and launch slowly. Some of them, or
their gradients, run on its general-purpose processor (AICPU). The CPU lacks several of the newer ones.

A `bprop` cannot call the functions that branch, because the compiler discards their graphs before it reads a `bprop`.
"""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain import internals

Axes = int | tuple[int, ...] | None
_sum, _split = internals.SumExt(), internals.SplitWithSize()
_kept_cast = ops.Cast().recompute(False)


@ops.constexpr(reuse_result=False)
def on_ascend() -> bool:
    return ms.get_context("device_target") == "Ascend"


@ops.constexpr(reuse_result=False)
def _is_eager_on_cpu() -> bool:
    return ms.get_context("device_target") == "CPU" and ms.get_context("mode") == ms.PYNATIVE_MODE


def total(x: Tensor, axes: Axes = None, keep_axes: bool = False) -> Tensor:
    """Sum in the dtype of x. With no axes, sum everything. The CPU is quick only along one axis of a matrix."""
    return _sum(x, (axes,) if isinstance(axes, int) else axes, keep_axes, x.dtype)


def running_total(x: Tensor, axis: int) -> Tensor:
    return internals.CumsumExt()(x, axis, x.dtype) if on_ascend() else ops.CumSum()(x, axis)


def count_true(mask: Tensor, axis: int) -> Tensor:
    """Return int32 counts."""
    return _sum(mask, (axis,), False, ms.int32) if on_ascend() else total(ops.cast(mask, ms.int32), axis)


def split(x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    if not _is_eager_on_cpu():
        return _split(x, sizes, axis)
    # There the parts would be views, for which some of the CPU's gradients are wrong.
    return tuple([ops.narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)])


def split_evenly(x: Tensor, parts: int, axis: int) -> tuple[Tensor, ...]:
    return split(x, (x.shape[axis] // parts,) * parts, axis)


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    if length == x.shape[axis]:
        return x
    return internals.Narrow()(x, axis, start, length) if on_ascend() else ops.narrow(x, axis, start, length)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return internals.StackExt(axis)(tensors) if on_ascend() else ops.Stack(axis)(tensors)


def largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the largest values along the last axis, in falling order, and their places in either integer dtype."""
    return internals.TopkExt()(x, count, -1, True, True) if on_ascend() else ops.TopK()(x, count)


def scatter(x: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Return a copy of the matrix x, in which x[row, columns[row, i]] is values[row, i]."""
    if on_ascend():
        return internals.Scatter()(x, 1, columns, values)
    return ops.TensorScatterElements(1)(x, columns, values)


class _TakeRows(nn.Cell):
    """The stock gradient adds by index, on AICPU for some dtypes. An embedding's gradient does the same work."""

    def construct(self, table: Tensor, rows: Tensor) -> Tensor:
        return internals.IndexSelect()(table, 0, rows)

    def bprop(self, table: Tensor, rows: Tensor, out: Tensor, dout: Tensor) -> Any:
        return internals.EmbeddingDenseBackward()(dout, rows, table.shape[0]), rows


_take_rows = _TakeRows()


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]`, for a table of floats and a vector of row numbers."""
    if not on_ascend():
        return ops.gather(table, rows, 0)
    return _take_rows(table.reshape(table.shape[0], -1), rows).reshape(rows.shape + table.shape[1:])


def look_up(table: Tensor, rows: Tensor) -> Tensor:
    """Like `take_rows`, for a table of any dtype that needs no gradient."""
    taken = internals.IndexSelect()(table, 0, rows) if on_ascend() else ops.gather(table, rows, 0)
    return ops.stop_gradient(taken)


def as_lengths(counts: Tensor) -> Tensor:
    """Return counts for a kernel that reads them on the host. A recomputed layer then needs no read of its own."""
    return ops.stop_gradient(_kept_cast(counts, ms.int64))


def to_host(counts: Tensor) -> Tensor:
    """Copy counts to the host, for a kernel that is given them as a tensor and would wait for them in every layer."""
    as_tuple = internals.TensorToTuple()(ops.cast(counts, ms.int64))
    return ops.stop_gradient(internals.TupleToTensor()(as_tuple, ms.int64))
