"""The tensors that one rank holds, by the names that checkpoints give them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import mindspore as ms
import numpy as np

from mindtrain import internals
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.saving import Slice
from mindtrain.checkpoint.sources import WeightSource, some_of
from mindtrain.errors import InputError
from mindtrain.parallel.slices import CompiledSplit, Placement, whole


def placement_of(weight: ms.Parameter, splits: Mapping[str, CompiledSplit] | None, rank: int) -> Placement:
    """Return the part of a weight that `rank` holds. With no `splits`, the compiler has split nothing."""
    shape = weight.spec.shape
    if splits is None:
        return Placement(shape, whole(shape), is_first_copy=rank == 0)
    compiled = splits[weight.name].placement(shape, rank)
    return compiled if weight.spec.copy_of is None else replace(compiled, is_first_copy=False)


@dataclass(frozen=True)
class Held:
    """`parameters` all hold this tensor: first its float32 original, then any narrower working copy."""

    parameters: tuple[ms.Parameter, ...]
    placement: Placement

    def value(self) -> np.ndarray:
        original = self.parameters[0]
        return (original if original.dtype == ms.float32 else original.float()).asnumpy()

    def fill(self, values: np.ndarray) -> None:
        for parameter in self.parameters:
            internals.overwrite(parameter, values)


@dataclass(frozen=True)
class State:
    weights: Mapping[str, Held]
    optimizer: Mapping[str, Held]
    """Called KIND/WEIGHT, as in adam_m/norm.weight."""
    scalars: Mapping[str, ms.Parameter]

    @property
    def tensors(self) -> dict[str, Held]:
        return {**self.weights, **self.optimizer}

    def load_weights(self, source: WeightSource) -> None:
        for name, held in self.weights.items():
            held.fill(source.read(name, held.placement.region))

    def resume_from(self, checkpoint: Checkpoint) -> None:
        if missing := [name for name in self.optimizer if name not in checkpoint.manifest.tensors]:
            raise InputError(
                f"optimizer.type: {checkpoint.folder} was saved with another, or with more weights frozen, and lacks "
                f"{some_of(missing)}. To start from its weights alone, turn resume_training off."
            )
        for name, held in self.tensors.items():
            held.fill(checkpoint.read(name, held.placement.region))
        for name, value in checkpoint.manifest.progress.scalars.items():
            if name in self.scalars:
                internals.overwrite(self.scalars[name], np.array(value))

    def scalar_values(self) -> dict[str, float]:
        return {name: float(parameter.asnumpy()) for name, parameter in self.scalars.items()}

    def slices_to_save(self) -> dict[str, Slice]:
        """Of the ranks that hold the same slice, only the first writes it."""
        trained = {name for name, held in self.weights.items() if held.parameters[-1].requires_grad}
        return {
            name: Slice(held.placement.shape, held.placement.region, held.value, name in trained)
            for name, held in self.tensors.items()
            if held.placement.is_first_copy
        }
