"""Freezing weights. A frozen one is held once, in the dtype that it is used in, and no gradient is made for it."""

import math
from dataclasses import replace

import mindspore as ms

from mindtrain.layers.base import stated
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.linear import ColumnLinears, Linear
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, lazy_weight, stored_name, stored_specs
from mindtrain.models.base import Model
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Split


def unpack_where_partly_frozen(model: Model, setup: Setup, frozen: set[str]) -> None:
    for _, cell in list(model.cells_and_names()):
        if isinstance(cell, ColumnLinears):
            parts = stored_specs(getattr(cell, cell.weight_names[0]))
            if 0 < len(parts.keys() & frozen) < len(parts):
                cell.unpack(setup)


def freeze(model: Model, setup: Setup, frozen: set[str]) -> None:
    for weight in model.get_parameters():
        if not frozen.isdisjoint(stored_specs(weight)):
            weight.requires_grad = False
    for _, cell in model.cells_and_names():
        state = [weight for weight in cell.get_parameters(expand=False) if weight.spec.role is Role.STATE]
        if stated(cell, "state_figures") and state and all(stored_name(weight) in frozen for weight in state):
            cell.state_figures = ()
    _narrow_tables(model, setup.precision.compute)


def frozen_shards(layout: Layout, shape: tuple[int, ...], split: Split, itemsize: int, threshold_kib: int) -> int:
    """Return among how many data ranks a frozen weight's slice is shared out."""
    degrees = {"mp": layout.mp, "ep": layout.ep}
    own = [size // degrees.get(str(axis), 1) for size, axis in zip(shape, split)]
    shards = layout.stage_ranks // degrees["ep" if split[0] == "ep" else "mp"]
    is_worthwhile = len(shape) > 1 and math.prod(own) * itemsize >= threshold_kib * 1024
    return shards if layout.shards_frozen and is_worthwhile and own[0] % shards == 0 else 1


def shard_frozen_weights(model: Model, layout: Layout, threshold_kib: int) -> None:
    for weight in model.untrainable_params():
        spec = weight.spec
        if (
            spec.role is not Role.STATE
            and frozen_shards(layout, spec.shape, spec.split, weight.itemsize, threshold_kib) > 1
        ):
            weight.spec = replace(spec, is_gathered=True)


def _narrow_tables(model: Model, dtype: ms.dtype.Type) -> None:
    """A table is float32 only for the sake of its gradient. Changing a weight's dtype in place would fill it."""
    narrowed: dict[int, ms.Parameter] = {}

    def narrow(table: ms.Parameter) -> ms.Parameter:
        if id(table) not in narrowed:
            original = table.spec.copy_of
            spec = table.spec if original is None else replace(table.spec, copy_of=narrow(original))
            narrowed[id(table)] = lazy_weight(spec, dtype)
            narrowed[id(table)].requires_grad = False
        return narrowed[id(table)]

    held = [(cell, *pair) for _, cell in model.cells_and_names() for pair in cell.parameters_and_names(expand=False)]
    for cell, attribute, weight in held:
        is_table = weight.spec.role is Role.EMBEDDING and isinstance(cell, Embedding | Linear)
        if is_table and not weight.requires_grad and weight.dtype != dtype:
            setattr(cell, attribute, narrow(weight))
