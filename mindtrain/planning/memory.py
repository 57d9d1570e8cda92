"""A stage's peak memory from arithmetic alone.

The state is exact. Above it, the peak comes either early in the backward pass, while every activation is still kept,
or in the update, when every gradient is. The few factors below were fitted to the compiler's plans.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindtrain.adapters.freezing import frozen_shards
from mindtrain.config.parallelism import OptimizerSharding
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.pipeline import Place
from mindtrain.planning.in_flight import fullest_moments
from mindtrain.planning.offload import activations_on_host, in_offloaded_update
from mindtrain.planning.parts import Part, Weight, parts_of
from mindtrain.training.job import Job
from mindtrain.training.optimizers.whole_matrices import team_size

MIB = 2**20
_COPIES_IN_UPDATE = 3.5
"""Of the largest gradient: its scaled form and the kernel's three outputs, less what is free again by then."""
_BYTES_IN_ITERATION = 12
"""For each element that Muon is orthogonalising: the matrix, its float32 form and its square, and the result."""
_BYTES_IN_BATCH = 4
"""For each element of a batch that a team shares: its matrices in 16 bits, apart and then joined."""


@dataclass(frozen=True)
class StageMemory:
    stage: int
    state_mib: int
    """Weights, their float32 originals, the optimiser's state, and any running sums of gradients."""
    activations_mib: int
    """Everything else that is held at the peak: activations, gathered weights and gradients."""
    runtime_mib: int = 0
    """On a CPU, the process itself: its libraries and its compiled graphs."""
    host_mib: int = 0
    """What is offloaded. The host needs this much for each of its cards, and it is no part of the total."""

    @property
    def total_mib(self) -> int:
        return self.state_mib + self.activations_mib + self.runtime_mib


def estimate_memory(job: Job) -> list[StageMemory]:
    recipe = job.recipe
    sizing = Sizing(job.layout, recipe.parallel.parallel_optimizer_config, recipe.trains)
    parts = itertools.chain(*parts_of(job.meta_model, recipe, job.layout))
    placed = [(part, place) for part, (_, place) in zip(parts, job.meta_model.places())]
    return [
        sizing.stage(
            stage,
            [part for part, place in placed if place.stage == stage],
            [place for _, place in placed if place.stage == stage],
        )
        for stage in range(job.layout.pp)
    ]


class _Bytes(NamedTuple):
    """What a weight, or all of a part's, take on one rank."""

    state: float = 0
    gathered: float = 0
    """The whole working copy of a weight that the optimiser shards."""
    waiting: float = 0
    """What is held of its gradient until the backward pass ends."""
    working: float = 0
    """What is held beside that for a moment."""
    final_gradient: float = 0
    """The gradient as the update holds it, which is in float32 and is a copy of any running sum."""
    reshaped: float = 0
    """A copy that each micro-batch keeps for its backward pass."""
    tied_gradient: float = 0
    """The head's gradient of a table that it shares with the embedding."""
    on_host: float = 0
    """Its float32 original and the optimiser's state, if they are offloaded."""
    handed_on: float = 0
    """A copy that a layer with offloaded activations keeps, as its backward pass is a subgraph of its own."""


class Sizing:
    """Sizes the stages of a layout, from parts that were measured with 1 / `rows` of the layout's micro-batch."""

    def __init__(self, layout: Layout, sharding: OptimizerSharding, trains: bool, rows: int = 1) -> None:
        self.layout, self.sharding, self.trains, self.rows = layout, sharding, trains, rows
        self.shards_sums = sharding.gradient_accumulation_shard or layout.regathers_weights
        self._known: dict[int, tuple[_Bytes, _Bytes]] = {}

    def shards(self, weight: Weight, size: int) -> int:
        layout, degrees = self.layout, (self.layout.mp, self.layout.ep, self.layout.dp)
        if not layout.sharded_optimizer or size * weight.itemsize < self.sharding.parallel_optimizer_threshold * 1024:
            return 1
        shards = layout.stage_ranks // weight.pieces(*degrees)
        if self.sharding.optimizer_weight_shard_size > 0:
            shards = math.gcd(shards, self.sharding.optimizer_weight_shard_size)
        return 1 if weight.shape[0] // weight.pieces(*degrees, axes=1) % shards else shards

    def frozen_shards(self, weight: Weight) -> int:
        if weight.trains or not self.trains:
            return 1
        threshold = self.sharding.parallel_optimizer_threshold
        return frozen_shards(self.layout, weight.shape, weight.split, weight.itemsize, threshold)

    def _keeps_copy(self, frozen: Weight) -> bool:
        """A partitioned micro-batch hands its backward pass a copy of each weight, unless its layer is recomputed."""
        is_handed_on = self.trains and self.layout.partitioned and self.layout.micro_batches > 1
        return is_handed_on or self.frozen_shards(frozen) > 1

    def _of_weight(self, weight: Weight) -> _Bytes:
        layout, width, accumulates = self.layout, weight.itemsize, self.layout.micro_batches > 1
        size = math.prod(weight.shape) // weight.pieces(layout.mp, layout.ep, layout.dp)
        if weight.is_copy and layout.loss_stage == 0:
            if not weight.trains:
                return _Bytes(reshaped=size * width * self._keeps_copy(weight))
            made = size * width * self.trains
            return _Bytes(waiting=made * (not accumulates), working=3 * made * accumulates, tied_gradient=made)
        if not (self.trains and weight.trains):
            shards = self.frozen_shards(weight)
            return _Bytes(size * width / shards, reshaped=size * width * self._keeps_copy(weight))
        shards = self.shards(weight, size)
        updated = width + 4 * (width < 4) + weight.state.per_element
        on_host = (updated - width) * weight.state.is_offloaded
        state = (updated - on_host) / shards + 4 * accumulates / (shards if self.shards_sums else 1)
        has_copies = layout.partitioned and layout.stage_ranks > weight.pieces(layout.mp, layout.ep, layout.dp)
        if (self.shards_sums and shards > 1) if accumulates else has_copies:
            # Another stream sums it over ranks in float32, and the pool frees neither end until the streams next meet.
            waiting, working = 4 + 4 / shards, width * (width < 4)
        else:
            # A micro-batch's gradient is widened and added at once. With no accumulation, it waits for the update.
            waiting, working = (0, 3 * width) if accumulates else (width, 0)
        # The grouped matmul takes a stack of experts in a list, and the compiler copies it for the backward pass.
        # A gathered weight is a copy already.
        is_copied = weight.is_reshaped or (len(weight.shape) > 2 and shards == 1)
        return _Bytes(
            size * state + weight.state.whole,
            size * width * (shards > 1),
            size * waiting,
            size * working,
            size * 4 / shards,
            size * width * is_copied * accumulates,
            on_host=size * on_host / shards,
            handed_on=size * width * (shards == 1 and not (is_copied and accumulates)),
        )

    def _of_part(self, part: Part) -> tuple[_Bytes, _Bytes]:
        """Return the sums over its weights, and the maxima."""
        if id(part) not in self._known:
            by_kind = list(zip(_Bytes(), *map(self._of_weight, part.weights)))
            self._known[id(part)] = _Bytes(*map(sum, by_kind)), _Bytes(*map(max, by_kind))
        return self._known[id(part)]

    def state_bytes(self, part: Part) -> float:
        return self._of_part(part)[0].state

    def stage(self, number: int, parts: Sequence[Part], places: Sequence[Place]) -> StageMemory:
        if self.trains:
            above = max(self._in_backward(number, parts, places), self._in_update(parts))
        else:
            above = self.rows * max(max(part.kept, part.passing) + part.boundary for part in parts)
        on_host = sum(self._of_part(part)[0].on_host for part in parts)
        if any(part.offloaded for part in parts):
            on_host += self.rows * activations_on_host(self.layout, number, [part.offloaded for part in parts], places)
        state, above, on_host = (math.ceil(size / MIB) for size in (sum(map(self.state_bytes, parts)), above, on_host))
        return StageMemory(number, state, above, host_mib=on_host)

    def _in_update(self, parts: Sequence[Part]) -> float:
        sizes = [self._of_part(part) for part in parts]
        if any(total.on_host for total, _ in sizes):
            weights = map(self._of_weight, itertools.chain(*(part.weights for part in parts)))
            return in_offloaded_update([(weight.final_gradient, weight.on_host) for weight in weights])
        largest = max(most.final_gradient for _, most in sizes)
        working = max(_COPIES_IN_UPDATE * largest, self._in_orthogonalising(parts))
        return sum(total.final_gradient for total, _ in sizes) + working

    def _in_orthogonalising(self, parts: Sequence[Part]) -> float:
        """Muon holds matrices whole, however they are split. Of a stack, it holds those of the rank's own experts."""
        layout, matrix, experts = self.layout, 0, 0
        for weight in (weight for part in {id(part): part for part in parts}.values() for weight in part.weights):
            size, axes = math.prod(weight.shape), weight.state.orthogonalised_axes
            if "e" in axes:
                shards = self.shards(weight, size // weight.pieces(layout.mp, layout.ep, layout.dp))
                experts = max(experts, size // layout.ep // shards)
            elif axes:
                matrix = max(matrix, size)
        in_batch = _BYTES_IN_BATCH * matrix * team_size(layout, matrix)
        return max(in_batch, _BYTES_IN_ITERATION * max(matrix, experts))

    def _in_backward(self, number: int, parts: Sequence[Part], places: Sequence[Place]) -> float:
        layout, rows, accumulates = self.layout, self.rows * self.layout.micro_interleave, self.layout.micro_batches > 1
        # The backward pass ends at the first weight that trains.
        first = 0 if number else next((index for index, part in enumerate(parts) if part.trains), 0)
        # The two gradients of a tied table are added last of all, into a third tensor.
        tied_sum = 0 if accumulates else sum(self._of_part(part)[0].tied_gradient for part in parts)
        steps, kept_by_chunk, gathered = [], [0.0] * layout.pp_chunks, 0.0
        for index, (part, place) in enumerate(zip(parts, places)):
            total, most = self._of_part(part)
            whole = rows * part.kept + total.reshaped + total.handed_on * (part.offloaded > 0)
            kept = 0 if index < first or not part.kept else rows * part.boundary if place.is_recomputed else whole
            # Attention's own result stays on the card, and is about as large as the layer's input.
            kept -= rows * max(part.offloaded - part.boundary, 0) * (index >= first and not place.is_recomputed)
            kept -= rows * part.cheap * (place.is_selective and index >= first)
            # The backward pass of a lookup does not read its table, which is freed unless the sums are sharded.
            gathered += total.gathered * (part.kept > 0 or (accumulates and self.shards_sums))
            working = max(rows * part.passing, most.working + total.waiting) + tied_sum * (index == 0)
            live = kept_by_chunk[place.chunk] + whole + working
            steps.append((place.chunk, live, gathered, total.waiting))
            kept_by_chunk[place.chunk] += kept
        peaks, waiting = [0.0] * layout.pp_chunks, 0.0
        for chunk, live, gathered_so_far, gradient in reversed(steps):
            peaks[chunk] = max(peaks[chunk], live + waiting + (gathered if accumulates else gathered_so_far))
            waiting += gradient
        return max(
            peaks[chunk] - kept_by_chunk[chunk] + sum(map(operator.mul, in_flight, kept_by_chunk))
            for chunk, in_flight in fullest_moments(layout, number)
        )
