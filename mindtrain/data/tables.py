"""Tables of tokenised records in mapped files, so that preparing and reading them takes little memory."""

import contextlib
import functools
import mmap
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindtrain.errors import MindtrainError

SAMPLE_COLUMNS = ("input_ids", "targets", "position_ids")
TOKENS_A_BLOCK = 2**18


@functools.cache
def library() -> Any:
    """Import `datasets`, which takes a second, and keep it quiet and off the network."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return datasets


def is_library_table(records: object) -> bool:
    # Importing the library takes a second, and until then nothing can be one of its tables.
    return "datasets" in sys.modules and isinstance(records, library().Dataset)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mindtrain-data-")


def scratch_folder() -> Path:
    """Return a new folder that lasts as long as this process."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


class ScratchFile:
    """A temporary file with no name. Its space is freed when its last mapping closes, even if the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="mindtrain-data-")  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            raise _no_room(error) from None

    def mapped(self) -> mmap.mmap | bytes:
        try:
            self._file.flush()
            return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self._file.tell() else b""
        except OSError as error:
            raise _no_room(error) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def _no_room(error: OSError) -> MindtrainError:
    return MindtrainError(
        f"Cannot prepare the data in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with room."
    )


class Ragged(NamedTuple):
    """Lists of integers of different lengths, concatenated into one array."""

    lengths: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, lists: Iterable[Any]) -> "Ragged":
        arrays = [np.asarray(each, np.int32) for each in lists]
        return cls(np.array([len(each) for each in arrays], np.int32), np.concatenate([np.zeros(0, np.int32), *arrays]))


Block = dict[str, Ragged]
"""Some consecutive records, by column."""


def bounds_of(lengths: np.ndarray) -> np.ndarray:
    """Return the offset at which each of some concatenated lists starts, followed by the total length."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def places_within(lengths: np.ndarray) -> np.ndarray:
    """Return the index of each value within its own list, for lists of these lengths."""
    bounds = bounds_of(lengths)
    return np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths)


def spans(bounds: np.ndarray) -> Iterator[tuple[int, int]]:
    """Split concatenated lists into runs of about `TOKENS_A_BLOCK` values.

    Yield each run's first index, and one past its last.
    """
    first, count = 0, len(bounds) - 1
    while first < count:
        stop = min(int(np.searchsorted(bounds, bounds[first] + TOKENS_A_BLOCK)), count)
        yield first, stop
        first = stop


class Table:
    """Records whose columns are lists of 32-bit integers."""

    def __init__(self, columns: Block) -> None:
        self.columns = dict(sorted(columns.items()))
        self.starts = {name: bounds_of(column.lengths) for name, column in self.columns.items()}

    def __len__(self) -> int:
        return min((len(column.lengths) for column in self.columns.values()), default=0)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        index = range(len(self))[index]
        return {
            name: self.columns[name].values[starts[index] : starts[index + 1]].astype(np.int64)
            for name, starts in self.starts.items()
        }

    def block(self, first: int, stop: int) -> Block:
        return {
            name: Ragged(lengths[first:stop], values[self.starts[name][first] : self.starts[name][stop]])
            for name, (lengths, values) in self.columns.items()
        }

    def select(self, indices: np.ndarray) -> "Table":
        """Return these records, in this order. Consecutive ones are not copied."""
        if len(indices) and (np.diff(indices) == 1).all():
            return Table(self.block(indices[0], indices[-1] + 1))
        return table_of_blocks(block for name in self.columns for block in self._gathered(name, indices))

    def _gathered(self, name: str, indices: np.ndarray) -> Iterator[Block]:
        lengths, values = self.columns[name]
        for first, stop in spans(bounds_of(lengths[indices])):
            chosen = indices[first:stop]
            places = np.repeat(self.starts[name][chosen], lengths[chosen]) + places_within(lengths[chosen])
            yield {name: Ragged(lengths[chosen], values[places])}


def table_of_blocks(blocks: Iterable[Block]) -> Table:
    files: dict[str, list[ScratchFile]] = {}
    with contextlib.ExitStack() as opened:
        for block in blocks:
            for name, column in block.items():
                if name not in files:
                    files[name] = [opened.enter_context(contextlib.closing(ScratchFile())) for _ in column]
                for file, array in zip(files[name], column):
                    file.write(np.ascontiguousarray(array, "<i4").data)
        return Table(
            {name: Ragged(*(np.frombuffer(file.mapped(), "<i4") for file in pair)) for name, pair in files.items()}
        )
