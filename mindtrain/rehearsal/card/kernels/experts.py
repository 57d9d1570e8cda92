"""The kernels of a mixture of experts: sorting tokens by expert, the grouped matmul, and mixing the results back."""

from typing import Annotated

import numpy as np

from mindtrain.rehearsal.card.device import CardError, require
from mindtrain.rehearsal.card.kernels.registry import (
    AlikeOut,
    AlikeOutList,
    AnyFloats,
    Floats,
    Indices,
    Ints,
    Out,
    Parameter,
    aclnn,
)
from mindtrain.rehearsal.card.tensors import FLOATS, INT32, INT64, Array, widened

_MatrixList = Annotated[list[Array], Parameter(is_widened=False, is_alike=True, dtypes=FLOATS)]
_Rows = Annotated[Array, Parameter(is_widened=False, is_alike=True, dtypes=FLOATS)]
_GroupEnds = Annotated[Array, Parameter(dtypes=(INT64,))]
_Slots = Annotated[Array, Parameter(dtypes=(INT32,))]
_SlotsOut = Annotated[Array, Parameter(is_written=True, dtypes=(INT32,))]
_Unused = list[Array] | None

_GROUPS_OF_ROWS, _GROUPS_OF_SUMMED_AXIS = 0, 2
_MAX_WIDTH = 65_535
_MAX_CHOICES = 512
_INDEX_LIMIT = 16_777_215


def _is_transposed(x: Array) -> bool:
    """Whether a matrix is transposed. CANN has no argument for this, and infers it from the strides."""
    return x.strides[-2] == x.itemsize != x.strides[-1]


def _innermost_length(x: Array) -> int:
    return x.shape[-2 if _is_transposed(x) else -1]


@aclnn("GroupedMatmulV3", needs_910b=True)
def grouped_matmul(
    xs: _MatrixList, weights: _MatrixList, bias: _Unused, scale: _Unused, offset: _Unused,
    antiquant_scale: _Unused, antiquant_offset: _Unused, ends: _GroupEnds, split_item: int, group_type: int,
    out: AlikeOutList,
) -> list[Array]:  # fmt: skip
    if bias or scale or offset or antiquant_scale or antiquant_offset:
        raise CardError("the virtual card has no grouped matmul with a bias or with quantisation")
    require(split_item in (2, 3) and len(xs) == len(weights) == 1, "there is one x, one weight and one result")
    require(group_type in (_GROUPS_OF_ROWS, _GROUPS_OF_SUMMED_AXIS), "group_type is 0 or 2")
    require(ends.ndim == 1 and 1 <= len(ends) <= 1024, "the group list has one axis, of 1 to 1,024 groups")
    require((np.diff(ends, prepend=0) >= 0).all(), "the group list never falls")
    (x,), (weight,) = xs, weights
    weight_axes = 3 if group_type == _GROUPS_OF_ROWS else 2
    require(x.ndim == 2 and weight.ndim == weight_axes, f"x has 2 axes, and the weight {weight_axes}")
    require(max(_innermost_length(x), _innermost_length(weight)) <= _MAX_WIDTH, "the last axes are at most 65,535")
    if min(x.shape) > 1:  # Otherwise the strides cannot tell.
        require(_is_transposed(x) == (group_type == _GROUPS_OF_SUMMED_AXIS), "x is transposed just in group_type 2")
    groups = [slice(start, stop) for start, stop in zip([0, *ends], ends)]
    if group_type == _GROUPS_OF_SUMMED_AXIS:
        require(ends[-1] == x.shape[1] == len(weight), "the group list ends at the number of rows")
        return [np.stack([widened(x[:, rows]) @ widened(weight[rows]) for rows in groups])]
    require(len(weight) == len(ends), "the group list has one entry a matrix")
    require(ends[-1] == len(x), "the group list ends at the number of rows")
    return [np.concatenate([widened(x[rows]) @ widened(matrix) for rows, matrix in zip(groups, weight)])]


@aclnn("GroupedMatmulV2", needs_910b=True)
def grouped_matmul_by_host_list(
    xs: _MatrixList, weights: _MatrixList, bias: _Unused, scale: _Unused, offset: _Unused,
    antiquant_scale: _Unused, antiquant_offset: _Unused, ends: Ints, split_item: int, group_type: int,
    out: AlikeOutList,
) -> list[Array]:  # fmt: skip
    require(len(ends) <= 128, "a group list on the host has at most 128 groups")
    unused = bias, scale, offset, antiquant_scale, antiquant_offset
    return grouped_matmul(xs, weights, *unused, np.array(ends, INT64), split_item, group_type, out)


def _check_sizes(rows: int, choices: int, is_padded: bool) -> None:
    require(not is_padded, "padded_mode is off")
    require(1 <= choices <= _MAX_CHOICES, "a token has 1 to 512 experts")
    require(rows < _INDEX_LIMIT, "there are fewer than 16,777,215 rows")


def _check_slots(rows: Array, slots: Array, choices: int, is_padded: bool) -> None:
    require(rows.ndim == 2, "the rows have two axes")
    _check_sizes(len(rows), choices, is_padded)
    require(np.array_equal(np.sort(slots), np.arange(len(rows))), "the sorted indices name each row once")


def _choices(weights: Array | None, slots: Array) -> int:
    if weights is None:
        return 1
    require(weights.ndim == 2 and weights.size == slots.size, "the weights are [T, k], with one for each row")
    return weights.shape[1]


@aclnn("MoeTokenPermute", only_moves=True, needs_910b=True)
def permute(
    tokens: _Rows, experts: Indices, kept_rows: int, is_padded: bool, rows: AlikeOut, slots: _SlotsOut
) -> tuple[Array, Array]:
    require(tokens.ndim == 2 and tokens.size, "the tokens have two axes, and are not empty")
    require(experts.ndim in (1, 2) and len(experts) == len(tokens), "the indices are [T] or [T, k]")
    choices = experts.size // len(tokens)
    _check_sizes(experts.size, choices, is_padded)
    require(experts.min() >= 0 and experts.max() < _INDEX_LIMIT, "each index is at least 0 and below 16,777,215")
    if kept_rows not in (0, experts.size):
        raise CardError("the virtual card drops no tokens in a permutation")
    order = np.argsort(experts.reshape(-1), kind="stable")
    return tokens.take(order // choices, 0), np.argsort(order)


@aclnn("MoeTokenPermuteGrad", needs_910b=True)
def permute_grad(d_rows: Floats, slots: _Slots, choices: int, is_padded: bool, d_tokens: AlikeOut) -> Array:
    _check_slots(d_rows, slots, choices, is_padded)
    return d_rows[slots].reshape(-1, choices, d_rows.shape[1]).sum(1)


@aclnn("MoeTokenUnpermute", needs_910b=True)
def unpermute(
    rows: Floats, slots: _Slots, weights: AnyFloats | None, is_padded: bool, _shape: Ints | None, out: AlikeOut
) -> Array:
    _check_slots(rows, slots, _choices(weights, slots), is_padded)
    if weights is None:
        return rows[slots]
    return (rows[slots].reshape(*weights.shape, rows.shape[1]) * weights[..., None]).sum(1)


@aclnn("MoeTokenUnpermuteGrad", needs_910b=True)
def unpermute_grad(
    rows: Floats, dy: Floats, slots: _Slots, weights: AnyFloats | None, is_padded: bool, _shape: Ints | None,
    d_rows: AlikeOut, d_weights: Out | None,
) -> tuple[Array, Array | None]:  # fmt: skip
    require(rows.size and dy.size, "no input is empty")
    choices = _choices(weights, slots)
    _check_slots(rows, slots, choices, is_padded)
    require(dy.shape == (len(rows) // choices, rows.shape[1]), "dy has one row a token")
    assignments = np.argsort(slots)
    spread = dy[assignments // choices]
    if weights is None:
        return spread, None
    return spread * weights.reshape(-1, 1)[assignments], (spread * rows).sum(1)[slots].reshape(weights.shape)
