"""How a family's weights appear in other people's files. Import and export know nothing else about a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Stored:
    """Where a weight is in a Hugging Face folder: stack these tensors, and transpose by `axes`."""

    names: list[str]
    axes: tuple[int, ...] | None = None

    def unstack(self, values: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Reorder one value per axis of the weight as (those of the stack, those of each stored tensor)."""
        if self.axes is None:
            return (), values
        in_order = tuple(values[axis] for axis in np.argsort(self.axes))
        is_one_matrix = len(self.names) == 1 and len(values) == 2
        stack_axes = 0 if is_one_matrix else max(1, len(values) - 2)
        return in_order[:stack_axes], in_order[stack_axes:]


@dataclass(frozen=True)
class Part:
    """Where a Hugging Face tensor is in another form of file: these rows and columns of `name`, perhaps transposed."""

    name: str
    shape: tuple[int, ...] | None = None
    """The shape of the whole stored tensor, or None if it is the same tensor under another name."""
    rows: np.ndarray | range = range(0)
    """In a stack of matrices, the rows are numbered on from one matrix to the next."""
    columns: slice = field(default_factory=lambda: slice(None))
    transposed: bool = False


@dataclass(frozen=True)
class Joined:
    """A Hugging Face tensor made of several of our weights: `groups` times, it has the next rows of each in turn."""

    weights: list[str]
    groups: int
    transposed: bool = False


@dataclass(frozen=True)
class Export:
    config: dict[str, Any]
    """The keys of config.json that the model decides."""
    factors: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    """Weights to multiply, in place of a setting that transformers lacks."""
    inexpressible: list[str] = field(default_factory=list)
    """What transformers cannot express. Any of these stops an export that was not asked to approximate."""
    joined: dict[str, Joined] = field(default_factory=dict)
    nearest: dict[str, Any] = field(default_factory=dict)
    """Keys that replace those of `config` in an approximate export."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the user about an export that is exact all the same."""
    concatenated: dict[str, list[str]] = field(default_factory=dict)
    """Tensors that are written in place of several that `stored_as` names, with the rows of each in turn."""
    copies: dict[str, str] = field(default_factory=dict)
    """Further names under which a tensor is written, each with its usual one."""


class WeightTable:
    head_names: tuple[str, ...] = ("lm_head.weight",)
    """What files call a language model's head. They may hold one even where it is tied to the embedding."""
    can_untie_head = False

    def stored_as(self, name: str) -> Stored:
        """Return where our weight `name` is in a Hugging Face folder."""
        raise NotImplementedError

    def name_in_memory(self, hugging_face_name: str) -> str:
        """Return what transformers calls a tensor once it is loaded. PEFT goes by these names."""
        return hugging_face_name

    def upstream_name(self, hugging_face_name: str) -> str | None:
        """Return the name that `export --names mindformers` gives a tensor, or None if the family has no such form."""
        return None

    def upstream_parts(self, hugging_face_name: str) -> list[Part]:
        """Return each place where MindFormers, or transformers 5, may keep a Hugging Face tensor."""
        return []

    def dispensable(self, spare: Collection[str]) -> set[str]:
        """Of the names of tensors that the model has no place for, return those that do not affect its results."""
        return set()

    def export(self) -> Export:
        raise NotImplementedError
