"""The matrices of a model that LoRA can adapt, and how its two factors are laid out for each.

Axes are written as letters, as in einsum: experts, inputs, slots, outputs and rank.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from mindspore import nn

from mindtrain.adapters.names import Names, Share, module_of
from mindtrain.layers.base import Layer, Projection
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.linear import ColumnLinears, Linear
from mindtrain.layers.weights import Role, stored_specs
from mindtrain.models.adaptation import HEAD, table_of
from mindtrain.models.base import Model


@dataclass(frozen=True)
class Site:
    """One matrix, or the same matrix of each of a layer's experts."""

    place: str
    """Of its layer in the model."""
    part: str
    """Its name within that layer, or nothing if it is the only one there."""
    holder: Layer
    weight: str
    axes: str
    """The stored weight that holds it, and that weight's axes. A tied head is called as an untied one is."""
    slot: int | None
    inputs: int
    outputs: int
    role: Role
    modules: tuple[str, ...]
    """What PEFT calls it, for each expert."""
    share: Share
    other_modules: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.place}.{self.part}".removesuffix(".")

    @property
    def factor_axes(self) -> tuple[str, str]:
        """Those of A and of B. Each is held as its kernel reads it."""
        return ("eir", "ero") if "e" in self.axes else ("ir" if self.role is Role.EMBEDDING else "ri", "or")

    @property
    def module_outputs(self) -> int:
        return self.share.members * self.outputs

    @property
    def module_rows(self) -> np.ndarray:
        """Which of its module's outputs are this matrix's."""
        by_member = np.arange(self.module_outputs).reshape(self.share.groups, self.share.members, -1)
        return by_member[:, self.share.number].reshape(-1)


@dataclass(frozen=True)
class Target:
    """A site that is adapted."""

    site: Site
    owner: Site
    """The site that A is named after. Matrices of one input that are one module in PEFT share theirs."""

    @property
    def a(self) -> str:
        return f"{self.owner.name}.lora_a"

    @property
    def b(self) -> str:
        return f"{self.site.name}.lora_b"


def targets_among(sites: list[Site], names: Collection[str]) -> list[Target]:
    owners: dict[tuple[str, int], Site] = {}
    wanted = set(names)
    chosen = (site for site in sites if site.name in wanted)
    return [Target(site, owners.setdefault((site.modules[0], id(site.holder)), site)) for site in chosen]


def sites_of(model: Model) -> list[Site]:
    names = Names(model)
    layers = model.backbone.cells_and_names()
    return [site for place, cell in layers if not isinstance(cell, Projection) for site in _in(place, cell, names)]


def is_head_tied(model: Model, sites: list[Site]) -> bool:
    """Whether the head reads the embedding's table. A head that scores texts is no site, and so is never tied."""
    has_own_table = any(table_of(HEAD) in stored_specs(weight) for weight in model.get_parameters())
    return not has_own_table and any(site.name == HEAD for site in sites)


def _in(place: str, layer: nn.Cell, names: Names) -> Iterator[Site]:
    def site(holder: Layer, part: str, weight: str, axes: str, slot: int | None, *sizes: int, role: Role) -> Site:
        slots = len(getattr(holder, "parts", ())) or 1
        tensors = names.in_memory(weight := f"{place}.{weight}")[slot or 0 :: slots] or [(weight, Share())]
        modules = tuple(name.removesuffix(".weight") for name, _ in tensors)
        # MindFormers' patterns never reach its stacks of experts.
        others = () if "e" in axes else names.other_modules((names.in_files(weight) * slots)[slot or 0])
        return Site(place, part, holder, weight, axes, slot, *sizes, role, modules, tensors[0][1], others)  # type: ignore[call-arg, arg-type]

    if isinstance(layer, Embedding):
        ((name, spec),) = stored_specs(layer.weight).items()
        if module_of(name) == place:
            yield site(layer, "", "weight", "io", None, *spec.shape, role=Role.EMBEDDING)
    for child in layer.cells():
        if isinstance(child, ColumnLinears):
            for matrix in child.matrices():
                yield site(child, matrix.name, matrix.name, "oi", None, matrix.inputs, matrix.outputs, role=Role.MATRIX)
        elif isinstance(child, Linear) and not child.weight.spec.is_new:
            axes, role = "".join(meaning[0] for meaning in child.axes(None, None)), child.weight.spec.role
            role = Role.HEAD if role is Role.EMBEDDING else role
            for slot, part in enumerate(getattr(child, "parts", [child.name])):
                where = part, child.weight_name, axes, slot if "s" in axes else None
                yield site(child, *where, child.inputs, child.outputs, role=role)
