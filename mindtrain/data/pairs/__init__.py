"""Preference pairs, each of a chosen and a rejected answer, for alignment and for reward models."""

from mindtrain.data.pairs.dataset import RewardModelDataset
from mindtrain.data.pairs.preference import PreferenceDataset
from mindtrain.data.pairs.scored import ScoredPairDataset

__all__ = ["PreferenceDataset", "RewardModelDataset", "ScoredPairDataset"]
