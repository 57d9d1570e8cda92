"""A model as plain numbers: what each of its top-level cells holds and does on one rank, for one micro-batch."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import mindspore as ms
from mindspore import nn

from mindtrain.config.sections import Recipe
from mindtrain.layers.base import stated, stated_within
from mindtrain.layers.mlp import MLP, GatedMLP
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh, Split
from mindtrain.planning.offload import is_offloading_layer, offloaded_bytes
from mindtrain.tasks.network import Network
from mindtrain.training.optimizers.building import StateBytes, state_bytes


class Weight(NamedTuple):
    shape: tuple[int, ...]
    split: Split
    itemsize: int
    trains: bool
    is_reshaped: bool
    is_copy: bool
    """The head's use of a tied table, which is a tensor of its own only where the head is on another stage."""
    state: StateBytes

    def pieces(self, mp: int, ep: int, dp: int, axes: int | None = None) -> int:
        return math.prod({"mp": mp, "ep": ep, "dp": dp}.get(str(axis), 1) for axis in self.split[:axes])


@dataclass(frozen=True)
class Part:
    weights: tuple[Weight, ...]
    kept: int
    """Bytes saved for the backward pass."""
    cheap: int
    """Those of them that `select_recompute` makes again instead."""
    passing: int
    """Bytes needed for a moment."""
    boundary: int
    """Bytes of its input, which is all that it keeps when recomputed."""
    is_encoder_block: bool
    offloaded: int = 0
    """Those of `kept` that the host holds, unless it is recomputed."""

    @property
    def trains(self) -> bool:
        return any(weight.trains for weight in self.weights)

    @functools.cached_property
    def frozen_share(self) -> float:
        sizes = [math.prod(weight.shape) for weight in self.weights]
        return sum(size for size, weight in zip(sizes, self.weights) if not weight.trains) / max(sum(sizes), 1)


class Parts(NamedTuple):
    first: tuple[Part, ...]
    layers: tuple[Part, ...]
    last: tuple[Part, ...]


def _optimizer_state(model: Network, recipe: Recipe, layout: Layout) -> dict[str, StateBytes]:
    sizes: dict[str, StateBytes] = {}
    for stage in range(layout.pp) if recipe.trains else ():
        trained = [weight for weight in model.weights_of(stage) if weight.requires_grad]
        mesh = Mesh(layout, stage * layout.stage_ranks, connect=False)
        sizes |= state_bytes(recipe.optimizer, trained, mesh, recipe.context.device_target == "Ascend")
    return sizes


def _cheap_bytes(cell: nn.Cell, layout: Layout) -> int:
    """Return what is kept only as the result of a kernel that is cheap to recompute, or within one."""
    kept = stated(cell, "kept_bytes")
    if is_offloading_layer(cell):
        return 0
    if stated(cell, "cheap_to_recompute"):
        return kept
    if isinstance(cell, MLP | GatedMLP):
        # It keeps its input, and two or three tensors of its width. One of those is the activation's result.
        width = cell.down.inputs / layout.mp
        return int(kept * width / (cell.down.outputs + width * (2 if isinstance(cell, MLP) else 3)))
    # A norm's result is as large as its input. With sequence parallelism, the next layer keeps a gathered copy instead.
    return stated(cell, "input_bytes") * (not layout.sequence_parallel)


def parts_of(model: Network, recipe: Recipe, layout: Layout) -> Parts:
    """`model` was built for `layout`, and `recipe` says which optimiser trains it, if any does."""
    state = _optimizer_state(model, recipe, layout)
    first, layers, last = model.sections()
    in_first = {id(weight) for cell in first for weight in cell.get_parameters()}

    def weight(parameter: ms.Parameter, is_last: bool) -> Weight:
        is_copy = is_last and (parameter.spec.copy_of is not None or id(parameter) in in_first)
        return Weight(
            parameter.spec.shape,
            parameter.spec.split,
            parameter.itemsize,
            parameter.requires_grad,
            parameter.spec.is_reshaped,
            is_copy,
            state.get(parameter.name, StateBytes()),
        )

    def part(cell: nn.Cell, is_last: bool = False) -> Part:
        return Part(
            tuple(weight(parameter, is_last) for parameter in cell.get_parameters()),
            kept=sum(stated_within(cell, "kept_bytes")),
            cheap=sum(_cheap_bytes(inner, layout) for _, inner in cell.cells_and_names()),
            passing=max(stated_within(cell, "passing_bytes")),
            boundary=next(filter(None, stated_within(cell, "input_bytes")), 0),
            is_encoder_block=stated(cell, "is_encoder_block"),
            offloaded=offloaded_bytes(cell),
        )

    return Parts(tuple(map(part, first)), tuple(map(part, layers)), tuple(part(cell, True) for cell in last))
