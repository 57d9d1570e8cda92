"""The tensors that one rank holds, by the names that checkpoints give them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import mindspore as ms
import numpy as np

from mindtrain import internals
from mindtrain.background import on_main_thread
from mindtrain.checkpoint.identity import share_of_total
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.saving import Slice
from mindtrain.checkpoint.sources import WeightSource, some_of
from mindtrain.errors import InputError
from mindtrain.layers.weights import name_of_part, stored_name
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.slices import CompiledSplit, Placement, Region, shape_of, whole
from mindtrain.training.optimizers.base import StateTensor

Splits = Mapping[str, CompiledSplit] | None
"""How the compiler split each parameter, by name. With None, it has split nothing."""


def placement_in_stage(weight: ms.Parameter, splits: Splits, rank: int) -> Placement:
    """Return the part of a weight that `rank` holds, and whether it is the first of its stage to hold that part."""
    shape = weight.spec.shape
    if splits is None:
        return Placement(shape, whole(shape), is_first_copy=rank == 0)
    return splits[weight.name].placement(shape, rank)


def placement_of(weight: ms.Parameter, splits: Splits, rank: int) -> Placement:
    """The same for the whole job, in which the last stage's copy of a tied table is never the first."""
    placement = placement_in_stage(weight, splits, rank)
    return placement if weight.spec.copy_of is None else replace(placement, is_first_copy=False)


@dataclass(frozen=True)
class Held:
    """`parameters` all hold this tensor: first its float32 original, then any narrower working copy."""

    parameters: tuple[ms.Parameter, ...]
    placement: Placement
    view: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Finds the tensor in a parameter's values. A packed weight holds several, or padding too."""

    def value(self) -> np.ndarray:
        original = self.parameters[0]
        is_wide = original.dtype == ms.float32
        return self.view(on_main_thread(lambda: (original if is_wide else original.float()).asnumpy()))


def held_like(
    weight: ms.Parameter, parameters: tuple[ms.Parameter, ...], placement: Placement, prefix: str = ""
) -> dict[str, Held]:
    """Return the stored tensors that lie in `parameters`, which are shaped and placed like `weight`."""
    if not weight.spec.is_stored:
        return {}
    if weight.spec.packing is None:
        return {prefix + stored_name(weight): Held(parameters, placement)}
    return {
        prefix + name_of_part(weight, spec): Held(parameters, replace(placement, shape=spec.shape, region=region), view)
        for spec, region, view in weight.spec.packing.parts(placement.region)
    }


def held_weights(weights: Sequence[ms.Parameter], splits: Splits, rank: int) -> dict[str, Held]:
    held: dict[str, Held] = {}
    for weight in weights:
        held |= held_like(weight, (weight,), placement_of(weight, splits, rank))
    return held


def fill(tensors: Mapping[str, Held], read: Callable[[str, Region], np.ndarray]) -> None:
    """Give each tensor the values that `read` returns for its name and region. Each parameter is written once."""
    by_parameter: dict[int, dict[str, Held]] = {}
    for name, held in tensors.items():
        by_parameter.setdefault(id(held.parameters[0]), {})[name] = held
    for parts in by_parameter.values():
        name, first = next(iter(parts.items()))
        shape = first.parameters[0].shape
        if math.prod(shape) == math.prod(shape_of(first.placement.region)):
            values = read(name, first.placement.region).reshape(shape)
        else:
            values = np.zeros(shape, np.float32)
            for name, held in parts.items():
                held.view(values)[...] = read(name, held.placement.region)
        for parameter in first.parameters:
            _overwrite(parameter, values)


def _overwrite(parameter: ms.Parameter, values: np.ndarray) -> None:
    on_main_thread(lambda: internals.overwrite(parameter, values))


def held_state(name: str, state: StateTensor, splits: Splits, rank: int, layout: Layout) -> dict[str, Held]:
    """Return what a compiled tensor of the optimiser's holds. Refuse one that is not placed as declared."""
    if state.whole_shape is None:
        placement = placement_of(state.weight, splits, rank)
    else:
        is_first_copy = rank % layout.stage_ranks == 0 and state.weight.spec.copy_of is None
        placement = Placement(state.whole_shape, whole(state.whole_shape), is_first_copy)
    if state.tensor.shape != shape_of(placement.region):
        raise InputError(
            f"optimizer.type: this rank should hold {shape_of(placement.region)} of the state {name}, but the compiler "
            f"gave it {state.tensor.shape}. Use all of the state in `update`."
        )
    if state.whole_shape is None:
        return held_like(state.weight, (state.tensor,), placement, f"{state.kind}/")
    return {name: Held((state.tensor,), placement)} if state.weight.spec.is_stored else {}


@dataclass(frozen=True)
class State:
    weights: Mapping[str, Held]
    optimizer: Mapping[str, Held]
    """Called KIND/WEIGHT, as in adam_m/norm.weight."""
    scalars: Mapping[str, ms.Parameter]
    left_in_base: Collection[str] = ()
    """The weights that checkpoints leave out."""

    @property
    def tensors(self) -> dict[str, Held]:
        return {**self.weights, **self.optimizer}

    @property
    def saved_tensors(self) -> dict[str, Held]:
        return {name: held for name, held in self.tensors.items() if name not in self.left_in_base}

    def load_weights(self, source: WeightSource, only_base: bool = False) -> int:
        """Return this rank's share of the total of the weights that checkpoints leave out."""
        shares = []

        def read(name: str, region: Region) -> np.ndarray:
            values = source.read(name, region)
            if name in self.left_in_base and self.weights[name].placement.is_first_copy:
                shares.append(share_of_total(name, values))
            return values

        fill({name: held for name, held in self.weights.items() if name in self.left_in_base or not only_base}, read)
        return sum(shares)

    def resume_from(self, checkpoint: Checkpoint) -> None:
        # Only the optimiser's scalars have a slash. The step's may be absent, because the loss scale may change.
        needed = [*self.optimizer, *(name for name in self.scalars if "/" in name)]
        held_names = {*checkpoint.manifest.tensors, *checkpoint.manifest.progress.scalars}
        if missing := [name for name in needed if name not in held_names]:
            raise InputError(
                f"optimizer.type: {checkpoint.folder} was saved with another, or with more weights frozen, and lacks "
                f"{some_of(missing)}. To start from its weights alone, turn resume_training off."
            )
        for name, held in self.optimizer.items():
            if (saved := checkpoint.manifest.tensors[name].shape) != held.placement.shape:
                raise InputError(
                    f"optimizer: its state {name} has the shape {held.placement.shape}, but {saved} in "
                    f"{checkpoint.folder}. To start from its weights alone, turn resume_training off."
                )
        fill(self.saved_tensors, checkpoint.read)
        for name, value in checkpoint.manifest.progress.scalars.items():
            if name in self.scalars:
                _overwrite(self.scalars[name], np.full(self.scalars[name].shape, value))

    def scalar_values(self) -> dict[str, float]:
        return {name: float(parameter.asnumpy().item()) for name, parameter in self.scalars.items()}

    def slices_to_save(self) -> dict[str, Slice]:
        """Of the ranks that hold the same slice, only the first writes it."""
        trained = {name for name, held in self.weights.items() if held.parameters[-1].requires_grad}
        return {
            name: Slice(held.placement.shape, held.placement.region, held.value, name in trained)
            for name, held in self.saved_tensors.items()
            if held.placement.is_first_copy
        }
