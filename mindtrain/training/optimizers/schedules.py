"""Learning-rate schedules. Each maps update numbers, counted from 0, to rates; the step gets them as a table."""

from typing import Any

import numpy as np

from mindtrain.config.schema import Count, Fraction, Index, Integer, NonNegative, Positive
from mindtrain.errors import InputError
from mindtrain.registry import register


@register("schedule", "ConstantWarmUpLR", "constant_with_warmup", "constant")
class ConstantWarmUpLR:
    """A linear warm-up, then `after_warmup`, which subclasses replace."""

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
    """As in MindFormers, `decay_steps` does not shorten the cosine. The rate drops to `lr_end` at that step."""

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
    def __init__(self, num_cycles: Positive = 1.0, **shared: Any) -> None:
        super().__init__(num_cycles=num_cycles, **shared)

    def after_warmup(self, progress: np.ndarray) -> np.ndarray:
        height = (1 + np.cos(np.pi * (self.cycles * progress % 1))) / 2
        return self.end + (self.base - self.end) * np.where(progress < 1, height, 0)


@register("schedule", "PolynomialWithWarmUpLR", "polynomial")
class PolynomialWithWarmUpLR(ConstantWarmUpLR):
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
    """The cosine is measured from step 0, so the rate steps down a little as the warm-up ends."""

    def __init__(
        self, lr_end: NonNegative = 1e-6, warmup_steps: Index = 2000, decay_steps: Count = 200_000, **shared: Any
    ) -> None:
        super().__init__(warmup_steps=warmup_steps, **shared)
        self.end, self.decay_steps = lr_end, decay_steps

    def after_warmup(self, progress: np.ndarray) -> np.ndarray:
        from_step_0 = np.minimum(progress + self.warmup / self.decay_steps, 1)
        return self.end + (self.base - self.end) * (1 + np.cos(np.pi * from_step_0)) / 2
