"""The contract of a layer: which weights it holds, what it costs, and how its code runs on one rank.

A layer may also be a plain `nn.Cell` with some of these attributes. The functions here read both kinds alike.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain.errors import InputError
from mindtrain.kernels.stash import Stashing
from mindtrain.layers.weights import Role
from mindtrain.parallel.group import Group
from mindtrain.parallel.mesh import ROWS, Mesh, Output, Split

Weights = dict[str, Tensor]
"""One rank's slices of a layer's weights, by name."""
SEEDS = "seeds"
"""Where an adapter has dropout, `Weights` holds the rows' seeds under this name."""
ANCHOR = "anchor"
"""A layer that has a weight of this name gives a result that depends on it. `adapters/anchors.py` says why."""


@dataclass(frozen=True)
class Flops:
    """A training step's operations: so many for each token of text, and so many more for each row.

    As in the PaLM paper, the backward pass costs twice the forward one, and recomputation counts for nothing.
    """

    per_token: float = 0
    per_row: float = 0

    def __add__(self, other: "Flops") -> "Flops":
        return Flops(self.per_token + other.per_token, self.per_row + other.per_row)

    @classmethod
    def of_product(cls, weight: ms.Parameter, entries: float) -> "Flops":
        """For so many entries of a weight. A frozen one still passes gradients on, but needs none of its own."""
        return cls((6 if weight.requires_grad else 4) * entries)


class Layer(nn.Cell):
    """Every size is for one micro-batch on one rank, and leaves out what the layer's children state."""

    kept_bytes = 0
    """The bytes that it saves for the backward pass."""
    kept_kind: Literal["hidden", "logits", "scores"] = "hidden"
    """What those bytes hold. A CPU needs a different multiple of each."""
    passing_bytes = 0
    """The bytes that it needs only for a moment."""
    input_bytes = 0
    """Stated by the first layer of a block: the size of its input, which is all that a recomputed block keeps."""
    copied_weight_bytes = 0
    """Copies of its weights that a portable kernel makes."""
    experts_a_token = 0
    """How many experts each token is sent to."""
    cheap_to_recompute = False
    """Whether `select_recompute` recomputes it."""
    is_encoder_block = False
    """Whether it is one of a stack of blocks that runs before the model's `layers`, as a vision tower's are."""
    state_figures: tuple[str, ...] = ()
    """The names of the model's figures that `update_state` is given. It is called only if there are any."""
    terms: tuple["Projection", ...] = ()
    """What adapters add to the result of a projection or an embedding."""

    def flops(self) -> Flops:
        return _flops_of_contents(self)

    def update_state(self, figures: Tensor) -> Any:
        """Change weights whose role is STATE, in place, after each update that is not skipped.

        `figures` holds each of `state_figures`, summed over the whole step, and is the same on every rank.
        """
        raise NotImplementedError

    def weights(self) -> dict[str, ms.Parameter]:
        """Return its own weights and those of its projections, by name."""
        return own_weights(self)

    def per_rank(
        self,
        mesh: Mesh,
        function: Callable[..., Tensor],
        inputs: Sequence[Split],
        output: Output,
        reads: Callable[[], dict[str, ms.Parameter]] | None = None,
        writes: str | tuple[str, ...] | None = None,
        seeds: Split = ROWS,
    ) -> "PerRank":
        """Return `function(weights, *inputs)`, which is written for one rank's slices, as an operator on `inputs`.

        It is given the weights that `reads` returns, or else all of this layer's. `writes` names any that it changes.
        `seeds` is the split of what `PerRank.with_seeds` is given.
        """
        return PerRank(mesh, function, inputs, output, reads or self.weights, writes, seeds)

    def add_term(self, term: "Projection") -> None:
        """The per-rank code that reads this layer's weights must then be bound again, with `bind_again`."""
        setattr(self, f"term_{len(self.terms)}", term)
        self.terms = (*self.terms, term)

    def replace_projection(self, attribute: str, projection: "Projection") -> None:
        """Put another projection in one's place, as an adapter does. It may have more weights."""
        setattr(self, attribute, projection)
        bind_again(self)


class Projection(Layer, Stashing):
    """A part of a layer, which runs inside that layer's per-rank code. Its weights are named as the layer's own."""


class _Anchored(nn.Cell):
    def construct(self, x: Tensor, anchor: Tensor) -> Tensor:
        return ops.depend(x, anchor)

    def bprop(self, x: Tensor, anchor: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
        return dout, ops.depend(ops.zeros_like(anchor), dout)


def _anchoring(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    anchored = _Anchored()

    def call(weights: Weights, *inputs: Tensor) -> Tensor:
        return anchored(function(weights, *inputs), weights[ANCHOR])

    return call


def _gathering(function: Callable[..., Tensor], holders: dict[str, Group]) -> Callable[..., Tensor]:
    def call(weights: Weights, *inputs: Tensor) -> Tensor:
        # With nothing to wait for, the compiler would gather every layer's weights at the start of the step.
        gathered = {
            name: ops.stop_gradient(holders[name].gather(ops.depend(weight, inputs[0]))) if name in holders else weight
            for name, weight in weights.items()
        }
        return function(gathered, *inputs)

    return call


@ms.jit_class
class PerRank:
    def __init__(
        self,
        mesh: Mesh,
        function: Callable[..., Tensor],
        inputs: Sequence[Split],
        output: Output,
        reads: Callable[[], dict[str, ms.Parameter]],
        writes: str | tuple[str, ...] | None,
        seeds: Split,
    ) -> None:
        self.mesh, self.function, self.inputs, self.output = mesh, function, tuple(inputs), output
        self.reads, self.writes, self.seeds = reads, (writes,) if isinstance(writes, str) else writes or (), seeds
        self.bind()

    def bind(self) -> None:
        weights, count = self.reads(), len(self.inputs)
        self.needs_seeds = any(weight.spec.needs_seeds for weight in weights.values())
        names, shape = (*weights, *[SEEDS] * self.needs_seeds), self.output.shape
        function = _anchoring(self.function) if ANCHOR in weights else self.function
        held = {name: weight.spec.split for name, weight in weights.items()}
        shards = {name: self.mesh.data_shards(held[name]) for name in weights if weights[name].spec.is_gathered}
        if shards:
            function = _gathering(function, {name: holders for name, (_, holders) in shards.items()})
            held |= {name: split for name, (split, _) in shards.items()}

        def with_names(*arguments: Tensor) -> Tensor:
            return function({name: arguments[count + index] for index, name in enumerate(names)}, *arguments[:count])

        splits = [*self.inputs, *held.values(), *[self.seeds] * self.needs_seeds]
        output = self.output._replace(shape=lambda *shapes: shape(*shapes[:count]))
        written = tuple(count + names.index(name) for name in self.writes)
        self.weights, self.operator = tuple(weights.values()), self.mesh.per_rank(with_names, splits, output, written)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.with_seeds(None, *inputs)

    def with_seeds(self, seeds: Tensor | None, *inputs: Tensor) -> Tensor:
        """Call it. The seeds are read only if an adapter in it has dropout."""
        if not self.needs_seeds:
            return self.operator(*inputs, *self.weights)
        if seeds is None:
            raise ValueError("With lora_dropout, the model must pass `seeds` to every layer that is adapted.")
        return self.operator(*inputs, *self.weights, seeds)


def bind_again(cell: nn.Cell) -> None:
    """Have a layer's per-rank code take the weights that it reads now."""
    for operator in vars(cell).values():
        if isinstance(operator, PerRank):
            operator.bind()


def own_weights(cell: nn.Cell) -> dict[str, ms.Parameter]:
    """A weight that states no name takes that of its attribute."""
    named = [(weight.spec.name or attribute, weight) for attribute, weight in cell.parameters_and_names(expand=False)]
    named += [pair for child in cell.cells() if isinstance(child, Projection) for pair in own_weights(child).items()]
    found = dict(named)
    for name in (name for name, weight in named if found[name] is not weight):
        raise InputError(f"model.arch.type: {type(cell).__name__} has two weights that are called '{name}'.")
    return found


def name_weights(model: nn.Cell, prefix: str = "") -> None:
    """Name each weight after its layer's place in the model. A tied one is named after the first that holds it."""
    for place, cell in reversed(list(model.cells_and_names())):
        for name, weight in () if isinstance(cell, Projection) else own_weights(cell).items():
            weight.name = prefix + f"{place}.{name}".removeprefix(".")


def stated(cell: nn.Cell, attribute: str) -> Any:
    """Return one of `Layer`'s attributes, for any cell."""
    return getattr(cell, attribute, getattr(Layer, attribute))


def stated_within(cell: nn.Cell, attribute: str) -> Iterator[Any]:
    """Yield one of `Layer`'s attributes for the cell itself, and then for each cell inside it."""
    return (stated(inner, attribute) for _, inner in cell.cells_and_names())


def flops_of(cell: nn.Cell) -> Flops:
    return cell.flops() if isinstance(cell, Layer) else _flops_of_contents(cell)


def _flops_of_contents(cell: nn.Cell) -> Flops:
    matrices = [weight for weight in cell.get_parameters(expand=False) if weight.spec.role is Role.MATRIX]
    own = [Flops.of_product(weight, math.prod(weight.spec.shape)) for weight in matrices]
    return sum([*own, *map(flops_of, cell.cells())], Flops())
