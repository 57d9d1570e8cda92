"""How long the rest of a run will take."""

import time
from collections.abc import Callable

_MEMORY_STEPS = 20
"""A step's weight in the average falls to about a third after this many more."""


class TimeLeft:
    """It is a moving average of the steps' own time, plus the mean time a step that has gone on evaluating and saving.

    The steps up to the first pause are left out, because their time includes compiling and warming up.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began: float | None = None
        self._steps, self._in_steps = 0, 0.0
        self._recent_seconds, self._recent_steps = 0.0, 0.0
        self._between_steps = 0.0

    def see(self, step_seconds: float, is_at_pause: bool) -> None:
        """With data sinking, several steps are reported together. Only the last of them is at a pause."""
        if self._began is None:
            self._began = self._clock() if is_at_pause else None
            return
        self._steps, self._in_steps = self._steps + 1, self._in_steps + step_seconds
        kept = 1 - 1 / _MEMORY_STEPS
        self._recent_seconds = kept * self._recent_seconds + step_seconds
        self._recent_steps = kept * self._recent_steps + 1
        if is_at_pause:
            self._between_steps = max(0.0, self._clock() - self._began - self._in_steps) / self._steps

    def seconds_for(self, steps: int) -> float | None:
        """Return None until there is a step to go by."""
        return steps * (self._recent_seconds / self._recent_steps + self._between_steps) if self._steps else None
