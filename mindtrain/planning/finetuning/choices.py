"""The settings that follow from the size of the data and the model. docs/finetune.md has the rules."""

import math
from dataclasses import dataclass

from mindtrain.planning.default_recipe import USUAL_LENGTH, default_global_batch
from mindtrain.planning.finetuning.survey import Survey

_PACKED_ON_CPU = 512
"""A CPU has no flash attention, so there a longer row costs more for each token."""
_LEAST_PACKED_ROWS = 100
_MOST_STRETCH = 4
_LEAST_TO_HOLD_OUT, HELD_OUT_SHARE, _MOST_HELD_OUT = 20, 0.05, 256
_EVALUATIONS = 10
_LEAST_STEPS = 100
_MANY_SAMPLES = 20_000

_RATES = {"dpo": (5e-7, 1e-5), "simpo": (5e-7, 1e-5), "orpo": (5e-6, 5e-5), "reward": (1e-5, 1e-4)}
_USUAL_RATES = (1e-5, 2e-4)
"""Each is for tuning all weights, and for LoRA, at `USUAL_WIDTH`."""
USUAL_WIDTH = 4096


@dataclass(frozen=True)
class Rows:
    seq_length: int
    is_packed: bool
    count: int
    """About how many rows the data makes."""
    global_batch: int


@dataclass(frozen=True)
class Bounds:
    """What the device, the model and the user allow."""

    devices: int
    on_cpu: bool
    positions: int
    seq_length: int | None = None
    packing: bool | None = None

    @property
    def full_row(self) -> int:
        return min(_PACKED_ON_CPU if self.on_cpu else USUAL_LENGTH, self.positions)

    def rounded_up(self, length: int) -> int:
        """On a card, a multiple of 128 suits flash attention's tiles, and divides by any degree of one server."""
        unit = 32 if self.on_cpu else 128
        return min(math.ceil(length / unit) * unit, self.positions)


def _power_of_two(at_most: float) -> int:
    return 2 ** int(math.log2(max(at_most, 1)))


def _samples_a_step(samples: int) -> int:
    """An epoch has ten steps or more, and then about a hundred, until the batch is as large as is ever useful."""
    return _power_of_two(min(max(samples / 100, min(samples / 10, 16)), 512))


def _global_batch(rows: float, seq_length: int, devices: int) -> int:
    most = default_global_batch(devices) * USUAL_LENGTH / seq_length
    return devices * _power_of_two(min(rows, most) / devices)


def rows_of_samples(data: Survey, bounds: Bounds) -> Rows:
    """No sample is cut, unless the longest hundredth would make the rows unusually long, or nearly all padding."""
    rows = _rows_for(min(data.longest, max(data.nearly_all, USUAL_LENGTH)), data, bounds)
    is_wasteful = not rows.is_packed and rows.seq_length > _MOST_STRETCH * bounds.rounded_up(data.nearly_all)
    return _rows_for(data.nearly_all, data, bounds) if is_wasteful else rows


def _rows_for(longest: int, data: Survey, bounds: Bounds) -> Rows:
    whole = bounds.rounded_up(longest)
    samples, sample_tokens = _samples_a_step(data.samples), min(data.mean, bounds.seq_length or whole) * data.sides
    share_of_step = _power_of_two(samples * sample_tokens / bounds.devices)
    packed = bounds.seq_length or max(bounds.rounded_up(whole * data.sides), min(share_of_step, bounds.full_row))
    in_a_row = max(packed / sample_tokens, 1)
    # Packing drops a pair that overflows its row, where it would otherwise only be cut.
    is_safe = data.sides == 1 or packed >= whole * data.sides
    pays = in_a_row * data.sides >= 1.5 and data.samples / in_a_row >= _LEAST_PACKED_ROWS
    if is_safe and pays if bounds.packing is None else bounds.packing:
        batch = _global_batch(samples / in_a_row, packed, bounds.devices)
        return Rows(packed, True, math.ceil(data.samples / in_a_row), batch)
    length = bounds.seq_length or whole
    return Rows(length, False, data.samples, _global_batch(samples, length * data.sides, bounds.devices))


def rows_of_text(data: Survey, bounds: Bounds) -> Rows:
    """A short text gets short rows, so that it still makes enough steps."""
    for_enough_steps = _power_of_two(data.tokens / (_LEAST_STEPS * bounds.devices))
    length = bounds.seq_length or min(bounds.rounded_up(max(for_enough_steps, 64)), bounds.full_row)
    count = max(int(data.tokens // length), 1)
    return Rows(length, False, count, _global_batch(count / 100, length, bounds.devices))


def validation_split(rows: int) -> float:
    """Return a share, or a number of rows. Of very few, each is worth more to learn from than to measure with."""
    if rows < _LEAST_TO_HOLD_OUT:
        return 0
    return HELD_OUT_SHARE if rows * HELD_OUT_SHARE <= _MOST_HELD_OUT else _MOST_HELD_OUT


def epochs(samples: int, steps_an_epoch: int, is_of_instructions: bool) -> int:
    """Pairs and running text are overfitted sooner than instructions. Little data gets more passes."""
    usual, most = (3 if samples <= _MANY_SAMPLES else 2, 10) if is_of_instructions else (1, 3)
    return max(usual, min(math.ceil(_LEAST_STEPS / steps_an_epoch), most))


def eval_interval(steps: int) -> int:
    return max(steps // _EVALUATIONS, min(steps, 5))


def learning_rate(task: str, has_lora: bool, hidden_size: int) -> float:
    """A narrower model needs a higher rate for the same change in its outputs. This keeps one significant digit."""
    rate = _RATES.get(task, _USUAL_RATES)[has_lora] * min((USUAL_WIDTH / hidden_size) ** 0.8, 5)
    return float(f"{rate:.0e}")
