"""Optimisers, their parameter groups, and learning-rate schedules."""

from mindtrain.kernels.each import each
from mindtrain.layers.weights import Role
from mindtrain.training.optimizers.adamw import AdamW, FP32StateAdamWeightDecay
from mindtrain.training.optimizers.base import Optimizer
from mindtrain.training.optimizers.groups import DECAYED_ROLES, UNDECAYED_ROLES, ParameterGroup
from mindtrain.training.optimizers.slices import WeightSlice

__all__ = [
    "DECAYED_ROLES",
    "UNDECAYED_ROLES",
    "AdamW",
    "FP32StateAdamWeightDecay",
    "Optimizer",
    "ParameterGroup",
    "Role",
    "WeightSlice",
    "each",
]
