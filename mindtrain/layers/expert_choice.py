"""Choosing experts as DeepSeek-V3 does: within the best groups, by scores that a bias keeps in balance."""

from typing import NamedTuple

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain.operators import largest, scatter, total

_SHUT_OUT = 1e4
"""Far more than a score and its bias."""
_EQUAL_LOADS = 1e-5
"""The loads are sums in float32, whose last digits depend on the layout."""


class Groups(NamedTuple):
    """The experts in equal runs. A token takes its experts from the `chosen` runs with the highest scores."""

    number: int
    chosen: int
    judged_by: int
    """A run's score is the sum of so many of its best experts'."""


class Preselection(nn.Cell):
    """Per-rank code: takes scores of [tokens, experts], and returns each token's experts."""

    def __init__(self, experts: int, choices: int, groups: Groups | None) -> None:
        super().__init__()
        self.experts, self.choices, self.has_groups = experts, choices, groups is not None
        if groups:
            self.groups, self.groups_chosen, self.judged_by = groups

    def construct(self, scores: Tensor) -> Tensor:
        return largest(self.within_best_groups(scores) if self.has_groups else scores, self.choices)[1]

    def within_best_groups(self, scores: Tensor) -> Tensor:
        by_group = scores.reshape(-1, self.experts // self.groups)
        merits = total(largest(by_group, self.judged_by)[0], 1).reshape(-1, self.groups)
        best = largest(merits, self.groups_chosen)[1]
        is_open = scatter(ops.zeros(merits.shape, ms.float32), best, ops.ones(best.shape, ms.float32))
        return (by_group + (is_open.reshape(-1, 1) - 1) * _SHUT_OUT).reshape(scores.shape)


def bias_step(loads: Tensor) -> Tensor:
    """Return 1 for each expert whose load is below the mean, and -1 for each above it."""
    mean = total(loads, 0, True) / loads.shape[0]
    is_light, is_heavy = loads < mean * (1 - _EQUAL_LOADS), loads > mean * (1 + _EQUAL_LOADS)
    return ops.cast(is_light, ms.float32) - ops.cast(is_heavy, ms.float32)
