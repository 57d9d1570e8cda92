"""Optimisers and learning-rate schedules."""

from mindtrain.training.optimizers.base import AdamW, FP32StateAdamWeightDecay, Optimizer

__all__ = ["AdamW", "FP32StateAdamWeightDecay", "Optimizer"]
