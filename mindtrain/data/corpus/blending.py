"""Blending several token streams by weight.

Each row is located by arithmetic, so no sample index is built as in Megatron.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from mindtrain.data.digests import digest_of_files, digest_of_values
from mindtrain.data.separators import Separators, cached_separators

_GOLDEN_SECTION = 0.6180339887
_ENDINGS_COMPARED = 16


class Sequences(Protocol):
    lengths: np.ndarray
    files: list[Path]

    def read(self, sequence: int, start: int, stop: int) -> np.ndarray: ...

    def places_of(self, token: int) -> Iterator[np.ndarray]: ...


class Windows:
    """A range of sequences, shuffled and concatenated, and then cut into rows of S + 1 tokens that overlap by one."""

    def __init__(self, sequences: Sequences, chosen: range, seq_length: int, seed: int) -> None:
        self._sequences, self._length, self._seed = sequences, seq_length, seed
        self._separators: dict[int, Separators] = {}
        self._settings = (chosen.start, chosen.stop, seq_length, seed)
        self._order = np.random.RandomState(seed).permutation(len(chosen)) + chosen.start
        self._ends = np.cumsum(sequences.lengths[self._order], dtype=np.int64)
        self.tokens = int(self._ends[-1]) if len(chosen) else 0
        self.count = max(0, self.tokens - 1) // seq_length

    def digest(self) -> str:
        return digest_of_values(digest_of_files(self._sequences.files), *self._settings)

    def common_ending(self) -> int | None:
        """Return the last token of a random sample of the sequences, if they all end with the same one."""
        lengths = self._sequences.lengths
        few = [(int(each), int(lengths[each])) for each in self._order[: 4 * _ENDINGS_COMPARED]]
        endings = [int(self._sequences.read(each, length - 1, length)[0]) for each, length in few if length]
        return endings[0] if len(endings) >= _ENDINGS_COMPARED and len(set(endings)) == 1 else None

    def separators(self, eod_id: int) -> Separators:
        if eod_id not in self._separators:
            files, settings = self._sequences.files, (eod_id, self._settings)
            self._separators[eod_id] = cached_separators(files, settings, lambda: self._count(eod_id))
        return self._separators[eod_id]

    def _count(self, eod_id: int) -> Separators:
        """Count the documents in each row.

        The file is read in its stored order, and each separator is counted in the row that the shuffle moves it to.
        """
        lengths = self._sequences.lengths
        ends_in_file = np.cumsum(lengths, dtype=np.int64)
        ends_here = np.full(len(lengths), -1, np.int64)
        ends_here[self._order] = self._ends
        are_present, documents = False, np.ones(self.count + 1, np.int32)
        for places in self._sequences.places_of(eod_id):
            are_present = are_present or len(places) > 0
            sequences = np.searchsorted(ends_in_file, places, "right")
            moved = (places - ends_in_file[sequences] + ends_here[sequences])[ends_here[sequences] >= 0]
            rows, columns = np.divmod(moved, self._length)
            # A separator that is a row's last input starts a document in the next row, and not in this one.
            np.add.at(documents, rows[columns < self._length - 1], 1)
        return Separators(are_present, int(documents[: self.count].max()))

    def draw(self, number: int) -> np.ndarray:
        """Return the row for this draw.

        Each row comes once in every `count` draws, and neighbouring rows come far apart.
        """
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
