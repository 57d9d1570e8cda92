"""Projections. Each owns its weight, its bias, their split and their names, and runs inside per-rank code.

However one is stored, `matrices` gives the [outputs, inputs] matrices that other libraries would keep apart.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.layers.base import Flops, Projection, Weights
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec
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
    slots: range | None = None
    """Which slots of a fused weight it fills."""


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
        self.tokens, self.reduces = setup.mesh.tokens, parallel == "row"
        axes = self.axes("mp" if parallel == "row" else None, "mp" if parallel == "column" else None)
        shape, split = zip(*axes.values())
        std = setup.init_std if std is None else std
        spec = WeightSpec(shape, split, 0.0, std, role, self.weight_name, is_new, is_reshaped="slots" in axes)
        self.weight = setup.weight(spec, dtype or setup.precision.compute) if tied_to is None else setup.shared(tied_to)
        if bias:
            shape, split = zip(*(axis for meaning, axis in axes.items() if meaning != "inputs"))
            self.bias = setup.bias(shape, split, name=self.bias_name)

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
        return Flops.of_product(self.weight, math.prod(self.weight.spec.shape))

    def construct(self, x: Tensor, weights: Weights) -> Tensor:
        y = self.product(x, weights)
        if self.reduces:
            y = self.tokens.reduce(y)
        return y + weights[self.bias_name].reshape(-1) if self.has_bias else y

    def product(self, x: Tensor, weights: Weights) -> Tensor:
        return ops.MatMul(transpose_b=True)(x, weights[self.weight_name])


class FusedLinear(Linear):
    """Several column projections of one input, stored as [inputs, slots, width] and computed as one matmul.

    A split of the width gives a rank its share of each. `parts` says how many slots each fills: one each for gate and
    up; or, with a group for each KV head, one each for k and v, and for q as many as there are queries to a KV head.
    """

    def __init__(
        self, setup: Setup, inputs: int, width: int, parts: Mapping[str, int], bias: bool = False, groups: int = 1
    ) -> None:
        self.parts, self.groups = tuple(parts.items()), groups
        super().__init__(setup, "_".join(parts), inputs, width, "column", bias)

    def axes(self, by_input: str | None, by_output: str | None) -> dict[str, tuple[int, str | None]]:
        slots = sum(count for _, count in self.parts)
        return {"inputs": (self.inputs, by_input), "slots": (slots, None), "outputs": (self.outputs, by_output)}

    def matrices(self) -> list[Matrix]:
        ends = np.cumsum([count for _, count in self.parts]).tolist()
        return [
            Matrix(name, count * self.outputs, self.inputs, slots=range(end - count, end))
            for (name, count), end in zip(self.parts, ends)
        ]

    def values_of(self, matrix: Matrix, stored: np.ndarray) -> np.ndarray:
        by_group = stored[:, matrix.slots].reshape(self.inputs, -1, self.groups, self.outputs // self.groups)
        return by_group.transpose(2, 1, 3, 0).reshape(matrix.outputs, matrix.inputs)

    def product(self, x: Tensor, weights: Weights) -> Tensor:
        return ops.MatMul()(x, weights[self.weight_name].reshape(x.shape[1], -1))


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
            Matrix(name, self.outputs, self.inputs, expert, range(slot, slot + 1))
            for expert in range(self.experts)
            for slot, name in enumerate(self.parts)
        ]

    def values_of(self, matrix: Matrix, stored: np.ndarray) -> np.ndarray:
        by_slot = stored[matrix.expert].reshape(self.inputs, -1, self.outputs)
        return by_slot[:, matrix.slots].reshape(self.inputs, -1).T

    def flops(self) -> Flops:
        return Flops(super().flops().per_token * self.share_used)

    def construct(self, rows: Tensor, weights: Weights, groups: Tensor) -> Tensor:  # type: ignore[override]
        stack = weights[self.weight_name]
        return self.kernel(rows, stack.reshape(stack.shape[:2] + (-1,)) if stack.ndim > 3 else stack, groups)
