"""Copying, joining, cutting, repeating and padding. None of these looks at the values that it moves."""

from typing import Any

import numpy as np

from mindtrain.rehearsal.card.device import Device, require
from mindtrain.rehearsal.card.kernels.registry import (
    Alike,
    AlikeOut,
    AlikeOutList,
    Indices,
    Ints,
    Moved,
    MovedList,
    Out,
    Scalar,
    Stored,
    aclnn,
    aclop,
)
from mindtrain.rehearsal.card.tensors import Array, narrowed, saturated


@aclop("TensorMove", "Identity", only_moves=True)
def identity(x: Moved) -> Array:
    return x


@aclnn("InplaceCopy", only_moves=True)
def copy(target: Out, source: Stored, *, device: Device) -> Array:
    stored = narrowed(source, target.dtype)
    # A copy that changes the dtype is a cast, which is arithmetic.
    if source.dtype != target.dtype and device.saturates:
        stored = saturated(stored, device)
    return np.broadcast_to(stored, target.shape)


@aclnn("Expand", only_moves=True)
def expand(x: Moved, shape: Ints, out: AlikeOut) -> Array:
    own_lengths = (-1,) * (len(shape) - x.ndim) + x.shape
    return np.broadcast_to(x, [own if length == -1 else length for length, own in zip(shape, own_lengths)])


@aclop("BroadcastTo", only_moves=True)
def broadcast_to(x: Moved, shape: Indices) -> Array:
    return np.broadcast_to(x, shape.tolist())


@aclnn("Permute", only_moves=True)
def permute(x: Moved, axes: Ints, out: AlikeOut) -> Array:
    return x.transpose(axes)


@aclop("Transpose", only_moves=True)
def transpose(x: Moved, axes: Indices) -> Array:
    return x.transpose(axes.tolist())


@aclnn("Repeat", only_moves=True)
def repeat(x: Moved, times: Ints, out: AlikeOut) -> Array:
    return np.tile(x, times)


@aclop("Tile", only_moves=True)
def tile(x: Moved, times: Indices) -> Array:
    return np.tile(x, times.tolist())


@aclnn("Flip", only_moves=True)
def flip(x: Moved, axes: Ints, out: AlikeOut) -> Array:
    return np.flip(x, axes)


@aclnn("Cat", only_moves=True)
def cat(parts: MovedList, axis: int, out: AlikeOut) -> Array:
    return np.concatenate(parts, axis)


@aclop("ConcatD", only_moves=True)
def concat(*parts: Moved, concat_dim: int) -> Array:
    return np.concatenate(parts, concat_dim)


@aclnn("Stack", only_moves=True)
def stack(parts: MovedList, axis: int, out: AlikeOut) -> Array:
    return np.stack(parts, axis)


@aclop("Pack", only_moves=True)
def pack(*parts: Moved, axis: int) -> Array:
    return np.stack(parts, axis)


@aclop("Unpack", only_moves=True)
def unpack(x: Moved, *, axis: int) -> tuple[Array, ...]:
    return tuple(np.moveaxis(x, axis, 0))


@aclop("Split", only_moves=True)
def split(axis: Indices, x: Moved, *, num_split: int) -> tuple[Array, ...]:
    return tuple(np.split(x, num_split, axis.item()))


@aclnn("SplitWithSize", only_moves=True)
def split_with_sizes(x: Moved, sizes: Ints, axis: int, out: AlikeOutList) -> list[Array]:
    require(sum(sizes) == x.shape[axis], "the sizes add up to the axis's length")
    return np.split(x, np.cumsum(sizes)[:-1], axis)


@aclnn("SplitTensor", only_moves=True)
def split_by_size(x: Moved, size: int, axis: int, out: AlikeOutList) -> list[Array]:
    return np.split(x, range(size, x.shape[axis], size), axis)


@aclnn("Slice", only_moves=True)
def slice_axis(x: Moved, axis: int, start: int, stop: int, step: int, out: AlikeOut) -> Array:
    return x.swapaxes(axis, 0)[start:stop:step].swapaxes(axis, 0)


def _box(shape: Ints, starts: Array, sizes: Array) -> tuple[slice, ...]:
    """A size of -1 reaches the end of its axis."""
    box = []
    for length, start, size in zip(shape, starts.tolist(), sizes.tolist(), strict=True):
        stop = length if size == -1 else start + size
        require(0 <= start <= stop <= length, f"the slice {start}:{stop} is within {length}")
        box.append(slice(start, stop))
    return tuple(box)


def _among_zeros(values: Array, shape: Any, place: Any) -> Array:
    whole = np.zeros(shape, values.dtype)
    require(np.size(whole[place]) == values.size, "the values fill the slice")
    whole[place] = values
    return whole


@aclop("Slice", only_moves=True)
def slice_box(x: Moved, starts: Indices, sizes: Indices) -> Array:
    return x[_box(x.shape, starts, sizes)]


@aclop("CustSliceGrad", only_moves=True)
def slice_box_grad(dy: Moved, x: Moved, starts: Indices, sizes: Indices) -> Array:
    return _among_zeros(dy, x.shape, _box(x.shape, starts, sizes))


def _strided_index(starts: Array, stops: Array, steps: Array, masks: dict[str, Any]) -> tuple[Any, ...]:
    def part(axis: int, start: int, stop: int, step: int) -> Any:
        def has(mask: str) -> bool:
            return bool(masks.get(f"{mask}_mask", 0) >> axis & 1)

        if has("ellipsis"):
            return ...
        if has("new_axis"):
            return None
        if has("shrink_axis"):
            return start
        return slice(None if has("begin") else start, None if has("end") else stop, step)

    bounds = zip(starts.tolist(), stops.tolist(), steps.tolist(), strict=True)
    return tuple(part(axis, *each) for axis, each in enumerate(bounds))


@aclop("StridedSlice", only_moves=True)
def strided_slice(x: Moved, starts: Indices, stops: Indices, steps: Indices, *, attributes: dict[str, Any]) -> Array:
    return x[_strided_index(starts, stops, steps, attributes)]


@aclop("StridedSliceGrad", only_moves=True)
def strided_slice_grad(
    shape: Indices, starts: Indices, stops: Indices, steps: Indices, dy: Moved, *, attributes: dict[str, Any]
) -> Array:
    return _among_zeros(dy, shape.tolist(), _strided_index(starts, stops, steps, attributes))


@aclop("Pad", only_moves=True)
def pad(x: Alike, widths: Indices) -> Array:
    return np.pad(x, widths.reshape(-1, 2))


@aclnn("ConstantPadNd", only_moves=True)
def pad_last_axes(x: Alike, widths: Ints, value: Scalar, out: AlikeOut) -> Array:
    """The pairs of widths start from the last axis, and a negative width cuts."""
    pairs = np.array(widths + (0,) * (2 * x.ndim - len(widths))).reshape(-1, 2)[::-1]
    kept = tuple(slice(before, length - after) for (before, after), length in zip(np.maximum(-pairs, 0), x.shape))
    return np.pad(x[kept], np.maximum(pairs, 0), constant_values=value)
