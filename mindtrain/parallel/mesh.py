"""The mesh that layers shard themselves over.

A layer writes its maths for one rank's slices and declares how its inputs and outputs are split.
MindSpore's compiler slices the weights, sums their gradients, shards the optimiser and cuts the
pipeline. On one device the per-rank function is simply called.

Activations are [tokens, hidden], with a micro-batch's rows laid end to end. Data, context and
sequence parallelism all split that one axis, so no collective needs a transpose.
"""

import functools
import linecache
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain import internals
from mindtrain.parallel.group import Group
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.slices import CompiledSplit

Split = tuple[str | tuple[str, ...] | None, ...]
"""For each axis of a tensor, the mesh axes that split it."""
Shape = Sequence[int]

ROWS: Split = ("dp", None)
EVERY_RANK: Split = (("dp", "cp", "mp"), None)
# Experts see a stage's ranks as a second mesh: `ep` ranks share out the experts, in `ep_copies` sets.
EVERY_EXPERT_RANK: Split = (("ep_copies", "ep"), None)


class Output(NamedTuple):
    """The result of a per-rank function. `shape` gets the whole shapes of the inputs."""

    split: Split
    dtype: ms.dtype.Type
    shape: Callable[..., Shape] = lambda first, *_: first


@ms.jit_class
class TokenSplit:
    """Moves activations between their home, split under sequence parallelism, and a tensor-parallel matmul."""

    def __init__(self, tensor: Group, sequence_parallel: bool) -> None:
        self.tensor = tensor
        self.is_split = sequence_parallel

    def gather(self, x: Tensor) -> Tensor:
        return self.tensor.gather(x) if self.is_split else x

    def reduce(self, partial: Tensor) -> Tensor:
        return self.tensor.sum_and_split(partial) if self.is_split else self.tensor.sum(partial)

    def own_part(self, x: Tensor) -> Tensor:
        return self.tensor.own_part(x) if self.is_split else x


class Mesh:
    """One rank's view of a layout. With `connect` False it only describes: nothing can be compiled on it."""

    def __init__(self, layout: Layout, rank: int = 0, connect: bool = True, recompute_collectives: bool = True) -> None:
        self.layout, self.rank = layout, rank
        self.stage = layout.stage_of(rank)
        self._connect, self._recompute_collectives = connect, recompute_collectives
        self.sizes = {"dp": layout.dp, "cp": layout.cp, "mp": layout.mp}
        self._expert_sizes = {"ep_copies": layout.stage_ranks // layout.ep, "ep": layout.ep}
        self.tensor = self.group(layout.mp)
        self.context = self.group(layout.cp, stride=layout.mp)
        self.row = self.group(layout.cp * layout.mp)
        self.tokens = TokenSplit(self.tensor, layout.sequence_parallel)
        self.token_holders = self.row if layout.sequence_parallel else self.context
        """The ranks that hold the parts of a data shard's hidden states."""
        self.hidden: Split = EVERY_RANK if layout.sequence_parallel else (("dp", "cp"), None)

    def group(self, size: int, stride: int = 1, always_recomputed: bool = False) -> Group:
        """Return this rank's group of `size` ranks that lie `stride` apart."""
        first, recomputed = self.rank - self.rank // stride % size * stride, self._recompute_collectives
        return Group(
            range(first, first + size * stride, stride), self.rank, self._connect, recomputed or always_recomputed
        )

    def data_shards(self, split: Split) -> tuple[Split, Group]:
        """Return `split` with axis 0 cut again among the data ranks that hold one slice, and those ranks.

        A recomputed layer always gathers from them again, since keeping the result would undo the saving.
        """
        layout, is_by_expert = self.layout, split[0] == "ep"
        axes, stride = (("ep_copies",), layout.ep) if is_by_expert else (("dp", "cp"), layout.mp)
        return ((*_axis_names(split[:1]), *axes), *split[1:]), self.group(layout.stage_ranks // stride, stride, True)

    def as_compiled(self, split: Split) -> CompiledSplit:
        """The compiler does not report how it cut an axis that several of the mesh's axes share."""
        sizes = self._expert_sizes if "ep" in _axis_names(split) else self.sizes
        from_the_end = list(sizes)[::-1]
        tensor_map = [[from_the_end.index(name) for name in _axis_names((axis,))] or [-1] for axis in split]
        return CompiledSplit(list(sizes.values()), tensor_map)

    def pieces(self, split: Split) -> int:
        """Return how many different slices `split` cuts a tensor into."""
        sizes = self.sizes | self._expert_sizes
        return math.prod(sizes[name] for name in _axis_names(split))

    def per_rank(
        self, function: Callable[..., Tensor], inputs: Sequence[Split], output: Output, writes: tuple[int, ...] = ()
    ) -> Callable[..., Tensor]:
        """Return `function`, which is written for one rank's slices, as an operator on whole tensors.

        It has one result: MindSpore 2.9 confuses the results of a partitioned Morph that has several.
        `writes` has the positions of the inputs, all parameters, that it changes in place.
        """
        if not (self.layout.partitioned and self._connect):
            return function

        def shape(*input_shapes: Shape) -> list[int]:
            return list(output.shape(*input_shapes))

        def dtype(*_: Any) -> ms.dtype.Type:
            return output.dtype

        sizes = self._expert_sizes if "ep" in _axis_names(inputs[0]) else self.sizes
        matrix = ms.Layout(tuple(sizes.values()), tuple(sizes))
        placed = [matrix(*(axis or "None" for axis in split)) for split in (*inputs, output.split)]
        operator = ops.Morph(_fixed_arity(len(inputs))(function), shape, dtype)
        operator.add_prim_attr("self_define_shard", True)
        # Morph assumes side effects, and ordering needless ones makes some compiler passes exponential.
        for effect in ("side_effect_io",) if writes else ("side_effect_mem", "side_effect_io"):
            operator.del_prim_attr(effect)
        operator = operator.shard(tuple(placed[:-1]), (placed[-1],))
        return _after_reading(operator, writes) if writes else operator


def _after_reading(operator: Callable[..., Tensor], written: tuple[int, ...]) -> Callable[..., Tensor]:
    """Return `operator` reading its other weights first, as one with no side effect would.

    Cutting a pipeline starts each later stage from an untyped ordering token, which a Morph refuses.
    Reading two or more weights together yields a typed one.
    """
    read = internals.weight_reader()

    def call(*inputs: Tensor) -> Tensor:
        return operator(*[value if index in written else read(value) for index, value in enumerate(inputs)])

    return call


@functools.cache
def _fixed_arity(count: int) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Return a wrapper that gives a function exactly `count` parameters, because Morph refuses *args.

    MindSpore compiles a function from its source, so the source is written here and left where `inspect` finds it.
    """
    names, file = ", ".join(f"x{index}" for index in range(count)), f"<per-rank function of {count} inputs>"
    source = f"def wrap(function):\n    def call({names}):\n        return function({names})\n    return call\n"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    return namespace["wrap"]


def _axis_names(split: Split) -> list[str]:
    return [name for axis in split if axis for name in ((axis,) if isinstance(axis, str) else axis)]
