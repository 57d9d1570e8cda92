"""Operators that create a tensor from one or two scalar values."""

import numpy as np

from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.registry import Alike, Indices, Moved, Out, Scalar, Stored, aclnn, aclop
from mindtrain.rehearsal.card.tensors import Array, narrowed


@aclnn("InplaceFillScalar", "InplaceFillTensor", only_moves=True)
def fill(target: Out, value: Scalar) -> Array:
    require(np.size(value) == 1, "the value has one element")
    return np.broadcast_to(narrowed(value, target.dtype).reshape(()), target.shape)


@aclnn("InplaceZero", only_moves=True)
def fill_with_zeros(target: Out) -> Array:
    return fill(target, 0)


@aclnn("InplaceOne", only_moves=True)
def fill_with_ones(target: Out) -> Array:
    return fill(target, 1)


@aclnn("InplaceMaskedFillScalar", "InplaceMaskedFillTensor", only_moves=True)
def masked_fill(target: Out, mask: Array, value: Scalar) -> Array:
    require(mask.dtype == np.bool_, "the mask is bool")
    return np.where(mask, fill(target, value), target)


@aclop("Fill", only_moves=True)
def older_fill(shape: Indices, value: Moved) -> Array:
    return np.broadcast_to(value.reshape(()), shape.reshape(-1).tolist())


@aclop("ZerosLike", only_moves=True)
def zeros_like(x: Stored) -> Array:
    return fill(x, 0)


@aclop("OnesLike", only_moves=True)
def ones_like(x: Stored) -> Array:
    return fill(x, 1)


@aclnn("Arange")
def arange(start: Scalar, stop: Scalar, step: Scalar, out: Out) -> Array:
    require(step, "the step is not 0")
    return np.arange(start, stop, step)


@aclop("Range")
def older_arange(start: Alike, stop: Alike, step: Alike) -> Array:
    require(step.item(), "the step is not 0")
    return np.arange(start.item(), stop.item(), step.item())
