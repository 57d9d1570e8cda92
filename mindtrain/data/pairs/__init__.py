"""Pairs of a better and a worse answer, for reward models."""

from mindtrain.data.pairs.dataset import RewardModelDataset

__all__ = ["RewardModelDataset"]
