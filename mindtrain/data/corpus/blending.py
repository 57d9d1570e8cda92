"""Rows drawn from several token streams by weight. Each is found by arithmetic, so nothing is built for each row."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from mindtrain.data.digests import digest_of_files, digest_of_values

_GOLDEN_SECTION = 0.6180339887


class Sequences(Protocol):
    lengths: np.ndarray
    files: list[Path]

    def read(self, sequence: int, start: int, stop: int) -> np.ndarray: ...


class Windows:
    """Some sequences in a shuffled order, end to end, as rows of S + 1 tokens that overlap by one."""

    def __init__(self, sequences: Sequences, chosen: range, seq_length: int, seed: int) -> None:
        self._sequences, self._length, self._seed = sequences, seq_length, seed
        self._settings = (chosen.start, chosen.stop, seq_length, seed)
        self._order = np.random.RandomState(seed).permutation(len(chosen)) + chosen.start
        self._ends = np.cumsum(sequences.lengths[self._order], dtype=np.int64)
        self.tokens = int(self._ends[-1]) if len(chosen) else 0
        self.count = max(0, self.tokens - 1) // seq_length

    def digest(self) -> str:
        return digest_of_values(digest_of_files(self._sequences.files), *self._settings)

    def draw(self, number: int) -> np.ndarray:
        """Every row comes once in each `count` draws. Rows of one long document are kept far apart."""
        passes, place = divmod(number, self.count)
        stride = int(self.count * _GOLDEN_SECTION) + passes
        while math.gcd(stride, self.count) != 1:
            stride += 1
        start = (place * stride + self._seed + passes) % self.count * self._length
        stop, parts = start + self._length + 1, []
        slot = int(np.searchsorted(self._ends, start, "right"))
        while start < stop:
            sequence, end = int(self._order[slot]), int(self._ends[slot])
            first = end - int(self._sequences.lengths[sequence])
            if end > start:
                parts.append(self._sequences.read(sequence, start - first, min(stop, end) - first))
            start, slot = end, slot + 1
        return np.concatenate(parts)


def shares(weights: Sequence[float], total: int) -> list[int]:
    """Split `total` in proportion to `weights`, each part within one of its exact share."""
    marks = np.rint(np.cumsum([0, *weights]) / sum(weights) * total).astype(np.int64)
    return np.diff(marks).tolist()


def locate(row: int, counts: Sequence[int]) -> tuple[int, int]:
    """Return which stream a row is from, and which draw of that stream it is. Each stream's rows are evenly spread."""
    total = sum(counts)
    for stream, count in enumerate(counts):
        before = row * count // total
        if (row + 1) * count // total > before:
            return stream, before
        row, total = row - before, total - count
    raise IndexError(row)
