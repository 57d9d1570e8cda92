"""Building a recipe's optimiser: for a rank to run, or on stand-in weights to learn the size of its state."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mindspore as ms
from mindspore.nn.utils import no_init_parameters

from mindtrain import registry
from mindtrain.config.schema import Component
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.weights import lazy_weight
from mindtrain.parallel.mesh import Mesh
from mindtrain.training.optimizers.base import Optimizer, StateTensor
from mindtrain.training.optimizers.whole_matrices import axes_of

_FLOAT32_BYTES = 4
_OWN = "own"


class StateBytes(NamedTuple):
    """The optimiser's state for one weight, without the weight's float32 original."""

    per_element: int = 0
    """Sliced like the weight."""
    whole: int = 0
    """Held by every rank of the stage."""
    is_offloaded: bool = False
    """Whether the host keeps it, and the original too."""
    orthogonalised_axes: str = ""
    """For a weight that Muon orthogonalises, which takes memory for a moment, what its axes count."""


def is_elementwise(section: Component | None) -> bool:
    """A subclass does not inherit the claim, because it may well add a norm of each weight."""
    known = registry.registered("optimizer")
    return section is not None and vars(known.get(section.type, Optimizer)).get("is_elementwise", False)


def build_optimizer(section: Component, weights: list[ms.Parameter], kernels: KernelChoice, mesh: Mesh) -> Optimizer:
    optimizer = registry.build("optimizer", section, "optimizer", weights=weights, kernels=kernels, mesh=mesh)
    state = (own.tensor for own in optimizer.state_tensors.values())
    declared = set(map(id, (*weights, *optimizer.weights, *state)))
    for parameter in optimizer.get_parameters():
        if id(parameter) not in declared:
            _adopt(optimizer, parameter, mesh)
    return optimizer


def _adopt(optimizer: Optimizer, parameter: ms.Parameter, mesh: Mesh) -> None:
    """Have checkpoints hold a Parameter that the optimiser made itself. The compiler never slices such a one."""
    name = f"{_OWN}/{parameter.name}"
    if parameter.size == 1:
        optimizer.own_scalars[name] = parameter
    elif mesh.layout.partitioned:
        raise InputError(
            f"optimizer.type: {type(optimizer).__name__} makes the Parameter '{parameter.name}' itself, so a split "
            "model has no place for it. Make state with `zeros` or `whole_zeros`, and keep a constant in a Tensor."
        )
    else:
        optimizer.state_tensors[name] = StateTensor(_OWN, optimizer.working[0], parameter, parameter.shape)


def state_bytes(
    section: Component, weights: Sequence[ms.Parameter], mesh: Mesh, on_card: bool = True
) -> dict[str, StateBytes]:
    """Return the size of the state for each of a stage's trained weights, by its name. Nothing is allocated."""
    # Making state marks its weight for the compiler, so the model's own weights are kept out of it.
    stand_ins = [lazy_weight(weight.spec, weight.dtype) for weight in weights]
    for stand_in, weight in zip(stand_ins, weights):
        stand_in.name = weight.name
    with no_init_parameters():
        optimizer = build_optimizer(section, stand_ins, KernelChoice(is_quiet=True), mesh)
    sizes = {weight.name: StateBytes() for weight in weights}
    for state in optimizer.state_tensors.values():
        per_element, whole, *_ = sizes[state.weight.name]
        if state.whole_shape is None:
            per_element += _FLOAT32_BYTES
        else:
            whole += _FLOAT32_BYTES * math.prod(state.whole_shape)
        sizes[state.weight.name] = StateBytes(per_element, whole, on_card and optimizer.wants_offload)
    for weight in optimizer.held_whole(weights):
        sizes[weight.name] = sizes[weight.name]._replace(orthogonalised_axes=axes_of(weight.spec))
    return sizes
