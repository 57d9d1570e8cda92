"""Choosing the rows of each step. The choice depends only on the seed and the step, so a run can resume at any step."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Position(NamedTuple):
    """Where in the data a step starts. An epoch is `repeat` passes."""

    step: int = 0
    passes: int = 0
    row: int = 0


@dataclass(frozen=True)
class Sampler:
    rows: int
    global_batch: int
    shuffle: bool = False
    seed: int = 0
    drop_remainder: bool = True
    repeat: int = 1
    start: Position = Position()
    """A resumed run goes on from its checkpoint's row, even if the global batch has changed."""
    counts_on: bool = False
    """Whether the indices keep growing from one pass to the next.

    That is for a dataset that orders its own rows, as a mixture does.
    """

    def _steps_for(self, rows: int) -> int:
        return max(0, rows // self.global_batch if self.drop_remainder else math.ceil(rows / self.global_batch))

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_for(self.rows) * self.repeat

    def total_steps(self, epochs: int) -> int:
        later_passes = epochs * self.repeat - self.start.passes - 1
        if later_passes < 0:
            return self.start.step
        return self.start.step + self._steps_for(self.rows - self.start.row) + later_passes * self._steps_for(self.rows)

    def position(self, step: int) -> Position:
        """`step` is counted from 0, and is not before `start`."""
        done, in_first_pass = step - self.start.step, self._steps_for(self.rows - self.start.row)
        if done < in_first_pass:
            return Position(step, self.start.passes, self.start.row + done * self.global_batch)
        passes, within = divmod(done - in_first_pass, self._steps_for(self.rows))
        return Position(step, self.start.passes + 1 + passes, within * self.global_batch)

    def place_in_epoch(self, step: int) -> tuple[int, int]:
        """Return a step's epoch, and its number within that, both from 1."""
        _, passes, row = self.position(step)
        epoch, repeats = divmod(passes, self.repeat)
        return epoch + 1, repeats * self._steps_for(self.rows) + row // self.global_batch + 1

    def indices(self, step: int) -> np.ndarray:
        """Return the rows of a step. A pass's last step may be short."""
        _, passes, first = self.position(step)
        stop = min(first + self.global_batch, self.rows)
        if self.counts_on:
            return np.arange(first, stop) + passes * self.rows
        return _order(self.rows, self.seed, passes)[first:stop] if self.shuffle else np.arange(first, stop)


@functools.lru_cache(maxsize=2)
def _order(rows: int, seed: int, passes: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, which a resumed run depends on.
    return np.random.RandomState([seed, passes]).permutation(rows)
