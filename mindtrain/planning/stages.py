"""For one layout: how many layers each pipeline stage gets, and how many of them it recomputes."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindtrain.config.sections import OptimizerSharding, Recompute
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.pipeline import PipelinePlan
from mindtrain.planning.memory import Sizing, StageMemory
from mindtrain.planning.parts import Part, Parts
from mindtrain.planning.roofline import Machine, Work, part_seconds, update_seconds


@dataclass(frozen=True)
class Profile:
    """The parts of a model that is split over a tensor-parallel group, measured for one row.

    Equal parts are the same object, so that what is worked out for one is looked up for the others.
    """

    parts: Parts
    work: dict[int, Work]
    """The work of each part, keyed by the part's `id`."""


class Stage(NamedTuple):
    layers: int
    recomputed: int
    memory: StageMemory
    seconds: float
    update_seconds: float


@functools.cache
def _recomputed_layers(layers: int, recomputed: int) -> tuple[bool, ...]:
    """Return which layers the pipeline plan picks when a stage recomputes this many of them."""
    plan = PipelinePlan.of(layers, 1, 0, Recompute(recompute=[recomputed]))
    return tuple(place.is_recomputed for place in plan.layers())


class Balancer:
    def __init__(
        self,
        profile: Profile,
        layout: Layout,
        sharding: OptimizerSharding,
        cap_mib: float,
        machine: Machine,
        trains: bool,
    ) -> None:
        self.profile, self.layout, self.cap_mib, self.machine = profile, layout, cap_mib, machine
        self.sizing = Sizing(layout, sharding, trains=trains, rows=layout.micro_rows)
        self.stage = functools.cache(self._stage)
        self._times: dict[tuple[int, bool], tuple[float, float]] = {}

    def _time(self, part: Part, recomputed: bool) -> tuple[float, float]:
        if (key := (id(part), recomputed)) not in self._times:
            shards_sums = self.sizing.sharding.gradient_accumulation_shard
            self._times[key] = (
                part_seconds(part, self.profile.work[id(part)], recomputed, self.layout, self.machine),
                update_seconds([part], self.layout, shards_sums, self.machine),
            )
        return self._times[key]

    def _stage(self, number: int, start: int, count: int) -> Stage:
        """Recompute the fewest layers with which the stage fits, or all of them if it never does."""
        first, layers, last = self.profile.parts
        before, after = first * (number == 0), last * (number == self.layout.pp - 1)
        own = (*before, *layers[start : start + count], *after)

        def flags(recomputed: int) -> list[bool]:
            of_layers = _recomputed_layers(count, recomputed)
            # As in `Network.places`, an encoder's blocks that train are recomputed if the first layer is.
            encoder = [part.is_encoder_block and part.trains and of_layers[0] for part in before]
            return [*encoder, *of_layers, *[False] * len(after)]

        def memory(recomputed: int) -> StageMemory:
            return self.sizing.stage(number, own, flags(recomputed))

        def fits(recomputed: int) -> bool:
            return memory(recomputed).total_mib <= self.cap_mib

        recomputed = 0 if fits(0) else count if not fits(count) else bisect.bisect_left(range(count), True, 1, key=fits)
        times = [self._time(part, flag) for part, flag in zip(own, flags(recomputed))]
        return Stage(count, recomputed, memory(recomputed), *map(sum, zip(*times)))

    def stages(self, counts: Sequence[int]) -> list[Stage]:
        return [self.stage(number, sum(counts[:number]), count) for number, count in enumerate(counts)]

    def _burden(self, stage: Stage) -> tuple[float, float]:
        return max(0, stage.memory.total_mib - self.cap_mib), stage.seconds

    def balanced(self) -> list[Stage]:
        """From an even split, move a layer from the worst stage to the best for as long as that helps the worst."""
        stages = self.stages(
            PipelinePlan.of(len(self.profile.parts.layers), self.layout.pp, 0, Recompute()).stage_sizes
        )
        while True:
            burdens, counts = [self._burden(stage) for stage in stages], [stage.layers for stage in stages]
            worst = burdens.index(max(burdens))
            # Of equally quick stages, a later one has fewer micro-batches in flight.
            best = min(reversed(range(len(stages))), key=burdens.__getitem__)
            if worst == best or counts[worst] == 1:
                return stages
            counts[worst], counts[best] = counts[worst] - 1, counts[best] + 1
            if self._burden(self.stage(best, sum(counts[:best]), counts[best])) >= burdens[worst]:
                return stages
            moved = self.stages(counts)
            if sorted(map(self._burden, moved), reverse=True) >= sorted(burdens, reverse=True):
                return stages
            stages = moved
