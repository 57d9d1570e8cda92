"""LoRA's terms, scale x B A x, as per-rank code.

A is split as its matrix's inputs are, and B as its outputs are. A term is then a partial sum just where the matrix's
own product is, and needs no collective. The matrices of one fused weight share one dropout mask and one matmul by A.
"""

import math
import zlib
from dataclasses import replace

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.adapters.sites import Site, Target
from mindtrain.config.adapters import Lora
from mindtrain.kernels.dropout import KeyedDropout, token_keys
from mindtrain.layers.base import SEEDS, Flops, Projection, Weights
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.linear import ColumnLinears, GroupedLinear
from mindtrain.layers.packing import padded
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec
from mindtrain.operators import split_evenly, take_rows


def _splits(site: Site) -> dict[str, str | None]:
    """Return the mesh axis that splits each of the site's axes."""
    holder = site.holder
    if isinstance(holder, Embedding):
        return {"i": "mp" if holder.split_rows else None}
    parallel = "column" if isinstance(holder, ColumnLinears) else holder.parallel
    experts = "ep" if isinstance(holder, GroupedLinear) and holder.holds_whole_experts else None
    return {"e": experts, "i": "mp" if parallel == "row" else None, "o": "mp" if parallel == "column" else None}


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    """None may be a weight itself, but only a product of one. Otherwise compile time is exponential in the depth."""
    return ops.concat(tensors, axis) if len(tensors) > 1 else tensors[0]


class _Factors(Projection):
    """Holds A and B for the adapted matrices of one projection."""

    def __init__(self, setup: Setup, targets: list[Target], lora: Lora, drops: bool) -> None:
        super().__init__()
        site, self.scale = targets[0].site, lora.scale
        is_table = site.role is Role.EMBEDDING
        self.drops = drops and not is_table
        dtype = {Role.ROUTER: setup.precision.router, Role.EMBEDDING: ms.float32}.get(
            site.role, setup.precision.compute
        )
        # As in PEFT, the factor that is not zero is a table's B, and any other matrix's A.
        a_std, b_std = (0.0, 1.0) if is_table else (1 / math.sqrt(3 * site.inputs), 0.0)

        def add(name: str, of: Site, axes: str, std: float, needs_seeds: bool) -> str:
            sizes = {"e": getattr(of.holder, "experts", 0), "i": of.inputs, "o": of.outputs, "r": lora.lora_rank}
            shape, splits = tuple(sizes[axis] for axis in axes), tuple(map(_splits(of).get, axes))
            own_name = name.removeprefix(f"{of.place}.")
            spec = WeightSpec(shape, splits, 0.0, std, Role.MATRIX, own_name, is_added=True, needs_seeds=needs_seeds)
            # The rank is A's outputs and B's inputs.
            spec = replace(spec, axes=axes.replace("r", "o" if "i" in axes else "i"))
            if (of.role, axes) in ((Role.EMBEDDING, "ir"), (Role.HEAD, "or")):
                spec = padded(spec, setup.mesh.layout.mp)
            setattr(self, own_name.replace(".", "_"), setup.weight(spec, dtype))
            return own_name

        a_axes, b_axes = site.factor_axes
        owners = {target.a: target.owner for target in targets}
        self.a_names = tuple(add(name, owner, a_axes, a_std, self.drops) for name, owner in owners.items())
        self.b_names = tuple(add(target.b, target.site, b_axes, b_std, False) for target in targets)
        self.a_of_b = tuple(list(owners).index(target.a) for target in targets)
        parts = [matrix.name for matrix in site.holder.matrices() if not matrix.expert] if not is_table else [""]
        adapted = [target.site.part for target in targets]
        self.b_of_slot = tuple(adapted.index(part) if part in adapted else -1 for part in parts)
        self.rank_axis = a_axes.index("r")
        if self.drops:
            self._add_dropout(setup, site, lora.lora_dropout, dtype)

    def _add_dropout(self, setup: Setup, site: Site, rate: float, dtype: ms.dtype.Type) -> None:
        mesh, splits = setup.mesh, _splits(site)
        own = site.inputs // (mesh.layout.mp if splits["i"] else 1)
        first = own * mesh.tensor.index if splits["i"] else 0
        self.dropout = KeyedDropout(rate, zlib.crc32(site.name.encode()), range(first, first + own), dtype)
        self.holders = mesh.context if splits["i"] or splits["o"] else mesh.token_holders
        # The mask and the dropped input are both kept.
        copies = getattr(site.holder, "share_used", 1) * getattr(site.holder, "experts", 1)
        self.kept_bytes = setup.activation_bytes(2 * own * copies / (mesh.layout.mp if splits["e"] else 1), dtype)

    def flops(self) -> Flops:
        return sum((Flops.of_product(each, math.prod(each.spec.shape)) for each in self.get_parameters()), Flops())

    def scaled_a(self, weights: Weights) -> Tensor:
        return _joined([weights[name] * self.scale for name in self.a_names], self.rank_axis)

    def all_b(self, weights: Weights, output_axis: int, rank_axis: int) -> Tensor:
        """Return one matrix that takes all the ranks to all the slots, with zeros where a slot reads none of an A."""
        some = weights[self.b_names[0]]
        if len(self.b_of_slot) == 1:
            return some
        zeros, blocks = ops.zeros(some.shape, some.dtype), []
        for b in self.b_of_slot:
            own = weights[self.b_names[b]] * 1.0 if b >= 0 else zeros
            row = [own if self.a_of_b[b] == a else zeros for a in range(len(self.a_names))]
            blocks.append(_joined(row, rank_axis))
        return _joined(blocks, output_axis)

    def narrowed(self, x: Tensor, weights: Weights) -> Tensor:
        if self.drops:
            seeds = weights[SEEDS]
            keys = token_keys(seeds, x.shape[0] * self.holders.size // seeds.shape[0])
            x = self.dropout(x, self.holders.own_part(keys))
        return ops.MatMul(transpose_b=True)(x, self.scaled_a(weights))


class LinearTerm(_Factors):
    def construct(self, x: Tensor, weights: Weights) -> Tensor:
        return ops.MatMul(transpose_b=True)(self.narrowed(x, weights), self.all_b(weights, 0, 1))


class ColumnsTerm(_Factors):
    def construct(self, x: Tensor, weights: Weights, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        narrowed = self.narrowed(x, weights)
        by_a = split_evenly(narrowed, len(self.a_names), 1) if len(self.a_names) > 1 else (narrowed,)
        adapted = []
        for result, b in zip(results, self.b_of_slot):
            if b >= 0:
                result = result + ops.MatMul(transpose_b=True)(by_a[self.a_of_b[b]], weights[self.b_names[b]])
            adapted.append(result)
        return tuple(adapted)


class ExpertsTerm(_Factors):
    def __init__(self, setup: Setup, targets: list[Target], lora: Lora, drops: bool) -> None:
        super().__init__(setup, targets, lora, drops)
        self.kernel = type(targets[0].site.holder.kernel)()

    def construct(self, rows: Tensor, weights: Weights, groups: Tensor, keys: Tensor) -> Tensor:
        if self.drops:
            rows = self.dropout(rows, ops.stop_gradient(ops.cast(keys, ms.int32)))
        narrowed = self.kernel(rows, self.scaled_a(weights), groups)
        return self.kernel(narrowed, self.all_b(weights, 2, 1), groups)


class EmbeddingTerm(_Factors):
    """As in PEFT, it has no dropout."""

    def flops(self) -> Flops:
        return Flops()

    def construct(self, rows: Tensor, weights: Weights) -> Tensor:
        narrowed = take_rows(weights[self.a_names[0]], rows) * self.scale
        return ops.MatMul(transpose_b=True)(narrowed, weights[self.b_names[0]])


def add_low_rank_terms(setup: Setup, targets: list[Target], lora: Lora, drops: bool) -> None:
    by_holder: dict[int, list[Target]] = {}
    for target in targets:
        by_holder.setdefault(id(target.site.holder), []).append(target)
    kinds = {Embedding: EmbeddingTerm, ColumnLinears: ColumnsTerm, GroupedLinear: ExpertsTerm}
    for own in by_holder.values():
        holder = own[0].site.holder
        kind = next((term for base, term in kinds.items() if isinstance(holder, base)), LinearTerm)
        holder.add_term(kind(setup, own, lora, drops and lora.lora_dropout > 0))
