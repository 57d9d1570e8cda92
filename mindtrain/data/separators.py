"""Counting the end-of-document tokens in a corpus, because the step is compiled for the most documents in any row."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindtrain.data.cache.file_cache import cached_result
from mindtrain.data.source import Records, each_record


class Separators(NamedTuple):
    are_present: bool
    most_documents: int
    """The most documents in any row, after the stored rows are cut to the model's length."""


def count_separators(blocks: Iterable[np.ndarray], eod_id: int, seq_length: int) -> Separators:
    """Each block is some stored rows, as [rows, width]."""
    are_present, most = False, 1
    for block in blocks:
        is_separator = block == eod_id
        are_present = are_present or bool(is_separator.any())
        row_starts = np.arange(0, max(block.shape[1] - 1, 1), seq_length)
        starts_document = np.roll(is_separator, 1, axis=1)[:, : row_starts[-1] + seq_length]
        starts_document[:, row_starts] = True
        most = max(most, int(np.add.reduceat(starts_document, row_starts, axis=1, dtype=np.int32).max()))
    return Separators(are_present, most)


def cached_separators(files: Sequence[Path], settings: object, count: Callable[[], Separators]) -> Separators:
    return Separators(*json.loads(cached_result(files, f"separators {settings}", lambda: json.dumps(count()))))


def separators_in(records: Records, eod_id: int, seq_length: int) -> Separators:
    """Count the separators.

    Records stored in files do so in bulk, and any others, such as a user's own, are read one by one.
    """
    if hasattr(records, "separators"):
        return records.separators(eod_id, seq_length)
    return count_separators(one_by_one(records), eod_id, seq_length)


def one_by_one(records: Records) -> Iterator[np.ndarray]:
    return (np.reshape(record["input_ids"], (1, -1)) for record in each_record(records, "Counting documents"))
