"""Gathers and scatters. A real card faults on an index out of range, or touches another tensor's memory."""

import numpy as np

from mindtrain.rehearsal.card.device import CardError, Device, require
from mindtrain.rehearsal.card.kernels.registry import AlikeOut, Floats, Indices, Ints, Moved, aclnn, aclop
from mindtrain.rehearsal.card.tensors import Array, narrowed, saturated, widened

_SCATTER_REDUCTIONS = ("none", "add", "mul")
"""In the order of their numbers in aclnn."""


def _within(indices: Array, size: int, wraps: bool = False) -> Array:
    if indices.size:
        low, high = indices.min(), indices.max()
        if low < (-size if wraps else 0) or high >= size:
            raise CardError(f"it requires that the indices, {low} to {high}, are within an axis of {size}")
    return indices


@aclop("GatherV2", only_moves=True)
def take(
    x: Moved, indices: Indices, axis: Indices, *, batch_dims: int = 0, negative_index_support: bool = False
) -> Array:
    if batch_dims:
        raise CardError("the virtual card has no batch_dims")
    return x.take(_within(indices, x.shape[axis.item()], negative_index_support), axis.item())


@aclnn("IndexSelect", only_moves=True)
def index_select(x: Moved, axis: int, indices: Indices, out: AlikeOut) -> Array:
    return x.take(_within(indices.reshape(-1), x.shape[axis]), axis)


@aclnn("Embedding", only_moves=True)
def embedding(table: Moved, indices: Indices, out: AlikeOut) -> Array:
    return table.take(_within(indices, len(table)), 0)


def _summed_rows(x: Array, segments: Array, count: int, kept: Array) -> Array:
    """Add each kept row of x to the row that `segments` names. Sorting first is far faster than np.add.at."""
    require(x.shape[: segments.ndim] == segments.shape, "there is one index a row")
    sums = np.zeros((count, *x.shape[segments.ndim :]), x.dtype)
    targets = _within(segments[kept], count)
    order = np.argsort(targets, kind="stable")
    present, starts = np.unique(targets[order], return_index=True)
    sums[present] = np.add.reduceat(x[kept][order], starts)
    return sums


@aclop("UnsortedSegmentSum")
def segment_sum(x: Array, segments: Indices, count: Indices) -> Array:
    """Sum the rows of each segment. A row whose segment id is negative is dropped."""
    return _summed_rows(x, segments, count.item(), segments >= 0)


@aclnn("EmbeddingDenseBackward")
def embedding_grad(dy: Floats, indices: Indices, count: int, padding: int, by_frequency: bool, out: AlikeOut) -> Array:
    if by_frequency:
        raise CardError("the virtual card does not scale gradients by frequency")
    return _summed_rows(dy, _within(indices, count), count, indices != padding)


def _coordinates(indices: Array, shape: Ints) -> tuple[Array, ...]:
    """The last axis of `indices` holds coordinates along the first axes of `shape`."""
    return tuple(_within(indices[..., axis], shape[axis]) for axis in range(indices.shape[-1]))


@aclop("GatherNd", only_moves=True)
def gather_nd(x: Moved, indices: Indices) -> Array:
    return x[_coordinates(indices, x.shape)]


@aclop("ScatterNd")
def scatter_nd(indices: Indices, updates: Array, shape: Indices) -> Array:
    whole = tuple(shape.tolist())
    indexed = whole[: indices.shape[-1]]
    rows = np.asarray(np.ravel_multi_index(_coordinates(indices, whole), indexed))
    return _summed_rows(updates, rows, int(np.prod(indexed)), rows >= 0).reshape(whole)


@aclop("ScatterUpdate", only_moves=True)
def scatter_update(variable: AlikeOut, rows: Indices, updates: Moved) -> Array:
    require(updates.shape == rows.shape + variable.shape[1:], "there is one row of updates an index")
    variable[_within(rows, len(variable))] = updates
    return variable


def _places_along(x: Array, axis: int, indices: Array) -> tuple[Array, ...]:
    """On the other axes, `indices` may be shorter than x."""
    require(indices.ndim == x.ndim, "the indices have as many axes as the tensor")
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = _within(indices, x.shape[axis], wraps=True)
    return tuple(places)


@aclnn("Gather", only_moves=True)
def gather(x: Moved, axis: int, indices: Indices, out: AlikeOut) -> Array:
    return x[_places_along(x, axis, indices)]


@aclop("ScatterElements", only_moves=True)
def scatter_elements(
    x: Moved, indices: Indices, updates: Moved, *, axis: int = 0, reduction: str = "none", device: Device
) -> Array:
    require(reduction in _SCATTER_REDUCTIONS, "the reduction is none, add or mul")
    places, updates = _places_along(x, axis, indices), updates[tuple(map(slice, indices.shape))]
    require(updates.shape == indices.shape, "there is an update for each index")
    if reduction == "none":
        result = x.copy()
        result[places] = updates
        return result
    # With a reduction, this is arithmetic after all.
    combined = np.array(widened(x))
    (np.add if reduction == "add" else np.multiply).at(combined, places, widened(updates))
    return saturated(narrowed(combined, x.dtype), device) if device.saturates else combined


@aclnn("Scatter", only_moves=True)
def scatter(
    x: Moved, axis: int, indices: Indices, updates: Moved, reduction: int, out: AlikeOut, *, device: Device
) -> Array:
    require(0 <= reduction < len(_SCATTER_REDUCTIONS), "the reduction is 0, 1 or 2")
    return scatter_elements(x, indices, updates, axis=axis, reduction=_SCATTER_REDUCTIONS[reduction], device=device)


@aclnn("InplaceScatter", only_moves=True)
def scatter_in_place(
    x: AlikeOut, axis: int, indices: Indices, updates: Moved, reduction: int, *, device: Device
) -> Array:
    return scatter(x, axis, indices, updates, reduction, x, device=device)


@aclnn("ScatterAdd")
def scatter_add(x: Moved, axis: int, indices: Indices, updates: Moved, out: AlikeOut, *, device: Device) -> Array:
    return scatter_elements(x, indices, updates, axis=axis, reduction="add", device=device)
