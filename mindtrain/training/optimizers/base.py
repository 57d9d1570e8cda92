"""The contract of an optimiser: its weights, its parameter groups, and its state with that state's placement.

An optimiser updates float32 weights. Where the model's are narrower, it keeps float32 originals of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import initializer

from mindtrain import internals
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.each import copy_into, each
from mindtrain.layers.weights import stored_name
from mindtrain.parallel.mesh import Mesh
from mindtrain.training.optimizers.groups import Members, ParameterGroup, group_indices
from mindtrain.training.optimizers.rates import GroupSettings
from mindtrain.training.optimizers.slices import WeightSlice

GRADIENT = "gradient"
"""The kind of state in which a verified graph keeps each step's gradients."""
_MASTER = "master"
_RESERVED = (GRADIENT, _MASTER, "accu_grads")


@dataclass(frozen=True)
class StateTensor:
    """One kind of state for one weight."""

    kind: str
    weight: ms.Parameter
    tensor: ms.Parameter
    whole_shape: tuple[int, ...] | None
    """The shape of a tensor that each rank of the stage holds whole. With None, it is sliced like the weight."""


class Optimizer(nn.Cell):
    """The base of every optimiser. A subclass makes its state in its constructor, and implements `update`.

    The constructor is given the trained weights of one pipeline stage, which hold no values yet. It also runs on
    stand-ins for them, to size the state.
    """

    is_elementwise = False
    """Whether it treats each number of a weight by itself, so that layers may hold several weights as one."""
    wants_offload = False
    """Whether, on a card, the host keeps its state and the float32 originals."""
    is_offloaded = False
    """Whether it wants that and is on a card. `update` then refreshes `copies` itself."""
    works_in_teams = False
    """Whether ranks share out whole matrices among them, which takes communication groups of its own."""
    group_settings: GroupSettings
    """An optimiser that takes `param_groups` sets this."""

    def __init__(self, weights: list[ms.Parameter], kernels: KernelChoice) -> None:
        super().__init__(auto_prefix=False)
        self.working = ms.ParameterTuple(weights)
        # A verified graph is all float32, but keeps the copies so that their handling is checked too.
        self.weights = ms.ParameterTuple(
            internals.float32_twin(weight, _MASTER)
            if weight.dtype != ms.float32 or (kernels.verifies and weight.ndim > 1)
            else weight
            for weight in weights
        )
        self.copies = ms.ParameterTuple(copy for copy, own in zip(weights, self.weights) if copy is not own)
        self.originals = ms.ParameterTuple(own for copy, own in zip(weights, self.weights) if copy is not own)
        self.state_tensors: dict[str, StateTensor] = {}
        """By the names that checkpoints give them: KIND/WEIGHT, as in adam_m/norm.weight."""
        self.own_scalars: dict[str, ms.Parameter] = {}
        """The single numbers that a subclass keeps in Parameters of its own. Checkpoints hold these too."""
        self.weight_slices: dict[int, WeightSlice] = {}
        """Those that `slices_of` has made, by the position of their weight."""
        self.last_grads = self._declare(GRADIENT, None, None) if kernels.verifies else ()

    def make_groups(self, **members: Members) -> tuple[ParameterGroup, ...]:
        """Return a group for each keyword, in order. Refuse groups that miss a weight, or that share one."""
        indices = group_indices(self.working, members, type(self).__name__)
        return tuple(ParameterGroup(name, own, self.working, self.weights) for name, own in indices.items())

    def zeros(self, prefix: str, group: ParameterGroup | None = None) -> ms.ParameterTuple:
        """Return one float32 tensor for each weight, or for each of a group's, sliced like it and saved with it."""
        return self._declare(self._checked(prefix), group, None)

    def whole_zeros(
        self, prefix: str, shape: Callable[[tuple[int, ...]], Sequence[int]], group: ParameterGroup | None = None
    ) -> ms.ParameterTuple:
        """Like `zeros`, but each tensor is whole on every rank of the stage, and all of them must update it alike.

        `shape` maps the whole weight's shape to the tensor's. A shape with no axes becomes (1,).
        """
        return self._declare(self._checked(prefix), group, shape)

    def slices_of(self, mesh: Mesh, group: ParameterGroup | None = None) -> tuple[WeightSlice, ...]:
        """Return, for each weight or for each of a group's, the object that sums and gathers across its slices."""
        return tuple(self.slice_of(mesh, index) for index in self._indices(group))

    def slice_of(self, mesh: Mesh, index: int) -> WeightSlice:
        if index not in self.weight_slices:
            self.weight_slices[index] = WeightSlice(self.working[index], self.weights[index], mesh)
        return self.weight_slices[index]

    def held_whole(self, weights: Sequence[ms.Parameter]) -> Sequence[ms.Parameter]:
        """Of the stage's weights, return the matrices that the update gathers whole, for estimates of memory."""
        return ()

    def update(self, grads: tuple[Tensor, ...], rate: Tensor, count: Tensor) -> Any:
        """Change `self.weights` in place. `count` is the number of updates before this one.

        This is graph code, and it runs on each rank's slices. Whatever is not elementwise goes through `slices_of`.
        """
        raise NotImplementedError

    def construct(self, grads: tuple[Tensor, ...], rate: Tensor, count: Tensor) -> Tensor:
        if self.last_grads:
            count = ops.depend(count, each(copy_into, self.last_grads, grads))
        done = self.update(grads, rate, count)
        if self.copies and not self.is_offloaded:
            done = (done, each(copy_into, self.copies, self.originals))
        return ops.depend(count, done)

    def _indices(self, group: ParameterGroup | None) -> Sequence[int]:
        return range(len(self.working)) if group is None else group.indices

    def _checked(self, kind: str) -> str:
        if not kind or "/" in kind or kind in _RESERVED:
            raise InputError(
                f"optimizer.type: {type(self).__name__} calls some state '{kind}'. Give it a name that has no slash, "
                f"and is none of {', '.join(_RESERVED)}."
            )
        return kind

    def _declare(
        self, kind: str, group: ParameterGroup | None, shape: Callable[[tuple[int, ...]], Sequence[int]] | None
    ) -> ms.ParameterTuple:
        tensors = []
        for weight in group.pick(self.working) if group is not None else self.working:
            if (name := f"{kind}/{stored_name(weight)}") in self.state_tensors:
                raise InputError(f"optimizer.type: {type(self).__name__} makes the state {name} twice.")
            if shape is None:
                whole_shape, tensor = None, internals.float32_twin(weight, kind)
            else:
                whole_shape = tuple(shape(weight.spec.shape)) or (1,)
                zeros = initializer("zeros", whole_shape, ms.float32)
                tensor = ms.Parameter(zeros, f"{kind}.{weight.name}", requires_grad=False, parallel_optimizer=False)
            self.state_tensors[name] = StateTensor(kind, weight, tensor, whole_shape)
            tensors.append(tensor)
        # MindSpore initialises only a cell's direct attributes, and a subclass may keep these in a list.
        declared = ms.ParameterTuple(tensors)
        if declared:
            setattr(self, f"declared_state_{len(self.state_tensors)}", declared)
        return declared
