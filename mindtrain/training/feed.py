"""Getting each step's rows to this rank's device."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from mindtrain.data.causal import FILLER
from mindtrain.data.sampler import Sampler
from mindtrain.parallel.layout import Layout

Columns = tuple[np.ndarray, ...]


def slots_of(step_rows: np.ndarray, layout: Layout) -> np.ndarray:
    """Return each data shard's rows of a step, as [data shards, rows], with fillers where they fall short."""
    slots = np.full((layout.dp, layout.shard_rows), FILLER)
    for shard, rows in zip(slots, np.array_split(step_rows, layout.dp)):
        shard[: len(rows)] = rows
    return slots


class Feed:
    """Data shard i trains on the i-th run of a step's rows. With `full_batch`, every rank reads all of them."""

    def __init__(
        self,
        dataset: Any,
        sampler: Sampler | None,
        layout: Layout,
        rank: int,
        trains: bool = True,
        inputs: Callable[[Any], Columns] = lambda batch: batch,
    ) -> None:
        """`inputs` picks from a dataset's batch the columns that go to the device."""
        self.dataset, self.sampler, self.layout = dataset, sampler, layout
        self.trains, self.inputs = trains, inputs
        self.shard = layout.data_shard_of(rank)
        # Such a dataset reads files as the run goes: it is told what comes next, and may fail at any step.
        self.reads_files = hasattr(dataset, "expect")
        self._progress = threading.Condition()
        self._last_prepared = -1
        self._failure: Exception | None = None
        self._read_ahead: dict[int | None, Columns] = {}

    def _own_slots(self, step_rows: np.ndarray) -> np.ndarray:
        slots = slots_of(step_rows, self.layout)
        return slots.reshape(-1) if self.layout.full_batch else slots[self.shard]

    def columns(self, step: int | None) -> Columns:
        """Return this rank's batch for a step. For None, return empty rows of the same shape."""
        step_rows = np.zeros(0, int)
        if step is not None and self.sampler is not None:
            step_rows = self.sampler.indices(step)
            if self.reads_files:
                coming = range(step, step + 1 + self.dataset.source.section.prefetch_size)
                self.dataset.expect([row for each in coming for row in self._own_slots(self.sampler.indices(each))])
        return self.columns_of(step_rows, step if self.trains else None)

    def columns_of(self, step_rows: np.ndarray, step: int | None = None) -> Columns:
        """Return this rank's batch for a step over these rows. Only a training `step` has dropout."""
        return self.inputs(self.dataset.batch(self._own_slots(step_rows), step_rows, step))

    def passed(self, step: int | None) -> list[Tensor]:
        """Return a step's batch as the arguments of a graph, for a run without data sinking."""
        return [Tensor(column) for column in self.take(step)]

    def read_ahead(self, step: int) -> None:
        """Read a step's rows now, so that a fault in them shows before any rank has begun that step."""
        self._read_ahead = {step: self.columns(step)}

    def take(self, step: int | None) -> Columns:
        return self._read_ahead.pop(step, None) or self.columns(step)

    def pipeline(self, steps: range) -> ms.dataset.Dataset:
        """Return the steps' batches as a MindSpore dataset, which reads them ahead in a thread of its own."""
        section = self.dataset.source.section
        ms.dataset.config.set_prefetch_size(section.prefetch_size)
        ms.dataset.config.set_numa_enable(section.numa_enable)
        names = [f"column_{index}" for index in range(len(self.columns(None)))]

        def batches() -> Iterator[Columns]:
            for step in steps:
                try:
                    columns = tuple(self.columns(step))
                except Exception as error:
                    self._report(step - 1, error)
                    return
                self._report(step, None)
                yield columns

        return ms.dataset.GeneratorDataset(batches, names, shuffle=False)

    def _report(self, last_prepared: int, failure: Exception | None) -> None:
        with self._progress:
            self._last_prepared, self._failure = last_prepared, failure
            self._progress.notify_all()

    def wait_for(self, step: int) -> None:
        """Raise what kept a step's rows out of the pipeline. The device would wait for them until it timed out."""
        with self._progress:
            self._progress.wait_for(lambda: self._last_prepared >= step or self._failure)
            if self._failure and self._last_prepared < step:
                raise self._failure
