"""Learning-rate schedules. Each maps update numbers, counted from 0, to rates; the step gets them as a table."""

from typing import Any

import numpy as np

from mindtrain.config.schema import Count, Fraction, Index, Integer, NonNegative, Positive
from mindtrain.errors import InputError
from mindtrain.registry import register


@register("schedule", "ConstantWarmUpLR", "constant_with_warmup", "constant")
class ConstantWarmUpLR:
    """A linear warm-up, then `after_warmup`, which subclasses replace.

    Args:
        learning_rate: The peak rate, which the warm-up rises to.
        warmup_steps: The steps over which the rate rises in a straight line.
        warmup_ratio: The warm-up as a share of `total_steps`. It wins over `warmup_steps`.
        warmup_lr_init: The rate that the warm-up starts from.
        total_steps: The steps that the schedule spans; -1 is the whole run. It does not change the run's length.
    """

    def __init__(
        self,
        run_steps: int,
        learning_rate: NonNegative,
        warmup_steps: Index = 0,
        warmup_ratio: Fraction | None = None,
        warmup_lr_init: NonNegative = 0.0,
        total_steps: Integer = -1,
    ) -> None:
        if total_steps < 1 and total_steps != -1:
            raise InputError(
                f"lr_schedule.total_steps: should be a number of steps, or -1 for the whole run, not {total_steps}."
            )
        self.base, self.first = learning_rate, warmup_lr_init
        self.total = run_steps if total_steps == -1 else total_steps
        self.warmup = warmup_steps if warmup_ratio is None else int(warmup_ratio * self.total)
        self.decay_steps = max(1, self.total - self.warmup)

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        rising = self.first + (self.base - self.first) * steps / max(self.warmup, 1)
        progress = np.clip((steps - self.warmup) / self.decay_steps, 0, 1)
        return np.where(steps < self.warmup, rising, self.after_warmup(progress))

    def after_warmup(self, progress: np.ndarray) -> np.ndarray:
        """`progress` runs from 0 at the end of the warm-up to 1 at the end of the decay."""
        return np.full_like(progress, self.base)


@register("schedule", "LinearWithWarmUpLR", "linear")
class LinearWithWarmUpLR(ConstantWarmUpLR):
    def after_warmup(self, progress: np.ndarray) -> np.ndarray:
        return self.base * (1 - progress)


@register("schedule", "CosineWithWarmUpLR", "cosine")
class CosineWithWarmUpLR(ConstantWarmUpLR):
    """A cosine decay after the warm-up. As in MindFormers, `decay_steps` does not shorten it.

    Args:
        lr_end: The rate that the cosine falls to.
        num_cycles: The periods of the cosine after the warm-up; 0.5 is one fall from the peak to `lr_end`, and 1
            falls and climbs back. From `total_steps` on, the rate is `lr_end`.
        decay_steps: The step at which the rate drops to `lr_end` and stays. The cosine before it is not shortened.
        decay_ratio: That step as a share of `total_steps`. It wins over `decay_steps`.
    """

    def __init__(
        self,
        lr_end: NonNegative = 0.0,
        num_cycles: Positive = 0.5,
        decay_steps: Count | None = None,
        decay_ratio: Fraction | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.end, self.cycles = lr_end, num_cycles
        self.drops_at = decay_steps if decay_ratio is None else int(decay_ratio * self.total)

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        rates = super().__call__(steps)
        return rates if self.drops_at is None else np.where(steps < self.drops_at, rates, self.end)

    def after_warmup(self, progress: np.ndarray) -> np.ndarray:
        height = (1 + np.cos(2 * np.pi * self.cycles * progress)) / 2
        return self.end + (self.base - self.end) * np.where(progress < 1, height, 0)


@register("schedule", "CosineWithRestartsAndWarmUpLR", "cosine_with_restarts")
class CosineWithRestartsAndWarmUpLR(CosineWithWarmUpLR):
    """A cosine decay that jumps back to the peak each time that it ends.

    Args:
        num_cycles: How many times the rate falls from the peak to `lr_end`.
    """

    def __init__(self, num_cycles: Positive = 1.0, **shared: Any) -> None:
        super().__init__(num_cycles=num_cycles, **shared)

    def after_warmup(self, progress: np.ndarray) -> np.ndarray:
        height = (1 + np.cos(np.pi * (self.cycles * progress % 1))) / 2
        return self.end + (self.base - self.end) * np.where(progress < 1, height, 0)


@register("schedule", "PolynomialWithWarmUpLR", "polynomial")
class PolynomialWithWarmUpLR(ConstantWarmUpLR):
    """A decay by a power of the share of the steps that is left.

    Args:
        lr_end: The rate that the decay ends at.
        power: The exponent of the decay; 1 is a straight line.
        decay_steps: The steps of the decay, after the warm-up. Unset, it takes the rest of `total_steps`.
    """

    def __init__(
        self, lr_end: NonNegative = 1e-7, power: Positive = 1.0, decay_steps: Count | None = None, **shared: Any
    ) -> None:
        super().__init__(**shared)
        self.end, self.power = lr_end, power
        self.decay_steps = decay_steps or self.decay_steps

    def after_warmup(self, progress: np.ndarray) -> np.ndarray:
        return self.end + (self.base - self.end) * (1 - progress) ** self.power


@register("schedule")
class PanguAlphaLR(ConstantWarmUpLR):
    """The cosine is measured from step 0, so the rate steps down a little as the warm-up ends.

    Args:
        lr_end: The rate that the cosine falls to.
        decay_steps: The step at which the cosine reaches `lr_end`, counted from the start of the run.
    """

    def __init__(
        self, lr_end: NonNegative = 1e-6, warmup_steps: Index = 2000, decay_steps: Count = 200_000, **shared: Any
    ) -> None:
        super().__init__(warmup_steps=warmup_steps, **shared)
        self.end, self.decay_steps = lr_end, decay_steps

    def after_warmup(self, progress: np.ndarray) -> np.ndarray:
        from_step_0 = np.minimum(progress + self.warmup / self.decay_steps, 1)
        return self.end + (self.base - self.end) * (1 + np.cos(np.pi * from_step_0)) / 2
