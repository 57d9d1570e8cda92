"""A CPU worker's peak resident memory, from arithmetic and factors fitted by benchmarks/cpu_memory.py.

A card's estimate does not carry over. On a CPU, an operator that broadcasts holds about four times its float32 result
from compiling to the end of the run, so memory follows the sum over all layers, even where no gradient is taken.
"""

import itertools
import math
from typing import NamedTuple

from mindspore import nn

from mindtrain.layers.base import stated
from mindtrain.planning.memory import MIB, StageMemory, estimate_memory
from mindtrain.planning.parts import parts_of
from mindtrain.training.job import Job

IDLE_PROCESS_MIB = 500
"""Python with MindSpore imported, which is all that msrun's scheduler is."""
_WORKER_MIB = 780


class Terms(NamedTuple):
    """What memory grows with. As a job's sizes, all but the first are bytes in one micro-batch."""

    weights: float = 0
    """How many there are, which stands for the size of the graph."""
    logits: float = 0
    scores: float = 0
    hidden: float = 0
    expert_copies: float = 0


_TRAINING = Terms(weights=2.6 * MIB, logits=14, scores=5.7, hidden=6.2, expert_copies=1.4)
_FORWARD = Terms(weights=0.6 * MIB, logits=5.7, scores=2, hidden=2.8, expert_copies=0.5)
"""The memory for each unit of a size, in a graph that trains and in one that evaluates or predicts."""
_MUON_GRAPH_BYTES = 16 * MIB
"""What the iteration adds to the graph for each weight that Muon orthogonalises."""
_MUON_COPIES, _MUON_COPIES_WITH_SLOTS = 6, 10
"""What it holds for such a weight, in float32 copies. One with slots is also transposed."""


def estimate_on_cpu(job: Job) -> StageMemory:
    recipe, sizes = job.recipe, sizes_of(job.meta_model)
    if recipe.predicts:
        sizes = sizes._replace(logits=0)  # only each row's last token is given logits
    graphs = [_TRAINING] * recipe.trains + [_FORWARD] * (recipe.evaluates or recipe.predicts)
    costs = Terms(*(size * sum(factors) for size, *factors in zip(sizes, *graphs)))
    gradients = sum(4 * math.prod(weight.spec.shape) for weight in job.meta_model.trainable_params()) * recipe.trains
    activations = gradients + sum(costs) - costs.weights + _muon_bytes(job)
    state = estimate_memory(job)[0].state_mib
    return StageMemory(0, state, math.ceil(activations / MIB), _WORKER_MIB + math.ceil(costs.weights / MIB))


def _muon_bytes(job: Job) -> int:
    parts = itertools.chain(*parts_of(job.meta_model, job.recipe, job.layout))
    return sum(
        _MUON_GRAPH_BYTES + 4 * math.prod(weight.shape) * (_MUON_COPIES_WITH_SLOTS if "s" in axes else _MUON_COPIES)
        for part in parts
        for weight in part.weights
        if (axes := weight.state.orthogonalised_axes)
    )


def sizes_of(model: nn.Cell) -> Terms:
    totals = map(sum, zip(*(_own_sizes(cell) for _, cell in model.cells_and_names())))
    return Terms(*totals)._replace(weights=len(list(model.get_parameters())))


def _own_sizes(cell: nn.Cell) -> Terms:
    kept = {stated(cell, "kept_kind"): stated(cell, "kept_bytes")}
    return Terms(**kept, expert_copies=stated(cell, "copied_weight_bytes"))
