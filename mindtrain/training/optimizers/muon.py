"""Muon, which orthogonalises the momentum of each hidden matrix. AdamW trains the other weights."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import mindspore as ms
from mindspore import Tensor
from pydantic import Field

from mindtrain.config.param_groups import KEY, ParamGroup
from mindtrain.config.schema import Count, NonNegative, Number, Positive
from mindtrain.errors import InputError
from mindtrain.kernels.adamw import AdamSettings, adamw
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.each import as_float32, copy_into, each, picked
from mindtrain.kernels.newton_schulz import NewtonSchulz, iteration_dtype
from mindtrain.layers.weights import Role, WeightSpec, stored_name
from mindtrain.models.adaptation import EMBEDDING, HEAD
from mindtrain.parallel.mesh import Mesh
from mindtrain.registry import register
from mindtrain.training.optimizers.adamw import Beta
from mindtrain.training.optimizers.base import Optimizer
from mindtrain.training.optimizers.rates import GroupSettings
from mindtrain.training.optimizers.whole_matrices import Batch, Tensors, axes_of, batches_of

_MOST_STEPS = 99


class MuonGroup(ParamGroup):
    use_muon: bool | None = None
    """False hands the group's matrices to AdamW, and True has them orthogonalised. Unset, each goes by its role."""


def _sides(spec: WeightSpec) -> tuple[int, int]:
    """Return the outputs and inputs of each matrix in a weight, without any rows of padding."""
    sizes = dict(zip(axes_of(spec), (spec.packing.stored[0] if spec.packing else spec).shape))
    return sizes["o"], sizes["i"]


def _is_hidden_matrix(name: str, spec: WeightSpec) -> bool:
    """LoRA's factors for the embedding or the head stay with those. A single row or column is only a vector."""
    is_of_table = name.startswith((f"{EMBEDDING}.", f"{HEAD}."))
    return spec.role in (Role.MATRIX, Role.ROUTER) and bool(axes_of(spec)) and min(_sides(spec)) > 1 and not is_of_table


def _uses_muon(weight: ms.Parameter, groups: list[MuonGroup] | None) -> bool:
    name, spec, number = stored_name(weight), weight.spec, weight.spec.param_group
    if not groups or number is None or groups[number].use_muon is None:
        return _is_hidden_matrix(name, spec)
    if groups[number].use_muon and (not axes_of(spec) or spec.role in (Role.GAIN, Role.BIAS)):
        raise InputError(f"{KEY}.{number}.use_muon: the group has {name}, which is not a matrix.")
    return bool(groups[number].use_muon)


@register("optimizer")
class Muon(Optimizer):
    """Muon for the hidden matrices, and AdamW for embeddings, heads, gains and biases.

    Args:
        momentum: The decay rate of the running sum of a matrix's gradients.
        nesterov: Orthogonalises the gradient plus the decayed momentum, instead of the momentum alone.
        ns_steps: The steps of the Newton-Schulz iteration.
        ns_coefficients: The coefficients of the iteration's linear, cubic and quintic terms.
        eps: The least norm that a matrix is divided by before the iteration.
        adjust_lr_fn: How a matrix's rate follows its shape. `match_rms_adamw` suits the rates that AdamW takes, and
            `original` multiplies by the root of outputs over inputs, if that is above 1.
        matched_adamw_rms: Under `match_rms_adamw`, a matrix's rate is multiplied by this times the root of its longer
            side, which makes this about the root mean square of its update.
        adamw_betas: AdamW's decay rates of the running means of the gradient and of its square.
        adamw_eps: Added to the root of AdamW's second moment.
        weight_decay: Each update shrinks a weight by this times the learning rate. Gains and biases are not decayed.
        param_groups: [Sets of weights](optimisers.md#parameter-groups) with a rate or a decay of their own.
    """

    works_in_teams = True

    def __init__(
        self,
        weights: list[ms.Parameter],
        kernels: KernelChoice,
        mesh: Mesh,
        momentum: Beta = 0.95,
        nesterov: bool = True,
        ns_steps: Annotated[Count, Field(le=_MOST_STEPS)] = 5,
        ns_coefficients: tuple[Number, Number, Number] = (3.4445, -4.775, 2.0315),
        eps: Positive = 1e-7,
        adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
        matched_adamw_rms: Positive = 0.2,
        adamw_betas: tuple[Beta, Beta] = (0.95, 0.95),
        adamw_eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.0,
        param_groups: list[MuonGroup] | None = None,
    ) -> None:
        super().__init__(weights, kernels)
        self.momentum, self.nesterov = momentum, nesterov
        self.group_settings = own = GroupSettings(weights, param_groups, weight_decay)
        chosen = {stored_name(weight) for weight in weights if _uses_muon(weight, param_groups)}
        self.matrices, self.others = self.make_groups(
            matrices=lambda name, _: name in chosen, others=lambda name, _: name not in chosen
        )

        self.m, self.v = self.zeros("adam_m", self.others), self.zeros("adam_v", self.others)
        decays, rate_indices = self.others.pick(own.decays), self.others.pick(own.rate_indices)
        self.adam = adamw(kernels, AdamSettings(*adamw_betas, adamw_eps, decays, True, rate_indices))

        self.momenta = self.zeros("muon_m", self.matrices)
        self.decays, self.rate_indices = self.matrices.pick(own.decays), self.matrices.pick(own.rate_indices)
        specs = [weight.spec for weight in self.matrices.pick(weights)]
        self.scales = tuple(
            math.sqrt(max(1, outputs / inputs))
            if adjust_lr_fn == "original"
            else matched_adamw_rms * math.sqrt(max(outputs, inputs))
            for outputs, inputs in map(_sides, specs)
        )
        kernel = NewtonSchulz(ns_steps, ns_coefficients, eps, iteration_dtype(kernels))
        self.batches = batches_of(specs, lambda index: self.slice_of(mesh, self.matrices.indices[index]), kernel, mesh)

    def held_whole(self, weights: Sequence[ms.Parameter]) -> Sequence[ms.Parameter]:
        return self.matrices.pick(weights)

    def update(self, grads: Tensors, rate: Tensor, count: Tensor) -> Any:
        rates = self.group_settings.rates(rate, count)
        done = self.adam(self.others.weights, self.m, self.v, self.others.pick(grads), rates, count)
        grads, rates = self.matrices.pick(grads), picked(rates, self.rate_indices)
        return done, tuple([self.update_batch(grads, rates, batch) for batch in self.batches])

    def update_batch(self, grads: Tensors, rates: Tensors, batch: Batch) -> Any:
        """A batch reads its momenta after the last has written its weights, so only one is in memory at a time."""
        own = batch.indices
        momenta, grads = picked(self.momenta, own), picked(grads, own)
        sums = each(self.decayed_plus, momenta, grads)
        # This is part of the result, because the compiler would drop it for a matrix that another rank works on.
        stored = each(copy_into, momenta, sums)
        updates = batch.orthogonalise(each(self.decayed_plus, sums, grads) if self.nesterov else sums)
        decays, scales = picked(self.decays, own), picked(self.scales, own)
        weights = picked(self.matrices.weights, own)
        return stored, each(self.apply_update, weights, updates, picked(rates, own), decays, scales)

    def decayed_plus(self, momentum: Tensor, grad: Tensor) -> Tensor:
        return momentum * self.momentum + grad

    def apply_update(self, weight: Tensor, update: Tensor, rate: Tensor, decay: float, scale: float) -> Any:
        decayed = weight * (1 - rate * decay) if decay > 0 else weight
        return copy_into(weight, decayed - as_float32(update) * (rate * scale))
