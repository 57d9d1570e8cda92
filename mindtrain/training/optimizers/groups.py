"""Parameter groups: sets of weights that an optimiser treats alike. Every trained weight is in exactly one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import mindspore as ms

from mindtrain.errors import InputError
from mindtrain.layers.weights import Role, WeightSpec, original_spec, stored_name

DECAYED_ROLES = (Role.MATRIX, Role.EMBEDDING, Role.HEAD, Role.ROUTER)
UNDECAYED_ROLES = (Role.GAIN, Role.BIAS)

Members = Role | Collection[Role] | Callable[[str, WeightSpec], bool]
"""Roles, or a test of a weight's stored name and its spec. Both copies of a tied table have the same of each."""


@ms.jit_class
class ParameterGroup:
    """It has only the weights of this rank's pipeline stage, so it may be empty."""

    def __init__(
        self, name: str, indices: Sequence[int], working: Sequence[ms.Parameter], originals: Sequence[ms.Parameter]
    ) -> None:
        self.name, self.indices = name, tuple(indices)
        self.weights = tuple(originals[index] for index in indices)
        """The float32 tensors that `update` changes."""
        self._ids = {id(weights[index]) for weights in (working, originals) for index in indices}

    def __contains__(self, weight: ms.Parameter) -> bool:
        return id(weight) in self._ids

    def pick(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Return this group's items of a tuple that has one for every weight, as the gradients do."""
        return tuple([values[index] for index in self.indices])


def group_indices(weights: Sequence[ms.Parameter], groups: Mapping[str, Members], owner: str) -> dict[str, list[int]]:
    """Return the positions of each group's weights. `owner` names the optimiser in an error."""
    indices: dict[str, list[int]] = {name: [] for name in groups}
    for index, weight in enumerate(weights):
        found = [name for name, members in groups.items() if _is_member(weight, members)]
        if len(found) != 1:
            where = (
                f"more than one group ({', '.join(found)})" if found else f"none of its groups ({', '.join(groups)})"
            )
            raise InputError(
                f"optimizer.type: {owner} puts {stored_name(weight)}, whose role is {weight.spec.role.name}, in "
                f"{where}. Every trained weight must be in exactly one."
            )
        indices[found[0]].append(index)
    return indices


def _is_member(weight: ms.Parameter, members: Members) -> bool:
    spec = original_spec(weight)
    if callable(members):
        return members(stored_name(weight), spec)
    return spec.role is members if isinstance(members, Role) else spec.role in members
