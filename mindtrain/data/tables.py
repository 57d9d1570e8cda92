"""Tables of tokenised records in mapped files, so that preparing and reading them takes little memory."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindtrain.data.samples import Sample
from mindtrain.data.workers import in_groups

SAMPLE_COLUMNS = ("input_ids", "targets", "position_ids")
_SAMPLES_A_WRITE = 256


@functools.cache
def library() -> Any:
    """Import `datasets`, which takes a second, and keep it quiet and off the network."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return datasets


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mindtrain-data-")


def scratch_folder() -> Path:
    """Return a new folder that lasts as long as this process."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


class Ragged(NamedTuple):
    """Lists of integers, end to end."""

    lengths: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, lists: Iterable[Any]) -> "Ragged":
        arrays = [np.asarray(each, np.int32) for each in lists]
        return cls(np.array([len(each) for each in arrays], np.int32), np.concatenate([np.zeros(0, np.int32), *arrays]))


Block = dict[str, Ragged]
"""Some consecutive records, by column."""


class Table:
    """A folder with two files for each column: its records' lengths, and their values."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.columns = {
            path.stem: Ragged(_mapped(path), _mapped(path.with_suffix(".values")))
            for path in sorted(folder.glob("*.lengths"))
        }
        self.starts = {
            name: np.concatenate([[0], np.cumsum(column.lengths, dtype=np.int64)])
            for name, column in self.columns.items()
        }

    def __len__(self) -> int:
        return min((len(column.lengths) for column in self.columns.values()), default=0)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        index = range(len(self))[index]
        return {
            name: self.columns[name].values[starts[index] : starts[index + 1]].astype(np.int64)
            for name, starts in self.starts.items()
        }


def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, "<i4", "r")) if path.stat().st_size else np.zeros(0, np.int32)


def table_of_blocks(blocks: Iterable[Block]) -> Table:
    folder, files = scratch_folder(), {}
    with contextlib.ExitStack() as opened:
        for block in blocks:
            for name, column in block.items():
                for file, array in zip((f"{name}.lengths", f"{name}.values"), column):
                    if file not in files:
                        files[file] = opened.enter_context((folder / file).open("wb"))
                    files[file].write(np.ascontiguousarray(array, "<i4").data)
    return Table(folder)


def table_of_samples(samples: Iterable[Sample]) -> Table:
    groups = in_groups(samples, _SAMPLES_A_WRITE)
    return table_of_blocks(dict(zip(SAMPLE_COLUMNS, map(Ragged.of, zip(*group)))) for group in groups)
