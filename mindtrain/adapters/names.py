"""What transformers, PEFT and MindFormers call a model's weights. Users choose weights by those names."""

import contextlib
from typing import NamedTuple

from mindtrain.models.adaptation import EMBEDDING, HEAD, table_of
from mindtrain.models.base import Model


class Share(NamedTuple):
    """Our matrix is one of `members` in a tensor of theirs, which has the next rows of each in turn, `groups` times."""

    number: int = 0
    members: int = 1
    groups: int = 1


def module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


class Names:
    def __init__(self, model: Model) -> None:
        self.table = model.weight_table
        self._own_table = model.backbone.weight_table
        self._fused: dict[str, tuple[str, Share]] = {}
        with contextlib.suppress(NotImplementedError):
            plan = self.table.export()
            fused = [(theirs, joined.weights, joined.groups) for theirs, joined in plan.joined.items()]
            fused += [(theirs, members, 1) for theirs, members in plan.concatenated.items()]
            for theirs, members, groups in fused:
                self._fused |= {name: (theirs, Share(n, len(members), groups)) for n, name in enumerate(members)}

    def in_files(self, weight: str) -> list[str]:
        """Return a weight's tensors, before any is fused. One that the family's table lacks goes by our own name."""
        with contextlib.suppress(KeyError, ValueError, NotImplementedError):
            return self.table.stored_as(weight).names
        return [self.table.head_names[0] if weight == table_of(HEAD) else weight]

    def in_memory(self, weight: str) -> list[tuple[str, Share]]:
        """Return the tensors that hold a weight in a model that transformers has loaded."""
        found = (self._fused.get(weight) or self._fused.get(name, (name, Share())) for name in self.in_files(weight))
        return [(self._own_table.name_in_memory(name), share) for name, share in found]

    def tensors(self, weight: str, is_tied: bool) -> list[list[str]]:
        """Return the names of each of a weight's tensors, with that in memory first. A tied table is the head too."""
        each = [[loaded, stored] for (loaded, _), stored in zip(self.in_memory(weight), self.in_files(weight))]
        if is_tied and weight == table_of(EMBEDDING):
            each[0] += self.tensors(table_of(HEAD), False)[0]
        return each

    def upstream(self, tensor: str) -> list[str]:
        """Return the names that MindFormers, or another release of transformers, gives a tensor."""
        with contextlib.suppress(KeyError, ValueError):
            return [part.name for part in self.table.upstream_parts(tensor)]
        return []

    def other_modules(self, tensor: str) -> tuple[str, ...]:
        """Return the names that MindFormers, or another release of transformers, gives a tensor's module."""
        with contextlib.suppress(KeyError, ValueError):
            return tuple(map(module_of, (tensor, *(part.name for part in self.table.upstream_parts(tensor)))))
        return ()
