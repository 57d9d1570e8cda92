"""Tables of records on disk, so that preparing data takes little memory."""

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain.data.samples import Sample
from mindtrain.data.workers import in_groups

_COLUMNS = ("input_ids", "targets", "position_ids")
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


class SampleTable:
    """Samples in a mapped Arrow file. Reading its columns directly is much faster than `datasets` is by row."""

    def __init__(self, path: str) -> None:
        import pyarrow

        batches = list(pyarrow.ipc.open_stream(pyarrow.memory_map(path)))
        self._length = sum(map(len, batches))
        self._batches = [
            [(column.offsets.to_numpy(), column.values.to_numpy()) for column in batch.columns] for batch in batches
        ]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        batch, row = divmod(range(self._length)[index], _SAMPLES_A_WRITE)
        columns = zip(_COLUMNS, self._batches[batch])
        return {name: values[ends[row] : ends[row + 1]].astype(np.int64) for name, (ends, values) in columns}


def table_of_samples(samples: Iterable[Sample]) -> SampleTable:
    import pyarrow

    schema = pyarrow.schema({name: pyarrow.list_(pyarrow.int32()) for name in _COLUMNS})
    path = str(scratch_folder() / "samples.arrow")
    with pyarrow.ipc.new_stream(path, schema) as writer:
        for chunk in in_groups(samples, _SAMPLES_A_WRITE):
            ends = np.cumsum([0, *(len(sample.input_ids) for sample in chunk)], dtype=np.int32)
            values = (np.concatenate(column).astype(np.int32) for column in zip(*chunk))
            columns = [pyarrow.ListArray.from_arrays(ends, each) for each in values]
            writer.write_batch(pyarrow.record_batch(columns, schema=schema))
    return SampleTable(path)
