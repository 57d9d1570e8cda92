"""What every layer is built from, beyond its own sizes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import mindspore as ms

from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.weights import Role, WeightSpec, lazy_weight
from mindtrain.parallel.mesh import Mesh, Split
from mindtrain.rows import RowShape

_FIRST_SALT_IN_A_LAYER = 2**20


@dataclass(frozen=True)
class Precision:
    compute: ms.dtype.Type = ms.float32
    norm: ms.dtype.Type = ms.float32
    softmax: ms.dtype.Type = ms.float32
    rotary: ms.dtype.Type = ms.float32
    router: ms.dtype.Type = ms.float32
    embedding: ms.dtype.Type = ms.float32
    has_float32_residual: bool = False

    @property
    def residual(self) -> ms.dtype.Type:
        """The dtype of the hidden states between blocks."""
        return ms.float32 if self.has_float32_residual else self.compute


@dataclass(frozen=True)
class Generation:
    """Set for a model that writes text. Prefill and decode are two models, with one set of weights and caches."""

    cache_length: int
    """The KV cache's slots for each row, or 0 for no cache."""
    tensors: list[ms.Parameter]
    """The weights and caches, in the order in which they are made. The first model fills it, and the next reads it."""
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def again(self) -> "Generation":
        return Generation(self.cache_length, self.tensors)

    def share(self, tensor: ms.Parameter) -> ms.Parameter:
        if (number := next(self.numbers)) == len(self.tensors):
            self.tensors.append(tensor)
        return self.tensors[number]


@dataclass(frozen=True)
class Setup:
    mesh: Mesh
    kernels: KernelChoice
    precision: Precision
    rows: RowShape
    init_std: float = 0.02
    salts: Iterator[int] = field(default_factory=itertools.count)
    """Each dropout takes the next of these numbers, so that no two share a mask."""
    generation: Generation | None = None

    def for_reseeded_layer(self) -> "Setup":
        """Return the setup of a layer that gets seeds of its own. All such take the same salts, and so can be alike."""
        return replace(self, salts=itertools.count(_FIRST_SALT_IN_A_LAYER))

    @property
    def micro_rows(self) -> int:
        """The number of sequences that one data shard computes at once."""
        return self.mesh.layout.micro_rows * self.rows.sequences

    @property
    def tokens(self) -> int:
        """The number of a micro-batch's tokens that one tensor-parallel group holds."""
        return self.micro_rows * self.rows.seq_length // self.mesh.layout.cp

    def activation_bytes(self, width: float, dtype: ms.dtype.Type | None = None) -> int:
        """Return the size of `width` values for each of a tensor-parallel group's tokens, for a layer to state."""
        return int(self.tokens * width * (4 if (dtype or self.precision.compute) == ms.float32 else 2))

    def matrix(
        self,
        shape: tuple[int, ...],
        split: Split,
        dtype: ms.dtype.Type | None = None,
        std: float | None = None,
        name: str = "",
        role: Role = Role.MATRIX,
    ) -> ms.Parameter:
        """Return a weight that starts random and is decayed.

        It is held in the dtype it is used in; the optimiser keeps a float32 original where that is narrower.
        """
        spec = WeightSpec(shape, split, 0.0, self.init_std if std is None else std, role, name)
        return self.weight(spec, dtype or self.precision.compute)

    def shared(self, weight: ms.Parameter) -> ms.Parameter:
        """Return a weight of the first pipeline stage, for the last to use too.

        The last stage gets a copy. The step adds the two gradients, so both get the same update, and only
        a gradient crosses the pipeline, once a step. A pipeline that ends on its first stage needs no copy.
        """
        if self.mesh.layout.loss_stage == 0:
            return weight
        return self.weight(replace(weight.spec, copy_of=weight), weight.dtype)

    def gain(self, size: int, name: str = "") -> ms.Parameter:
        return self.weight(WeightSpec((size,), (None,), 1.0, 0.0, Role.GAIN, name), self.precision.norm)

    def bias(
        self, shape: tuple[int, ...], split: Split, dtype: ms.dtype.Type | None = None, name: str = ""
    ) -> ms.Parameter:
        return self.weight(WeightSpec(shape, split, 0.0, 0.0, Role.BIAS, name), dtype or self.precision.compute)

    def state(self, shape: tuple[int, ...], name: str, start: float = 0.0) -> ms.Parameter:
        """Return a float32 weight that `Layer.update_state` changes. It is whole on every rank of its stage."""
        return self.weight(WeightSpec(shape, (None,) * len(shape), start, 0.0, Role.STATE, name), ms.float32)

    def weight(self, spec: WeightSpec, dtype: ms.dtype.Type) -> ms.Parameter:
        weight = lazy_weight(spec, dtype)
        return self.generation.share(weight) if self.generation else weight
