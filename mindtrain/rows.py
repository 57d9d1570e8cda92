"""The named columns of each kind of batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

IGNORED = -100


@dataclass(frozen=True)
class RowShape:
    """What the compiler must know about the rows."""

    seq_length: int
    max_documents: int = 1
    """The most runs of positions in any row, a padding tail included; 1 when no row holds two samples."""
    sequences: int = 1
    """How many neighbouring rows of a batch each row of the dataset makes, as a pair of answers makes two."""
    masks_padding: bool = False
    """Whether attention must hide the padding. That matters only to a loss that reads the padding's own outputs."""
    images: int = 0
    """Image slots in each row."""


class Batch(NamedTuple):
    """B rows of S tokens. The weights make a step's loss a plain sum over its micro-batches and ranks."""

    input_ids: np.ndarray
    """int32 [B, S], padded on the right."""
    labels: np.ndarray
    """int32 [B, S]: the token that each position must predict, or IGNORED."""
    position_ids: np.ndarray
    """int32 [B, S]. A 0 starts a new sample, which sees nothing before it."""
    lengths: np.ndarray
    """int32 [B, 1]: tokens before the padding; 0 in a row that only fills a short batch."""
    target_weights: np.ndarray
    """float32 [B, 1]: 1 / the number of targets in the whole step."""
    row_weights: np.ndarray
    """float32 [B, 1]: 1 / the number of real rows in the whole step; 0 in a filler row."""
    seeds: np.ndarray
    """int32 [B, 1]: where each row's dropout masks come from; 0 for no dropout."""


class PairBatch(NamedTuple):
    """B pairs as 2B rows. Each chosen answer is followed by its rejected one, so no even split parts them."""

    input_ids: np.ndarray
    """int32 [2B, S], padded on the right."""
    position_ids: np.ndarray
    """int32 [2B, S]: 0 to S - 1."""
    lengths: np.ndarray
    """int32 [2B, 1]: tokens before the padding."""
    token_weights: np.ndarray
    """float32 [2B, S]: each compared position's weight in the step's loss, the same in both rows of a pair."""
    row_weights: np.ndarray
    """float32 [2B, 1]: 1 / the number of real rows in the whole step, two for each pair; 0 in a filler pair."""
    seeds: np.ndarray
    """int32 [2B, 1], as in `Batch`."""


class PreferenceBatch(NamedTuple):
    """B rows that hold whole sequences, of which each chosen one is followed by its rejected one.

    A packed row holds whole pairs, and has room for K sequences. Otherwise K is 1, and a pair is two neighbouring rows,
    which no even split parts. Either way, a column of [B, K] reshapes to [pairs, 2].
    """

    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray
    lengths: np.ndarray
    row_weights: np.ndarray
    seeds: np.ndarray
    """These six are as in `Batch`."""
    sequence_numbers: np.ndarray
    """int32 [B, S]: which of its row's sequences each token is in, from 0; -1 in the padding."""
    answer_lengths: np.ndarray
    """float32 [B, K]: the number of labels in each sequence; 1 where there is no sequence."""
    pair_weights: np.ndarray
    """float32 [B, K]: 1 / the number of pairs in the whole step; 0 where there is no sequence."""
    reference_log_probs: np.ndarray
    """float32 [B, K]: each answer's log-probability under the reference model, for a task that has one."""


class Prompts(NamedTuple):
    """A window on each of B texts, for one call of a model that predicts."""

    input_ids: np.ndarray
    """int32 [B, W], padded on the right."""
    position_ids: np.ndarray
    lengths: np.ndarray
    """int32 [B, 1]: the result is read at this many tokens into the window."""
    row_weights: np.ndarray
    seeds: np.ndarray
    """Both zero. They let a model predict through the same code as it trains."""

    @classmethod
    def of(cls, texts: Sequence[Sequence[int]], starts: np.ndarray, width: int, limit: int) -> "Prompts":
        """Padding is cached too, but only where a real token will overwrite it first, or past the longest text."""
        starts = np.broadcast_to(starts, len(texts))
        input_ids, lengths = np.zeros((len(texts), width), np.int32), np.zeros((len(texts), 1), np.int32)
        for row, (text, start) in enumerate(zip(texts, starts)):
            window = text[start : start + width]
            input_ids[row, : len(window)], lengths[row] = window, len(window)
        positions = np.minimum(starts.reshape(-1, 1) + np.arange(width), limit - 1).astype(np.int32)
        return cls(input_ids, positions, lengths, np.zeros(lengths.shape, np.float32), np.zeros_like(lengths))
