"""Telling from the losses whether a run is healthy. Every rank sees the same ones, and so comes to the same view."""

import math
from typing import Any

from mindtrain.checkpoint.manifest import Health

_SMOOTHING_STEPS = 20
_RAISED, _RECOVERED = 0.5, 0.1
"""How far above its best level the loss may be, as a share of that level plus one."""
_PATIENCE_WITH_FINITE_LOSSES = 10
"""A spike may pass, so it gets this many times `max_non_finite_steps` to do so."""


class DivergenceWatch:
    """A run has diverged while its loss is out of bounds. It is hopeless, and stops, once that has lasted too long."""

    def __init__(self, limit: int, vocab_size: int, health: Health) -> None:
        self.limit, self.health = limit, health.model_copy()
        self.chance_loss = math.log(vocab_size)
        self.skipped, self.last_scale = 0, math.inf
        self.cause = "it had diverged before it was resumed"
        self.is_hopeless = False

    @property
    def has_diverged(self) -> bool:
        return self.is_hopeless or self.health.diverged_since is not None

    def see(self, metrics: dict[str, Any]) -> None:
        if self.is_hopeless:
            return
        health, step, loss = self.health, metrics["step"], metrics["loss"]
        # A dynamic loss scale that is still falling explains skipped steps whose loss is finite.
        is_settling = metrics["loss_scale"] < self.last_scale and math.isfinite(loss)
        self.skipped = self.skipped + 1 if metrics["overflow"] and not is_settling else 0
        self.last_scale = metrics["loss_scale"]

        if math.isfinite(loss) and not health.losses_seen:
            health.first_loss = loss
        ceiling = 2 * max(health.first_loss, self.chance_loss)
        if math.isfinite(loss):
            self._smooth(min(loss, ceiling))
        is_absurd = not (math.isfinite(loss) and loss <= ceiling)
        rise, mean_rise = ((each - health.best_level) / (abs(health.best_level) + 1) for each in (loss, health.level))
        is_raised = is_absurd or rise > _RAISED or mean_rise > (_RECOVERED if health.raised_since else _RAISED)
        health.raised_since = (health.raised_since or step) if is_raised else None
        health.diverged_since = (health.diverged_since or step) if is_absurd else None

        if health.diverged_since:
            self.cause = f"its loss is {loss:.6g}, and has been out of bounds since step {health.diverged_since}"
            self.is_hopeless = step + 1 - health.diverged_since >= _PATIENCE_WITH_FINITE_LOSSES * self.limit
        if self.skipped >= self.limit:
            health.diverged_since = min(health.diverged_since or step, step + 1 - self.skipped)
            self.give_up(f"the loss or its gradients were not finite for {self.skipped} steps in a row")

    def give_up(self, cause: str) -> None:
        if not self.is_hopeless:
            self.cause, self.is_hopeless = cause, True

    def _smooth(self, loss: float) -> None:
        """The best level counts only once the mean is a steady one, as a first batch may be unusually easy."""
        health = self.health
        health.losses_seen += 1
        health.level += (loss - health.level) / min(health.losses_seen, _SMOOTHING_STEPS)
        is_steady = health.losses_seen > _SMOOTHING_STEPS
        health.best_level = min(health.best_level, health.level) if is_steady else health.level
