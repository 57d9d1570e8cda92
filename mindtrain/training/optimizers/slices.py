"""Sums and gathers across the slices of a weight, for an update that is not elementwise.

The compiler checks the update with whole shapes, and then slices its tensors. Which slice a rank gets is known only
after that, because the compiler chooses the optimiser's shards. So nothing here names a slice's shape. A slice is
put in its place among zeros by index tables that are filled after compiling, and the stage then sums the results.
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain import internals
from mindtrain.errors import MindtrainError
from mindtrain.operators import on_ascend, running_total
from mindtrain.parallel.mesh import Mesh
from mindtrain.parallel.slices import Placement


def _table(name: str, shape: tuple[int, ...], dtype: type) -> ms.Parameter:
    return ms.Parameter(Tensor(np.zeros(shape, dtype)), name=name, requires_grad=False)


def _along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return internals.IndexSelect()(x, axis, positions) if on_ascend() else ops.gather(x, positions, axis)


@ms.jit_class
class _CutAxis:
    """An axis along which ranks may hold different parts of a weight.

    Each table is an attribute of its own, because the compiler fails on a Parameter that a tuple brings in unused.
    """

    def __init__(self, name: str, shape: tuple[int, ...], axis: int) -> None:
        self.axis, self.size = axis, shape[axis]
        self.others = tuple(other for other in range(len(shape)) if other != axis)
        self.first = Tensor([0], ms.int32)
        self.start = _table(f"slice_start_{axis}.{name}", (), np.int32)
        self.sources = _table(f"slice_sources_{axis}.{name}", (self.size,), np.int32)
        self.mask = _table(f"slice_mask_{axis}.{name}", (self.size,) + (1,) * len(shape[axis + 1 :]), np.float32)

    def locate(self, start: int, stop: int) -> None:
        positions = np.arange(self.size)
        nearest = np.clip(positions, start, stop - 1)
        internals.overwrite(self.start, np.array(start))
        internals.overwrite(self.sources, nearest - start)
        internals.overwrite(self.mask, (nearest == positions).reshape(self.mask.shape))

    def among_zeros(self, part: Tensor) -> Tensor:
        return _along(part, self.sources, self.axis) * ops.cast(self.mask, part.dtype)

    def own_part(self, whole: Tensor, weight: Tensor) -> Tensor:
        # The positions are counted along the weight's slice, because a range would be a constant of the whole length.
        line = weight
        for other in self.others:
            line = _along(line, self.first, other)
        line = line.reshape(-1)
        ones = 1 - ops.cast(ops.Less()(line, line), ms.int32)
        return _along(whole, running_total(ones, 0) - 1 + self.start, self.axis)


@ms.jit_class
class WeightSlice:
    """This rank's slice of one weight. Each `x` is a tensor that is sliced like it, such as its gradient."""

    def __init__(self, weight: ms.Parameter, original: ms.Parameter, mesh: Mesh) -> None:
        layout, spec = mesh.layout, weight.spec
        self.name, self.original = weight.name, original
        self.shape, self.ndim = spec.shape, len(spec.shape)
        """Of the whole weight."""
        self.cuts = tuple(
            _CutAxis(self.name, self.shape, axis)
            for axis, split in enumerate(spec.split)
            if layout.partitioned and (mesh.pieces((split,)) > 1 or (axis == 0 and layout.sharded_optimizer))
        )
        if self.cuts:
            self.stage = mesh.group(layout.stage_ranks)
            # The share is 0 where an earlier rank of the stage holds the same slice.
            self.share = _table(f"slice_share.{self.name}", (), np.float32)

    def locate(self, placement: Placement) -> None:
        """Fill the tables, once the compiler has said which part this rank holds."""
        cuts = {cut.axis: cut for cut in self.cuts}
        for axis, (start, stop) in enumerate(placement.region):
            if axis in cuts:
                cuts[axis].locate(start, stop)
            elif stop - start != self.shape[axis]:
                raise MindtrainError(f"The compiler split axis {axis} of {self.name}, which its layer does not state.")
        if cuts:
            internals.overwrite(self.share, np.array(placement.is_first_copy))

    def sum(self, x: Tensor, axes: int | tuple[int, ...] | None = None) -> Tensor:
        """Return the sum of the whole tensor, as a scalar. With `axes`, sum over those, and keep each with size 1."""
        self._require_shape(x)
        if axes is None:
            return self._over_stage(ops.ReduceSum()(x))
        summed = tuple([axis % self.ndim for axis in (axes if isinstance(axes, tuple) else (axes,))])
        return self._joined(ops.ReduceSum(True)(x, summed) if len(summed) > 0 else x, summed)

    def gather(self, x: Tensor) -> Tensor:
        """Return the whole tensor, on every rank of the stage."""
        self._require_shape(x)
        return self._joined(x, ())

    def spread(self, x: Tensor) -> Tensor:
        """Return this rank's term of a sum over the stage that gives the whole tensor. The weight must have cuts."""
        x = x * ops.cast(self.share, x.dtype)
        for cut in self.cuts:
            x = cut.among_zeros(x)
        return x

    def own_part(self, whole: Tensor) -> Tensor:
        """Return this rank's slice of a tensor shaped like the whole weight. An axis of size 1 is left to broadcast."""
        if whole.ndim != self.ndim:
            raise ValueError(f"own_part needs a tensor with the {self.ndim} axes of {self.name}, not {whole.ndim}.")
        for axis in range(self.ndim):
            if whole.shape[axis] != 1 and whole.shape[axis] != self.shape[axis]:
                raise ValueError(f"own_part needs axis {axis} to have size 1, or the size that it has in {self.name}.")
        part = whole
        for cut in self.cuts:
            if whole.shape[cut.axis] > 1:
                part = cut.own_part(part, self.original)
        return part

    def _require_shape(self, x: Tensor) -> None:
        if x.shape != self.shape:
            raise ValueError(f"sum and gather need a tensor that is shaped like {self.name}.")

    def _joined(self, x: Tensor, summed: tuple[int, ...]) -> Tensor:
        for cut in self.cuts:
            if cut.axis not in summed:
                x = cut.among_zeros(x)
        return self._over_stage(x)

    def _over_stage(self, x: Tensor) -> Tensor:
        return self.stage.sum(x * ops.cast(self.share, x.dtype)) if len(self.cuts) > 0 else x
