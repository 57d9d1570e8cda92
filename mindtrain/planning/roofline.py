"""A step's time from arithmetic alone, at the rates that `rehearse` assumes. No card has checked it.

It follows what the compiler's execution order shows. A layer waits for its own collectives, unless they are fused
with its matmuls. A weight's collectives have a stream of their own, so only what outlasts the cores' work counts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindtrain.parallel.layout import CARDS_A_SERVER, Layout
from mindtrain.parallel.pipeline import Place
from mindtrain.planning.memory import Sizing
from mindtrain.planning.parts import Part, Weight
from mindtrain.planning.work import Work
from mindtrain.training.card_rates import CardRates

_UPDATE_BYTES = 30
"""For each element, apart from the optimiser's state: the norm, clipping, the update and the 16-bit copy."""
_KEPT_TRAFFIC = 2
"""In each of the three passes' worth of work, vector operators write and read about what the part keeps."""
_SELECTIVE_TRAFFIC = 3
"""SwiGLU reads two values for each that it makes again."""
_LAUNCHES_A_WEIGHT = 12
"""For each of a block's weights, in both passes. A Llama block has about 70 in all, and a Bloom block twice that."""


class Overlap(NamedTuple):
    """What the job's speed-up options turn on."""

    gathers: bool
    reductions: bool
    fuses: bool

    @classmethod
    def of(cls, options: dict[str, object]) -> "Overlap":
        return cls(
            bool(options["computation_allgather_overlap"]),
            bool(options["grad_computation_allreduce_overlap"]),
            bool(options["computation_communication_fusion_level"]),
        )


class PartSeconds(NamedTuple):
    forward: float
    backward: float
    """These two are for one micro-batch, with the collectives that the part waits for."""
    gather: float
    """To gather its weights from the optimiser's shards."""
    reduce: float
    """To sum its gradients over their copies."""
    update: float


class _WeightSeconds(NamedTuple):
    summing: float = 0.0
    """To widen or add up one micro-batch's gradient."""
    gather: float = 0.0
    reduce: float = 0.0
    update: float = 0.0


class StageSeconds(NamedTuple):
    before: float
    """The wait for weights, in the first forward pass."""
    chunks: tuple[float, ...]
    """One micro-batch's passes through each of the stage's chunks."""
    after: float
    """From the last backward pass to the end of the update."""


@dataclass(frozen=True)
class Roofline:
    sizing: Sizing
    rates: CardRates
    overlap: Overlap

    @property
    def layout(self) -> Layout:
        return self.sizing.layout

    @property
    def _reduces_as_it_goes(self) -> bool:
        return self.sizing.shards_sums if self.layout.micro_batches > 1 else self.overlap.reductions

    def part(self, part: Part, work: Work, place: Place) -> PartSeconds:
        """`part` is one rank's share of one row, and `work` is that of the whole row."""
        layout, rates, rows = self.layout, self.rates, self.layout.micro_rows
        at_peak = rows / (layout.mp * layout.cp) / rates.peak_flops / 3
        read = sum(self._size(weight) * weight.itemsize for weight in part.weights) * (work.matmul_flops > 0)
        # A frozen matrix has one product in the backward pass, where a trained one has two.
        passes = 3 - part.frozen_share
        products = max(work.matmul_flops * 3 / passes * at_peak / rates.matmul_efficiency, read / rates.memory)
        one_pass = products + work.attention_flops * at_peak / rates.attention_efficiency
        one_pass += rows * (_KEPT_TRAFFIC * part.kept + part.passing) / rates.memory
        waits = self._tensor_seconds(part, work) + self._all_to_all_seconds(work)
        forward = one_pass + waits + sum(map(self._frozen_gather_seconds, part.weights))
        backward = 2 * one_pass - products * part.frozen_share + waits + forward * place.is_recomputed
        backward += rows * _SELECTIVE_TRAFFIC * part.cheap * place.is_selective / rates.memory
        # The cores wait for nearly all of each copy. The forward pass also copies the tensor on the card.
        offloaded = rows * part.offloaded * (not place.is_recomputed)
        forward += offloaded * (1 / rates.host_link + 2 / rates.memory)
        backward += offloaded / rates.host_link

        trained = [weight for weight in part.weights if weight.trains and self.sizing.trains]
        by_weight = [self._of_weight(weight) for weight in trained]
        summing, gather, reduce, update = map(math.fsum, zip(_WeightSeconds(), *by_weight))
        if self._reduces_as_it_goes:
            # An all-to-all comes straight after the experts' gradients, and queues behind their reduction.
            queued = sum(seconds.reduce for weight, seconds in zip(trained, by_weight) if "ep" in weight.split)
            backward, reduce = backward + queued, reduce - queued
        if not work.matmul_flops:
            # A lookup's gradient is written as a whole table.
            backward += sum(self._size(weight) * weight.itemsize for weight in trained) / rates.memory
        launching = _LAUNCHES_A_WEIGHT * len(part.weights) * rates.launch_seconds * work.is_block
        return PartSeconds(forward, max(backward + summing, launching - forward), gather, reduce, update)

    def stage(self, parts: Sequence[PartSeconds], places: Sequence[Place]) -> StageSeconds:
        chunks, reducing = [], 0.0
        for _, placed in itertools.groupby(zip(parts, places), lambda pair: pair[1].chunk):
            own = [part for part, _ in placed]
            chunks.append(sum(part.forward + part.backward for part in own))
            if self._reduces_as_it_goes:
                chunks[-1] += _outlasting([(part.backward, part.reduce) for part in reversed(own)])
            else:
                reducing += sum(part.reduce for part in own)
        before = sum(part.gather for part in parts)
        if self.overlap.gathers and not self.overlap.fuses:
            before = _outlasting([(part.forward, part.gather) for part in reversed(parts)])
        return StageSeconds(before, tuple(chunks), reducing + sum(part.update for part in parts))

    def step(self, stages: Sequence[StageSeconds], sent_bytes: float) -> float:
        """Micro-batches take the stages' first chunks at the slowest one's pace, then their second, and so on.

        The bubble is one micro-batch's way through one chunk of each of the other stages.
        """
        layout = self.layout
        sending = 2 * self.rates.transfer_seconds(sent_bytes, layout.ranks > CARDS_A_SERVER) * (layout.pp > 1)
        rounds = [[seconds + sending for seconds in chunks] for chunks in zip(*(stage.chunks for stage in stages))]
        bubble = sum(sum(chunks) - max(chunks) for chunks in rounds) / len(rounds)
        passes = layout.micro_batches * sum(map(max, rounds)) + bubble
        return max(stage.before for stage in stages) + passes + max(stage.after for stage in stages)

    def _size(self, weight: Weight) -> int:
        return math.prod(weight.shape) // weight.pieces(self.layout.mp, self.layout.ep, 1)

    def _of_weight(self, weight: Weight) -> _WeightSeconds:
        layout, rates, size, width = self.layout, self.rates, self._size(weight), weight.itemsize
        stride = weight.pieces(layout.mp, layout.ep, 1)
        copies, shards = layout.stage_ranks // stride, self.sizing.shards(weight, size)
        gather = rates.collective_seconds("AllGather", size * width, shards, stride)
        reduce = rates.collective_seconds("ReduceScatter" if shards > 1 else "AllReduce", size * 4, copies, stride)
        widening = (width + 4) * (width < 4)
        if layout.micro_batches == 1:
            summing = float(widening)
        else:
            summing = widening + 12 / shards if self.sizing.shards_sums else width + 8
        updating = (_UPDATE_BYTES + 2 * weight.state.per_element) / shards
        if layout.micro_batches > 1:
            # The sums are cleared, and the compiler copies a weight that it has no need to gather.
            updating += 4 / (shards if self.sizing.shards_sums else 1) + 2 * width * (shards == 1)
        # One weight's state goes back to the host while the next one's is fetched.
        fetching = (4 * (width < 4) + weight.state.per_element) * weight.state.is_offloaded / shards / rates.host_link
        return _WeightSeconds(
            size * summing / rates.memory, gather, reduce, size * (updating / rates.memory + fetching)
        )

    def _frozen_gather_seconds(self, weight: Weight) -> float:
        """Its layer waits for this in each forward pass."""
        if (shards := self.sizing.frozen_shards(weight)) == 1:
            return 0.0
        size = self._size(weight) * weight.itemsize
        return self.rates.collective_seconds("AllGather", size, shards, self.layout.stage_ranks // shards)

    def _tensor_seconds(self, part: Part, work: Work) -> float:
        """Return how long one pass waits for the collectives of tensor parallelism."""
        layout = self.layout
        if layout.mp == 1 or not any("mp" in weight.split for weight in part.weights):
            return 0.0
        hidden = work.hidden_bytes * layout.micro_rows / layout.cp
        each = self.rates.collective_seconds("AllGather", hidden, layout.mp)
        # Experts on ranks of their own take their tokens by all-to-all instead.
        count = work.tensor_collectives - 2 * (layout.ep > 1 and work.routed_bytes > 0)
        fused = (
            sorted(self._fusable_products(part, hidden))[-count:] if self.overlap.fuses and work.matmul_flops else []
        )
        return count * each - sum(min(each, product) * (1 - 1 / layout.mp) for product in fused)

    def _fusable_products(self, part: Part, hidden_bytes: float) -> Iterator[float]:
        """Yield the seconds of each split matrix's product. A 16-bit value has a byte for each of its two FLOPs."""
        for weight in part.weights:
            if len(weight.shape) == 2 and "mp" in weight.split:
                width = weight.shape[weight.split.index("mp")] / self.layout.mp
                yield hidden_bytes * width / (self.rates.peak_flops * self.rates.matmul_efficiency)

    def _all_to_all_seconds(self, work: Work) -> float:
        layout, seconds = self.layout, self.rates.collective_seconds
        share = layout.micro_rows / (layout.mp * layout.cp)
        of_context = seconds("AlltoAll", work.head_bytes * share, layout.cp, layout.mp)
        return of_context + 2 * seconds("AlltoAll", work.routed_bytes * share, layout.ep)


def _outlasting(steps: Sequence[tuple[float, float]]) -> float:
    """Return by how long a stream of collectives outlasts the cores, if each follows its own step's computation.

    Gathers, each of which comes before its computation, are the same problem with time reversed.
    """
    computed = sent = 0.0
    for computing, sending in steps:
        # A part has several weights, and the first gradient is ready about half way through it.
        sent = max(max(sent, computed + computing / 2) + sending, computed + computing)
        computed += computing
    return sent - computed
