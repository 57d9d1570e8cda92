"""`validation_split`: choosing which rows of each dataset are held out of training.

The choice depends only on the number of rows, so neither the seed nor the layout moves a row to the other side.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mindtrain.config.sections import Dataset
from mindtrain.config.spellings import DATA_PATHS
from mindtrain.data.corpus.blending import shares
from mindtrain.data.corpus.megatron import BlendedMegatronDatasetDataLoader
from mindtrain.data.members import is_sampled, refuse_size, whole_length
from mindtrain.errors import InputError

KEY = "train_dataset.validation_split"
_FIXED_SEED = 0


@dataclass(frozen=True)
class Part:
    """A member's rows on one side of the split, in the member's own order."""

    key: str
    dataset: Any
    size: int
    chosen: np.ndarray | None = None
    """On the held-out side, these are the indices of its rows."""
    gaps: np.ndarray | None = None
    """On the training side, this is the number of its rows that come before each held-out row."""

    def row(self, place: int) -> int:
        if self.chosen is not None:
            place = int(self.chosen[place])
        elif self.gaps is not None:
            place += int(np.searchsorted(self.gaps, place, "right"))
        # Where only a sample was read, the sizes are estimates, and the rows that were read stand for the rest.
        return place % len(self.dataset)


def split(datasets: Mapping[str, Any], validation_split: float) -> tuple[list[Part], list[Part]]:
    """Return the parts to train on, and the held-out ones."""
    sizes = [whole_length(dataset) for dataset in datasets.values()]
    counts = _held_out_counts(sizes, validation_split, any(map(is_sampled, datasets.values())))
    trained, held_out = [], []
    for (key, dataset), size, count in zip(datasets.items(), sizes, counts):
        chosen = _one_from_each_stretch(size, count)
        trained.append(Part(key, dataset, size - count, gaps=chosen - np.arange(count)))
        held_out += [Part(key, dataset, count, chosen=chosen)] * (count > 0)
    return trained, held_out


def _held_out_counts(sizes: list[int], asked: float, is_estimated: bool) -> list[int]:
    """Return how many rows to hold out of each member. Every member keeps at least one row to train on."""
    if not asked:
        return [0] * len(sizes)
    spare = [size - 1 for size in sizes]
    if max(asked, 1) > sum(spare):
        each = " of each member" * (len(sizes) > 1)
        refuse_size(
            f"{KEY}: it is {asked:.10g}, but of {sum(sizes):,} row(s), one{each} must be left to train on. "
            "Lower it, or add data. Packed samples count as one row.",
            is_estimated,
        )
        return spare
    if asked >= 1:
        return shares(spare, int(asked))
    return [min(max(round(asked * size), 1), size - 1) for size in sizes]


def _one_from_each_stretch(size: int, count: int) -> np.ndarray:
    """Choose one row from each of `count` equal ranges.

    This covers a file that is sorted by topic evenly, and the cost depends only on `count`.
    """
    marks = np.array([number * size // max(count, 1) for number in range(count + 1)], np.int64)
    # RandomState's stream is frozen across NumPy releases, which a later evaluation depends on.
    within = np.random.RandomState(_FIXED_SEED).random_sample(count)
    return marks[:-1] + (within * np.diff(marks)).astype(np.int64)


def require_rows_apart(datasets: Mapping[str, Any], sections: Mapping[str, Dataset]) -> None:
    """Refuse members in which a held-out row could also appear among the training rows."""
    readers: dict[str, str] = {}
    for key, dataset in datasets.items():
        if isinstance(dataset.loader, BlendedMegatronDatasetDataLoader):
            raise InputError(
                f"{KEY}: {key} is a Megatron blend, which may draw a row twice, so none can be kept from training. "
                "Give a share to the valid phase in its config.split, and name the same loader in eval_dataset."
            )
        for path in _files_of(sections[key]):
            if (other := readers.setdefault(path, key)) != key:
                raise InputError(
                    f"{KEY}: {other} and {key} both read {path}, so what one holds out, the other may train on. "
                    "List that data once, and raise its weight."
                )


def _files_of(section: Dataset) -> list[str]:
    """Return a name for each file that a section reads. Two splits or subsets of one dataset get different names."""
    keys = section.data_loader.options
    named = next((keys[name] for name in DATA_PATHS if keys.get(name)), keys.get("path") or [])
    if isinstance(named, dict):
        named = named.get(keys.get("split", "train"), [])
    subset = "".join(
        f", {name} {keys[name]}"
        for name in ("name", "data_dir", "split", "sheet")
        if keys.get(name) not in (None, "train")
    )
    paths = [os.path.expanduser(str(path)) for path in (named if isinstance(named, list) else [named])]
    return [(os.path.realpath(path) if os.path.exists(path) else path) + subset for path in paths]
