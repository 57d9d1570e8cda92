"""Running a dataset's pairs forward, on the job's own layout, with whatever weights the card holds."""

import logging
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from mindspore import Tensor

from mindtrain import internals
from mindtrain.data.causal import FILLER
from mindtrain.data.mixing import HeldOut, Mixture
from mindtrain.data.pairs import PreferenceDataset
from mindtrain.data.sampler import Sampler
from mindtrain.heartbeat import phase
from mindtrain.parallel.host_group import HostGroup
from mindtrain.tasks.network import TaskNetwork
from mindtrain.tasks.reference import ReferenceNetwork
from mindtrain.training.engine import Engine
from mindtrain.training.evaluation import Evaluation, InterleavedEvaluation, calls_for, share_of_figures
from mindtrain.training.feed import Columns, Feed, slots_of
from mindtrain.training.gradients import PartitionedGradients
from mindtrain.training.job import TRAIN, Job

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60


def preference_datasets(datasets: Iterable[Any]) -> list[PreferenceDataset]:
    """Return the datasets of pairs among these, and among the members of their mixtures, each once."""
    found = [each for dataset in datasets for each in getattr(dataset.loader, "datasets", {"": dataset}).values()]
    return list(dict.fromkeys(found))


def rows_in_use(job: Job) -> dict[PreferenceDataset, np.ndarray]:
    """Return the rows of each dataset of pairs that the run reads, which are few in a short run."""
    used = {each: np.zeros(len(each), bool) for each in preference_datasets(job.datasets.values())}
    for key, dataset in job.datasets.items():
        sampler = job.samplers[key]
        steps = range(sampler.start.step, job.total_steps) if key == TRAIN else range(sampler.steps_per_epoch)
        if len(steps) >= sampler.steps_per_epoch and not isinstance(dataset, HeldOut):
            for each in preference_datasets([dataset]):
                used[each][:] = True
            continue
        for draw in (draw for step in steps for draw in sampler.indices(step)):
            index, row = dataset.find(draw) if isinstance(dataset, Mixture) else (None, draw)
            used[dataset if index is None else dataset.parts[index].dataset][row] = True
    return {dataset: np.flatnonzero(marks) for dataset, marks in used.items()}


class ReferencePass:
    """Build it once the engine is compiled. Every rank must make the same calls."""

    def __init__(self, engine: Engine) -> None:
        job, self.engine = engine.job, engine
        layout, example = job.layout, preference_datasets(job.datasets.values())[0]
        assert isinstance(engine.model, TaskNetwork)
        self.network = ReferenceNetwork(engine.model, engine.mesh, job.rows, example.pairs_a_row)
        self.graph: Evaluation | InterleavedEvaluation
        if layout.pp_chunks > 1:
            own = engine.step.gradients
            gradients = PartitionedGradients(self.network, own.weights, own.scale, own.sums, engine.mesh)
            self.graph = InterleavedEvaluation(engine.step, gradients)
        else:
            self.graph = Evaluation(self.network, layout)
        if engine.is_compiled_whole:
            with phase("compiling the reference model's pass"):
                internals.forget_accumulation()
                blank = self._numbered(next(iter(engine.feeds.values())).columns(None))
                self.graph.compile_for(next(calls_for(blank, layout)))

    def _numbered(self, columns: Columns) -> Columns:
        layout = self.engine.job.layout
        shard = 0 if layout.full_batch else layout.data_shard_of(self.engine.rank)
        return self.network.numbered(columns, shard * len(columns[0]))

    def share(self, columns: Columns) -> np.ndarray:
        """Return what this rank adds to the log-probabilities of a batch, as [slots of the step, sequences]."""
        engine, network, layout = self.engine, self.network, self.engine.job.layout
        with engine.waiting():
            results = [self.graph(*map(Tensor, call)) for call in calls_for(self._numbered(columns), layout)]
            figures = share_of_figures(results, len(network.figures), layout, engine.rank)
        by_row = figures[: network.answers].reshape(network.places, network.step_rows).T
        return by_row.reshape(layout.dp * layout.shard_rows, -1)

    def run(self, dataset: PreferenceDataset, hosts: HostGroup, rows: np.ndarray | None = None) -> np.ndarray:
        """Return float32 [pairs, 2] on every rank. Given `rows`, only their pairs are filled in."""
        engine, layout, key = self.engine, self.engine.job.layout, dataset.source.key
        rows = np.arange(len(dataset)) if rows is None else rows
        sampler = Sampler(len(rows), layout.global_batch, drop_remainder=False)
        feed = Feed(dataset, None, layout, engine.rank, trains=False, inputs=engine.model.inputs)
        values, steps = np.full((dataset.pair_count, 2), np.nan, np.float32), sampler.steps_per_epoch
        last_line = time.monotonic()
        for step in range(steps):
            step_rows, activity = rows[sampler.indices(step)], f"batch {step + 1} of {steps} of {key}"
            with phase(f"running the reference model on {activity}"):
                by_slot = hosts.sum(self.share(feed.columns_of(step_rows)))
            for row, found in zip(slots_of(step_rows, layout).ravel(), by_slot):
                if row != FILLER:
                    own = values[dataset.pairs_of(row)]
                    own[:] = found[: own.size].reshape(-1, 2)
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                logger.info(f"The reference model has been through {activity}.")
        return values
