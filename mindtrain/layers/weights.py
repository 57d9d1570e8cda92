"""What is stated about a weight when it is made, and the name that it is stored under."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import mindspore as ms
import numpy as np
from mindspore.common.initializer import initializer
from mindspore.nn.utils import no_init_parameters

from mindtrain.parallel.mesh import Split
from mindtrain.parallel.slices import Region


class Role(enum.Enum):
    """What a weight is for. Optimisers group weights by this, and FLOPs are counted by it."""

    MATRIX = "matrix"
    """Every token is multiplied by it."""
    EMBEDDING = "embedding"
    """A table whose rows are looked up."""
    HEAD = "head"
    ROUTER = "router"
    GAIN = "gain"
    BIAS = "bias"
    STATE = "state"
    """It is loaded and saved like any weight, but `Layer.update_state` changes it, and no gradient does."""
    CACHE = "cache"
    """A KV cache is split like a weight, but is never loaded or saved."""


@dataclass(frozen=True)
class WeightSpec:
    """A weight as a whole. After compiling, its Parameter holds only this rank's slice."""

    shape: tuple[int, ...]
    split: Split
    mean: float
    std: float
    role: Role
    name: str = ""
    """The last part of its stored name, which follows its layer's place in the model."""
    is_new: bool = False
    """Whether pretrained files may lack it, as they do a reward head."""
    is_reshaped: bool = False
    """Whether its layer reshapes it before use, which takes the memory of a copy."""
    copy_of: ms.Parameter | None = field(default=None, compare=False, repr=False)
    """For the last pipeline stage's copy of a tied table, the original in the first stage."""
    packing: "Packing | None" = None
    """Set where files hold it in another form."""
    is_added: bool = False
    """Whether it belongs to a term that was added to the model, as LoRA's factors do. The base files lack it."""
    needs_seeds: bool = False
    """Whether what it multiplies goes through dropout first, so that its layer must be given the rows' seeds."""
    is_gathered: bool = False
    """Whether the data ranks each hold a part of this frozen weight's slice, and gather the rest when they need it."""
    is_stored: bool = True
    """False for a weight that is there only to shape the graph."""
    axes: str = ""
    """For a projection, what each stored axis counts: experts, inputs, slots or outputs, by their first letters."""
    param_group: int | None = None
    """The number of the entry of `optimizer.param_groups` that it is in."""


class StoredPart(NamedTuple):
    """The region of one stored tensor that lies in a rank's slice of a weight."""

    spec: WeightSpec
    region: Region
    view: Callable[[np.ndarray], np.ndarray]
    """Given the slice, it returns that part of the same memory."""


@dataclass(frozen=True)
class Packing:
    """How a weight is made of the tensors that files hold. `packing.py` has the kinds."""

    stored: tuple[WeightSpec, ...]

    def parts(self, region: Region) -> Iterator[StoredPart]:
        raise NotImplementedError


def lazy_weight(spec: WeightSpec, dtype: ms.dtype.Type) -> ms.Parameter:
    """Return zeros that take no memory. The values arrive after compiling, when each rank knows its slice."""
    with no_init_parameters():
        weight = ms.Parameter(initializer("zeros", spec.shape, dtype))
    weight.requires_grad = spec.role not in (Role.STATE, Role.CACHE)
    weight.spec = spec
    return weight


def stored_name(weight: ms.Parameter) -> str:
    """Return the name that both copies of a tied table go by. A weight that is not packed is saved under it."""
    return weight.name if weight.spec.copy_of is None else weight.spec.copy_of.name


def original_spec(weight: ms.Parameter) -> WeightSpec:
    """Return the spec that both copies of a tied table go by."""
    return (weight if weight.spec.copy_of is None else weight.spec.copy_of).spec


def stored_specs(weight: ms.Parameter) -> dict[str, WeightSpec]:
    """Return the tensors that files hold for a weight, by name."""
    if not weight.spec.is_stored:
        return {}
    if weight.spec.packing is None:
        return {stored_name(weight): weight.spec}
    return {name_of_part(weight, spec): spec for spec in weight.spec.packing.stored}


def name_of_part(weight: ms.Parameter, part: WeightSpec) -> str:
    return stored_name(weight).removesuffix(weight.spec.name) + part.name
