"""Optimisers, their parameter groups, and learning-rate schedules."""

from mindtrain.config.param_groups import ParamGroups
from mindtrain.kernels.each import each, picked
from mindtrain.layers.weights import Role
from mindtrain.training.optimizers.adamw import AdamW, FP32StateAdamWeightDecay
from mindtrain.training.optimizers.base import Optimizer
from mindtrain.training.optimizers.groups import DECAYED_ROLES, UNDECAYED_ROLES, ParameterGroup
from mindtrain.training.optimizers.muon import Muon
from mindtrain.training.optimizers.rates import GroupSettings
from mindtrain.training.optimizers.slices import WeightSlice

__all__ = [
    "DECAYED_ROLES",
    "UNDECAYED_ROLES",
    "AdamW",
    "FP32StateAdamWeightDecay",
    "GroupSettings",
    "Muon",
    "Optimizer",
    "ParamGroups",
    "ParameterGroup",
    "Role",
    "WeightSlice",
    "each",
    "picked",
]
