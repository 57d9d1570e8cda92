"""What `verify` adds for a task with a reference model: the cards' pass over a batch is compared with one device's."""

import numpy as np

from mindtrain.data.causal import FILLER
from mindtrain.data.mixing import Mixture
from mindtrain.parallel.host_group import ALONE
from mindtrain.rehearsal.verify import Difference, error_ratio
from mindtrain.training.engine import Engine
from mindtrain.training.feed import slots_of
from mindtrain.training.job import TRAIN, Job
from mindtrain.training.reference_pass import ReferencePass
from mindtrain.training.reference_weights import named_reference, open_reference
from mindtrain.training.state import State


def give_references(job: Job, single: Engine, state: State, steps: int) -> np.ndarray:
    """Fill in the reference for the rows of the first steps. Return the first step's pass with the starting weights."""
    forward = ReferencePass(single)
    if name := named_reference(job.task):
        state.load_weights(open_reference(name, job.recipe, job.choice, job.meta_model))
    wanted: dict = {}
    for key, dataset in job.datasets.items():
        for row in np.concatenate([job.samplers[key].indices(step) for step in range(steps if key == TRAIN else 1)]):
            index, own = dataset.find(row) if isinstance(dataset, Mixture) else (None, row)
            wanted.setdefault(dataset if index is None else dataset.parts[index].dataset, []).append(own)
    for dataset, rows in wanted.items():
        dataset.reference = forward.run(dataset, ALONE, np.unique(rows))
    if name:
        state.load_weights(job.weights)
    return forward.share(single.feeds[TRAIN].columns(0))


def pass_difference(job: Job, expected: np.ndarray, shares: list[np.ndarray]) -> Difference:
    step_rows = job.samplers[TRAIN].indices(0)
    actual, expected = np.sum(shares, 0)[slots_of(step_rows, job.layout).ravel() != FILLER], expected[: len(step_rows)]
    error = error_ratio(float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected)))
    return Difference(1, "the reference model's pass", error)
