"""The values of one metric over a run's steps, stored in about eight bytes each."""

from array import array
from typing import NamedTuple

import numpy as np


class Points(NamedTuple):
    """A metric's values, sorted by step. NaN stands for a value that was not finite."""

    steps: np.ndarray
    values: np.ndarray

    def equals(self, other: "Points") -> bool:
        return np.array_equal(self.steps, other.steps) and np.array_equal(self.values, other.values, equal_nan=True)


class Series:
    """Steps nearly always follow one another, so only the jumps between them are stored."""

    def __init__(self) -> None:
        self._values = array("d")
        self._jump_places, self._jumps = array("q"), array("q")
        self._last_step = 0

    def add(self, step: int, value: float) -> None:
        if step != self._last_step + 1:
            self._jump_places.append(len(self._values))
            self._jumps.append(step - self._last_step)
        self._last_step = step
        self._values.append(value)

    def points(self) -> Points:
        """Where a step was written twice, the later value counts."""
        strides = np.ones(len(self._values), np.int64)
        strides[np.array(self._jump_places, np.int64)] = self._jumps
        steps, values = np.cumsum(strides), np.array(self._values)
        if (strides[1:] > 0).all():
            return Points(steps, values)
        steps, from_the_end = np.unique(steps[::-1], return_index=True)
        return Points(steps, values[::-1][from_the_end])
