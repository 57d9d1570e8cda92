"""The model that answers beside one that computes a loss. Each rank holds all of it, and takes prompts of its own.

That is so even where the job's own model is split: its layout suits long rows, and not one token at a time.
"""

import contextlib
import math
from collections.abc import Iterator

import mindspore as ms
import numpy as np

from mindtrain.config.parallelism import DATA_PARALLEL
from mindtrain.generation.decoding import Decoder
from mindtrain.generation.predictor import Predictor
from mindtrain.heartbeat import note_progress, phase
from mindtrain.parallel.host_group import HostGroup
from mindtrain.parallel.slices import Region, as_index, shape_of, whole
from mindtrain.training.job import Job
from mindtrain.training.state import State, fill

_WHOLE_MODEL = {
    "parallel_mode": DATA_PARALLEL,
    "pipeline_stages": 1,
    "enable_parallel_optimizer": False,
    "full_batch": False,
}
_VALUES_A_BROADCAST = 2**24
"""A broadcast passes through the card, whose memory the job may nearly fill."""


@contextlib.contextmanager
def unsplit() -> Iterator[None]:
    """Keep the compiler from splitting what is built, compiled or called within. Its settings are the process's."""
    if ms.get_auto_parallel_context("parallel_mode") in ("stand_alone", DATA_PARALLEL):
        yield
        return
    before = {name: ms.get_auto_parallel_context(name) for name in _WHOLE_MODEL}
    ms.set_auto_parallel_context(**_WHOLE_MODEL)
    try:
        yield
    finally:
        ms.set_auto_parallel_context(**before)


class SecondModel:
    """Call `decoder` only within `unsplit`."""

    def __init__(self, job: Job, hosts: HostGroup, chip: str | None) -> None:
        with unsplit():
            predictor = Predictor(job, hosts.rank, job.kernels(chip))
            self.state = predictor.compile()
        self.hosts, self.decoder = hosts, Decoder(predictor, hosts)
        self._has_base = False

    def copy_weights(self, source: State) -> None:
        """Take the job's weights from whichever ranks hold them. An adapter's base is copied only once."""
        weights = self.state.weights
        # A packed parameter is written whole, so all of its parts are copied if any may have changed.
        changing = {id(held.parameters[0]) for name, held in weights.items() if name not in source.left_in_base}
        due = {name: held for name, held in weights.items() if id(held.parameters[0]) in changing or not self._has_base}
        with phase("copying the weights to the model that answers"), unsplit():
            fill(due, _WholeWeights(source, self.hosts).read)
        self._has_base = True


class _WholeWeights:
    """Reads weights that may be split over the ranks. Every rank must read the same ones, in the same order."""

    def __init__(self, state: State, hosts: HostGroup) -> None:
        self.weights, self.hosts = state.weights, hosts
        placements = {name: held.placement for name, held in self.weights.items()}
        held_whole = [name for name, placement in placements.items() if placement.region == whole(placement.shape)]
        first_copies = {name: (each.shape, each.region) for name, each in placements.items() if each.is_first_copy}
        by_rank = hosts.gather([held_whole, first_copies])
        self.whole_everywhere = set.intersection(*(set(names) for names, _ in by_rank))
        self.first_copies = [copies for _, copies in by_rank]

    def read(self, name: str, region: Region) -> np.ndarray:
        note_progress()
        if name in self.whole_everywhere:
            return self.weights[name].value()[as_index(region)].copy()
        slices = {rank: copies[name] for rank, copies in enumerate(self.first_copies) if name in copies}
        values = np.zeros(next(iter(slices.values()))[0], np.float32)
        for rank, (_, part) in slices.items():
            values[as_index(part)] = self._from(rank, name, math.prod(shape_of(part))).reshape(shape_of(part))
        return values[as_index(region)]

    def _from(self, rank: int, name: str, size: int) -> np.ndarray:
        is_own = rank == self.hosts.rank
        values = self.weights[name].value().flatten() if is_own else np.zeros(size, np.float32)
        for start in range(0, size, _VALUES_A_BROADCAST):
            part = values[start : start + _VALUES_A_BROADCAST]
            part[:] = np.frombuffer(self.hosts.broadcast(part.tobytes(), part.nbytes, rank), np.float32)
        return values
