"""Weights that a card holds in another form than files do: joined, padded, or with two axes merged.

These forms depend on the layout, and what is saved never does. A rank's slice of such a weight is made of at most one
region of each stored tensor, so it is read and written like any other.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mindtrain.layers.weights import Packing, StoredPart, WeightSpec
from mindtrain.parallel.slices import Region, shape_of

_ALIGNED_ROWS = 16


def _rows(first: int, stop: int, values: np.ndarray) -> np.ndarray:
    return values[first:stop]


@dataclass(frozen=True)
class _Rows(Packing):
    """Along axis 0, each of `ranks` has its share of the first tensor, then of the next. Any further rows are zeros."""

    ranks: int

    def parts(self, region: Region) -> Iterator[StoredPart]:
        (start, stop), offset = region[0], 0
        for rank in range(self.ranks):
            for spec in self.stored:
                share = spec.shape[0] // self.ranks
                first, last = max(start, offset), min(stop, offset + share)
                if first < last:
                    shift = rank * share - offset
                    own = ((first + shift, last + shift), *region[1:])
                    yield StoredPart(spec, own, partial(_rows, first - start, last - start))
                offset += share


@dataclass(frozen=True)
class _Slots(Packing):
    """The last axis has each rank's share of every slot in turn. No optimiser shards that axis further."""

    def parts(self, region: Region) -> Iterator[StoredPart]:
        (spec,), (start, stop) = self.stored, region[-1]
        slots = spec.shape[-2]
        own = (*region[:-1], (0, slots), (start // slots, stop // slots))
        yield StoredPart(spec, own, lambda values: values.reshape(shape_of(own)))


def joined(specs: Sequence[WeightSpec], ranks: int) -> WeightSpec:
    """Return one weight for several that differ only in their number of rows, and whose rows `ranks` share out."""
    rows, name = sum(spec.shape[0] for spec in specs), "_".join(spec.name for spec in specs)
    return replace(specs[0], shape=(rows, *specs[0].shape[1:]), name=name, packing=_Rows(tuple(specs), ranks))


def padded(spec: WeightSpec, ranks: int) -> WeightSpec:
    """Return a weight whose rows `ranks` can share out. If that takes padding, each share is also aligned."""
    if spec.shape[0] % ranks == 0:
        return spec
    step = ranks * _ALIGNED_ROWS
    rows = math.ceil(spec.shape[0] / step) * step
    return replace(spec, shape=(rows, *spec.shape[1:]), packing=_Rows((spec,), 1))


def with_slots_merged(spec: WeightSpec) -> WeightSpec:
    """For a weight of [..., slots, width], return the [..., slots x width] that a matmul reads without a copy."""
    shape, split = (*spec.shape[:-2], spec.shape[-2] * spec.shape[-1]), (*spec.split[:-2], spec.split[-1])
    return replace(spec, shape=shape, split=split, is_reshaped=False, packing=_Slots((spec,)))
