"""Preference pairs, each of a chosen and a rejected answer, for reward models."""

from mindtrain.data.pairs.dataset import RewardModelDataset

__all__ = ["RewardModelDataset"]
