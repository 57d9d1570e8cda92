"""Graph code that the tasks over preference pairs share. `rows.PreferenceBatch` describes the columns."""

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.operators import narrow, split_evenly, total


def sequence_sums(per_token: Tensor, numbers: Tensor, places: int) -> Tensor:
    """Sum [rows, S] into [rows, places], by each token's number. A token numbered -1 counts nowhere.

    Differences of a running sum would be cheaper, but would make a sequence's rounding depend on what precedes it.
    """
    rows, length = per_token.shape
    is_own = numbers.reshape(rows, 1, length) == ops.arange(0, places, 1, dtype=ms.int32).reshape(1, places, 1)
    spread = per_token.reshape(rows, 1, length) * indicator(is_own)
    return total(spread.reshape(rows * places, length), 1).reshape(rows, places)


def sides(per_sequence: Tensor) -> tuple[Tensor, ...]:
    """Return the chosen and the rejected sequences' values, each as [pairs, 1]."""
    return split_evenly(per_sequence.reshape(-1, 2), 2, 1)


def means_over_pairs(per_pair: tuple[Tensor, ...], pair_weights: Tensor) -> tuple[Tensor, ...]:
    """Return what this micro-batch adds to the step's mean of each value."""
    weights = narrow(pair_weights.reshape(-1, 2), 1, 0, 1)
    return tuple([total(values * weights) for values in per_pair])


def indicator(condition: Tensor) -> Tensor:
    return ops.stop_gradient(ops.cast(condition, ms.float32))


def softplus(x: Tensor) -> Tensor:
    """Return log(1 + exp(x)), which is -log(sigmoid(-x)), with neither it nor its gradient overflowing.

    On a few numbers, the CPU's `log` rounds by how its threads share them out, which a resumed run would not repeat.
    """
    positive_part = x * indicator(x > 0)
    return positive_part + ops.log1p(ops.exp(x - 2 * positive_part))
