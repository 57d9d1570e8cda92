"""Orthogonalising whole matrices, of which each rank holds only a slice.

Weights of one shape go in batches. Each rank of a team receives one of a batch whole, and the team then swaps results,
so the work is shared and the traffic is that of one AllReduce. A stack of experts needs none of this, because expert
parallelism and the optimiser's shards both leave each expert's matrices whole.
"""

import math
from collections.abc import Callable, Sequence

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.kernels.each import picked
from mindtrain.kernels.newton_schulz import NewtonSchulz
from mindtrain.layers.weights import WeightSpec
from mindtrain.operators import split_evenly
from mindtrain.parallel.layout import CARDS_A_SERVER, Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.training.optimizers.slices import WeightSlice

Tensors = tuple[Tensor, ...]
_BATCH_ELEMENTS = 2**30
"""A rank holds a whole batch twice over for a moment, so the widest models have smaller teams."""


def team_size(layout: Layout, largest: int) -> int:
    """Return how many ranks share a batch, given the number of elements in the stage's largest matrix."""
    most = min(CARDS_A_SERVER, _BATCH_ELEMENTS // max(largest, 1)) if layout.partitioned else 1
    return next((size for size in range(most, 1, -1) if layout.stage_ranks % size == 0), 1)


def axes_of(spec: WeightSpec) -> str:
    """A plain matrix is [outputs, inputs]. Any other weight that does not state its axes has none."""
    return spec.axes or "oi" * (len(spec.shape) == 2)


@ms.jit_class
class Batch:
    """Weights of one shape, by their positions. `orthogonalise` takes and returns this rank's slices of them."""

    def __init__(self, indices: Sequence[int], spec: WeightSpec, kernel: NewtonSchulz) -> None:
        self.indices, self.kernel = tuple(indices), kernel
        axes = axes_of(spec)
        self.has_slots = "s" in axes
        rows, columns = (size for axis, size in zip(axes, spec.shape) if axis in "io")
        self.is_tall = rows > columns
        # A small gradient would round to 0 in float16, because it is not yet divided by its norm.
        self.sent_dtype = ms.bfloat16 if kernel.dtype == ms.bfloat16 else ms.float32

    def orthogonalise(self, directions: Tensors) -> Tensors:
        raise NotImplementedError

    def iterate(self, whole: Tensor) -> Tensor:
        if not self.has_slots:
            return self.kernel(whole, self.is_tall)
        slots_first = tuple(range(whole.ndim - 3)) + (whole.ndim - 2, whole.ndim - 3, whole.ndim - 1)
        return ops.transpose(self.kernel(ops.transpose(whole, slots_first), self.is_tall), slots_first)


@ms.jit_class
class _Experts(Batch):
    """One stack. Tensor parallelism cuts through each expert, where there is no expert parallelism."""

    def __init__(self, index: int, spec: WeightSpec, kernel: NewtonSchulz, mesh: Mesh) -> None:
        super().__init__([index], spec, kernel)
        self.tensor, self.is_cut = mesh.tensor, "mp" in spec.split and mesh.tensor.size > 1
        self.cut_axis = spec.split.index("mp") if self.is_cut else 0

    def orthogonalise(self, directions: Tensors) -> Tensors:
        if not self.is_cut:
            return (self.iterate(directions[0]),)
        # How many experts a rank holds is not known yet, so these splits name only the number of parts.
        gathered = self.tensor.gather(ops.cast(directions[0], self.sent_dtype))
        whole = ops.concat(ops.Split(0, self.tensor.size)(gathered), self.cut_axis)
        return (ops.Split(self.cut_axis, self.tensor.size)(self.iterate(whole))[self.tensor.index],)


@ms.jit_class
class _Alone(Batch):
    """One weight, on which every rank does the same work."""

    def __init__(self, index: int, spec: WeightSpec, kernel: NewtonSchulz, part: WeightSlice) -> None:
        super().__init__([index], spec, kernel)
        self.part = part

    def orthogonalise(self, directions: Tensors) -> Tensors:
        whole = self.part.gather(ops.cast(directions[0], self.sent_dtype))
        return (self.part.own_part(self.iterate(whole)),)


@ms.jit_class
class _Shared(Batch):
    """Up to a weight for each rank of the team. A rank that is left over repeats the last, and is ignored."""

    def __init__(
        self,
        indices: Sequence[int],
        spec: WeightSpec,
        kernel: NewtonSchulz,
        parts: Sequence[WeightSlice],
        mesh: Mesh,
        size: int,
    ) -> None:
        super().__init__(indices, spec, kernel)
        self.parts, self.is_cut = tuple(parts), bool(parts[0].cuts)
        self.of_rank = tuple(min(rank, len(indices) - 1) for rank in range(size))
        self.team = mesh.group(size)
        if self.is_cut:
            self.other_teams = mesh.group(mesh.layout.stage_ranks // size, stride=size)

    def orthogonalise(self, directions: Tensors) -> Tensors:
        if self.is_cut:
            spread = [part.spread(ops.cast(own, self.sent_dtype)) for part, own in zip(self.parts, directions)]
            whole = self.other_teams.sum(self.team.sum_and_split(ops.concat(picked(tuple(spread), self.of_rank))))
        else:
            whole = directions[self.of_rank[self.team.index]]
        results = split_evenly(self.team.gather(self.iterate(whole)), self.team.size, 0)
        return tuple([part.own_part(results[number]) for number, part in enumerate(self.parts)])


def batches_of(
    specs: Sequence[WeightSpec], slice_of: Callable[[int], WeightSlice], kernel: NewtonSchulz, mesh: Mesh
) -> tuple[Batch, ...]:
    """Return batches that have each of these weights once. `slice_of` makes the slice of the one at a position."""
    batches: list[Batch] = []
    alike: dict[tuple[object, ...], list[int]] = {}
    for index, spec in enumerate(specs):
        if "e" in spec.axes:
            batches.append(_Experts(index, spec, kernel, mesh))
        else:
            alike.setdefault((spec.shape, spec.split, axes_of(spec)), []).append(index)
    size = team_size(mesh.layout, max((math.prod(specs[same[0]].shape) for same in alike.values()), default=0))
    for same in alike.values():
        for indices in (same[first : first + size] for first in range(0, len(same), size)):
            spec, parts = specs[indices[0]], [slice_of(index) for index in indices]
            is_alone = len(indices) == 1
            batches.append(
                _Alone(indices[0], spec, kernel, parts[0])
                if is_alone
                else _Shared(indices, spec, kernel, parts, mesh, size)
            )
    return tuple(batches)
