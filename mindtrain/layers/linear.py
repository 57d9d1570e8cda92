"""Projections. Each owns its weight, its bias, their split and their names, and runs inside per-rank code.

However one is stored, `matrices` gives the [outputs, inputs] matrices that other libraries would keep apart.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.config.parallelism import ZERO_BUBBLE_V
from mindtrain.layers.base import Flops, Projection, Weights
from mindtrain.layers.packing import joined, with_slots_merged
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec
from mindtrain.operators import split
from mindtrain.parallel.mesh import Split

Parallel = Literal["column", "row"] | None
"""As in Megatron: tensor parallelism splits the outputs of a column projection, and the inputs of a row one."""


@dataclass(frozen=True)
class Matrix:
    """One logical matrix of a projection."""

    name: str
    outputs: int
    inputs: int
    expert: int | None = None
    slot: int | None = None
    """Which slot of a fused weight it fills."""


class Linear(Projection):
    """One matrix, stored as [outputs, inputs]. It is called as `linear(x, weights)`, with its layer's `Weights`.

    A column projection takes whole tokens. A row projection sums its ranks' results, and then adds its bias.
    A layer's only projection may go without a `name`, and its weights are then `weight` and `bias`.
    """

    def __init__(
        self,
        setup: Setup,
        name: str,
        inputs: int,
        outputs: int,
        parallel: Parallel = None,
        bias: bool = False,
        std: float | None = None,
        dtype: ms.dtype.Type | None = None,
        role: Role = Role.MATRIX,
        is_new: bool = False,
        tied_to: ms.Parameter | None = None,
    ) -> None:
        super().__init__()
        self.name, self.inputs, self.outputs, self.has_bias = name, inputs, outputs, bias
        self.weight_name, self.bias_name = (name, f"{name}_bias") if name else ("weight", "bias")
        self.tokens, self.parallel, self.reduces = setup.mesh.tokens, parallel, parallel == "row"
        axes = self.axes("mp" if parallel == "row" else None, "mp" if parallel == "column" else None)
        shape, splits = zip(*axes.values())
        std = setup.init_std if std is None else std
        spec = WeightSpec(shape, splits, 0.0, std, role, self.weight_name, is_new, is_reshaped="slots" in axes)
        spec = self.as_held(setup, replace(spec, axes="".join(meaning[0] for meaning in axes)))
        self.weight = setup.weight(spec, dtype or setup.precision.compute) if tied_to is None else setup.shared(tied_to)
        if bias:
            shape, splits = zip(*(axis for meaning, axis in axes.items() if meaning != "inputs"))
            self.bias = setup.bias(shape, splits, name=self.bias_name)

    def as_held(self, setup: Setup, stored: WeightSpec) -> WeightSpec:
        """Return the form in which a device holds the stored weight."""
        return with_slots_merged(stored) if stored.is_reshaped and setup.kernels.packs_weights else stored

    def axes(self, by_input: str | None, by_output: str | None) -> dict[str, tuple[int, str | None]]:
        """Return the size and the split of each stored axis, in order, by what it counts."""
        return {"outputs": (self.outputs, by_output), "inputs": (self.inputs, by_input)}

    @property
    def split(self) -> Split:
        return self.weight.spec.split

    def matrices(self) -> list[Matrix]:
        return [Matrix(self.name, self.outputs, self.inputs)]

    def values_of(self, matrix: Matrix, stored: np.ndarray) -> np.ndarray:
        """Return one of `matrices` as [outputs, inputs], given the whole stored weight."""
        return stored

    def flops(self) -> Flops:
        own = Flops.of_product(self.weight, math.prod(self.weight.spec.shape))
        return sum((term.flops() for term in self.terms), own)

    def construct(self, x: Tensor, weights: Weights) -> Tensor:
        x = self.stash(x)
        y = self.product(x, weights)
        for term in self.terms:
            y = y + term(x, weights)
        if self.reduces:
            y = self.tokens.reduce(y)
        return y + weights[self.bias_name].reshape(-1) if self.has_bias else y

    def product(self, x: Tensor, weights: Weights) -> Tensor:
        return ops.MatMul(transpose_b=True)(x, weights[self.weight_name])


class ColumnLinears(Projection):
    """Column projections of one input that files keep apart, as q, k and v. It returns a result for each.

    Where weights are packed, they are one matrix and one matmul.
    """

    def __init__(
        self, setup: Setup, inputs: int, outputs: Mapping[str, int], bias: bool = False, std: float | None = None
    ) -> None:
        super().__init__()
        ranks, std = setup.mesh.layout.mp, setup.init_std if std is None else std
        self.inputs, self.outputs = inputs, tuple(outputs.items())
        self.widths = tuple(size // ranks for size in outputs.values())
        specs = [WeightSpec((size, inputs), ("mp", None), 0.0, std, Role.MATRIX, name) for name, size in self.outputs]
        if setup.kernels.packs_weights:
            specs = [joined(specs, ranks)]
        self.weight_names = tuple(spec.name for spec in specs)
        self.bias_names = tuple(f"{name}_bias" for name in outputs if bias)
        for spec in specs:
            setattr(self, spec.name, setup.weight(spec, setup.precision.compute))
        for name, size in zip(self.bias_names, outputs.values()):
            setattr(self, name, setup.bias((size,), ("mp",), name=name))

    def unpack(self, setup: Setup) -> None:
        """Hold each matrix as a weight of its own, so that one can train while another is frozen."""
        packed = getattr(self, self.weight_names[0])
        if packed.spec.packing is not None:
            delattr(self, self.weight_names[0])
            self.weight_names = tuple(spec.name for spec in packed.spec.packing.stored)
            for spec in packed.spec.packing.stored:
                setattr(self, spec.name, setup.weight(spec, packed.dtype))

    def matrices(self) -> list[Matrix]:
        return [Matrix(name, size, self.inputs) for name, size in self.outputs]

    def construct(self, x: Tensor, weights: Weights) -> tuple[Tensor, ...]:
        x = self.stash(x)
        results = self.products(x, weights)
        for term in self.terms:
            results = term(x, weights, results)
        if len(self.bias_names) == 0:
            return results
        return tuple([result + weights[name] for result, name in zip(results, self.bias_names)])

    def products(self, x: Tensor, weights: Weights) -> tuple[Tensor, ...]:
        products = tuple([ops.MatMul(transpose_b=True)(x, weights[name]) for name in self.weight_names])
        return products if len(products) == len(self.widths) else split(products[0], self.widths, 1)


class _PostponableProduct(nn.Cell):
    """x times a weight of [inputs, outputs], with a gradient that the zero-bubble schedule can put off.

    The schedule takes the first factor of a weight's gradient for `dout`. Where it is not, the schedule repeats the
    chunk's backward pass to get `dout`, and does so wrongly if several tensors leave the chunk.
    """

    def construct(self, x: Tensor, weight: Tensor) -> Tensor:
        return ops.MatMul()(x, weight)

    def bprop(self, x: Tensor, weight: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
        transposed = ops.MatMul(transpose_a=True)(dout, x)
        return ops.MatMul(transpose_b=True)(dout, weight), ops.Transpose()(transposed, (1, 0))


class FusedLinear(Linear):
    """Column projections of one input and one width, stored as [inputs, slots, width] and computed as one matmul.

    A split of the width gives a rank its share of each.
    """

    def __init__(self, setup: Setup, inputs: int, width: int, parts: tuple[str, ...], bias: bool = False) -> None:
        self.parts = parts
        super().__init__(setup, "_".join(parts), inputs, width, "column", bias)
        self.matmul = _PostponableProduct() if setup.mesh.layout.pp_schedule == ZERO_BUBBLE_V else ops.MatMul()

    def axes(self, by_input: str | None, by_output: str | None) -> dict[str, tuple[int, str | None]]:
        return {
            "inputs": (self.inputs, by_input),
            "slots": (len(self.parts), None),
            "outputs": (self.outputs, by_output),
        }

    def matrices(self) -> list[Matrix]:
        return [Matrix(name, self.outputs, self.inputs, slot=slot) for slot, name in enumerate(self.parts)]

    def values_of(self, matrix: Matrix, stored: np.ndarray) -> np.ndarray:
        return stored[:, matrix.slot].T

    def product(self, x: Tensor, weights: Weights) -> Tensor:
        weight = weights[self.weight_name]
        return self.matmul(x, weight.reshape(x.shape[1], -1) if weight.ndim > 2 else weight)


class GroupedLinear(Linear):
    """A projection for each expert, stored as [experts, inputs, outputs]; or, with several `parts`, with a slot each.

    Its rows come sorted by expert, and it leaves the sum over a tensor-parallel group to its layer.
    """

    def __init__(
        self,
        setup: Setup,
        parts: tuple[str, ...],
        inputs: int,
        outputs: int,
        parallel: Parallel,
        experts: int,
        experts_a_token: int,
        kernel: nn.Cell,
    ) -> None:
        self.parts, self.experts, self.share_used = parts, experts, experts_a_token / experts
        self.holds_whole_experts = setup.mesh.layout.ep > 1
        super().__init__(setup, "_".join(parts), inputs, outputs, None if self.holds_whole_experts else parallel)
        self.kernel = kernel

    def axes(self, by_input: str | None, by_output: str | None) -> dict[str, tuple[int, str | None]]:
        experts = {"experts": (self.experts, "ep" if self.holds_whole_experts else None)}
        slots = {"slots": (len(self.parts), None)} if len(self.parts) > 1 else {}
        return {**experts, "inputs": (self.inputs, by_input), **slots, "outputs": (self.outputs, by_output)}

    def matrices(self) -> list[Matrix]:
        return [
            Matrix(name, self.outputs, self.inputs, expert, slot)
            for expert in range(self.experts)
            for slot, name in enumerate(self.parts)
        ]

    def values_of(self, matrix: Matrix, stored: np.ndarray) -> np.ndarray:
        return stored[matrix.expert].reshape(self.inputs, -1, self.outputs)[:, matrix.slot].T

    def flops(self) -> Flops:
        return Flops(super().flops().per_token * self.share_used)

    def construct(self, rows: Tensor, weights: Weights, groups: Tensor, keys: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`keys` has each row's key for an adapter's dropout."""
        stack = weights[self.weight_name]
        y = self.kernel(rows, stack.reshape(stack.shape[:2] + (-1,)) if stack.ndim > 3 else stack, groups)
        for term in self.terms:
            y = y + term(rows, weights, groups, keys)
        return y
