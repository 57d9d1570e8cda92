"""For one layout: how many layers each chunk of the pipeline gets, and how many of them it recomputes."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindtrain.config.parallelism import Recompute
from mindtrain.parallel.pipeline import Chunk, PipelinePlan, Place
from mindtrain.planning.memory import StageMemory
from mindtrain.planning.parts import Part, Parts
from mindtrain.planning.roofline import PartSeconds, Roofline, StageSeconds
from mindtrain.planning.work import Work


@dataclass(frozen=True)
class Profile:
    """The parts of a model that is split over tensor and context groups, measured for one row.

    Equal parts are the same object, so that what is worked out for one is looked up for the others.
    """

    parts: Parts
    work: dict[int, Work]
    """The work of each part, keyed by the part's `id`."""

    @functools.cached_property
    def distinct(self) -> list[tuple[Part, int]]:
        """Each different part, with how many of it the model has."""
        parts = list(itertools.chain(*self.parts))
        by_id = {id(part): part for part in parts}
        return [(by_id[key], count) for key, count in Counter(map(id, parts)).items()]


class Stage(NamedTuple):
    chunks: tuple[Chunk, ...]
    memory: StageMemory
    seconds: StageSeconds

    @property
    def layers(self) -> int:
        return sum(chunk.layers for chunk in self.chunks)

    @property
    def recomputed(self) -> int:
        return sum(chunk.recomputed for chunk in self.chunks)

    @property
    def selective(self) -> int:
        """How many layers recompute only what is cheap."""
        return sum(max(chunk.selective - chunk.recomputed, 0) for chunk in self.chunks)


def _chunks(stage: int, sizes: Sequence[int], recomputed: int, selective: int) -> tuple[Chunk, ...]:
    """Recompute in the earliest chunks first, as they have the most micro-batches in flight."""
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(
        Chunk(stage, number, size, *(min(max(count - start, 0), size) for count in (recomputed, selective)))
        for number, (start, size) in enumerate(zip(starts, sizes))
    )


@functools.lru_cache(maxsize=4096)
def _places(encoder_blocks: tuple[bool, ...], chunks: tuple[Chunk, ...], after_layers: int) -> list[Place]:
    return PipelinePlan(chunks).places(encoder_blocks, after_layers)


class Balancer:
    """Its `counts` are the layers of each chunk, in the model's order, so chunk i is on stage i mod pp."""

    def __init__(self, profile: Profile, roofline: Roofline, cap_mib: float) -> None:
        self.profile, self.roofline, self.cap_mib = profile, roofline, cap_mib
        self.layout, self.sizing = roofline.layout, roofline.sizing
        self._times: dict[tuple[int, bool, bool], PartSeconds] = {}
        self._stages: dict[tuple[int, ...], Stage] = {}

    def _time(self, part: Part, place: Place) -> PartSeconds:
        if (key := (id(part), place.is_recomputed, place.is_selective)) not in self._times:
            self._times[key] = self.roofline.part(part, self.profile.work[id(part)], place)
        return self._times[key]

    def state_fits(self) -> bool:
        state = sum(self.sizing.state_bytes(part) * count for part, count in self.profile.distinct)
        return state <= self.cap_mib * 2**20 * self.layout.pp

    def least_seconds(self) -> float:
        """Return a time that no balance beats: that of equal stages, which recompute nothing and hide all they can."""
        layout, passes, reducing, updating = self.layout, 0.0, 0.0, 0.0
        for part, count in self.profile.distinct:
            seconds = self._time(part, Place(0))
            passes += count * (seconds.forward + seconds.backward)
            reducing, updating = reducing + count * seconds.reduce, updating + count * seconds.update
        if self.sizing.shards_sums or layout.micro_batches == 1:
            passes, reducing = max(passes, reducing), 0.0
        turns = layout.micro_batches + (layout.pp - 1) / layout.pp_chunks
        return (turns * passes + reducing + updating) / layout.pp

    def _stage(self, number: int, layers: Sequence[Part], sizes: Sequence[int]) -> Stage:
        """Recompute the least with which the stage fits, or everything if it never does.

        Selective recomputation costs far less for each byte that it saves, so every layer has it before any has more.
        """
        before = self.profile.parts.first * (number == 0)
        after = self.profile.parts.last * (number == self.layout.pp - 1)
        own, count = (*before, *layers, *after), len(layers)
        encoder_blocks = tuple(part.is_encoder_block and part.trains for part in before)
        selective = count if any(part.cheap for part in layers) else 0

        def chunks(level: int) -> tuple[Chunk, ...]:
            whole = max(level - selective, 0)
            return _chunks(number, sizes, whole, min(level, selective) * (whole < count))

        @functools.cache
        def memory(level: int) -> StageMemory:
            return self.sizing.stage(number, own, _places(encoder_blocks, chunks(level), len(after)))

        def fits(level: int) -> bool:
            return memory(level).total_mib <= self.cap_mib

        most = selective + count
        level = 0 if fits(0) else most if not fits(most) else bisect.bisect_left(range(most), True, 1, key=fits)
        places = _places(encoder_blocks, chunks(level), len(after))
        return Stage(chunks(level), memory(level), self.roofline.stage(list(map(self._time, own, places)), places))

    def stages(self, counts: Sequence[int]) -> list[Stage]:
        ends, pp, found = list(itertools.accumulate(counts)), self.layout.pp, []
        for number in range(pp):
            sizes = counts[number::pp]
            runs = (self.profile.parts.layers[end - size : end] for end, size in zip(ends[number::pp], sizes))
            layers = list(itertools.chain(*runs))
            if (key := (number, *sizes, *map(id, layers))) not in self._stages:
                self._stages[key] = self._stage(number, layers, sizes)
            found.append(self._stages[key])
        return found

    def _burdens(self, stages: Sequence[Stage]) -> list[tuple[float, float]]:
        """Return each chunk's, in the model's order: how overfull its stage is, and its own time."""
        return [
            (max(0, stage.memory.total_mib - self.cap_mib), stage.seconds.chunks[chunk])
            for chunk in range(self.layout.pp_chunks)
            for stage in stages
        ]

    def step_seconds(self, stages: Sequence[Stage]) -> float:
        sent = self.profile.parts.layers[0].boundary * self.layout.micro_rows
        return self.roofline.step([stage.seconds for stage in stages], sent)

    def balanced(self) -> list[Stage]:
        """Return the quickest split that fits. Evening out the passes can cost a stage more in its update."""
        return min(self._splits(), key=lambda stages: (max(self._burdens(stages))[0], self.step_seconds(stages)))

    def _splits(self) -> Iterator[list[Stage]]:
        """From an even split, move a layer from the worst chunk to the best for as long as that helps the worst."""
        layout = self.layout
        even = PipelinePlan.of(len(self.profile.parts.layers), layout.pp, 0, Recompute(), layout.pp_chunks)
        counts = [chunk.layers for chunk in even.chunks]
        stages = self.stages(counts)
        while True:
            yield stages
            burdens = self._burdens(stages)
            worst = burdens.index(max(burdens))
            # Of equally quick chunks, a later one has fewer micro-batches in flight.
            best = min(reversed(range(len(counts))), key=burdens.__getitem__)
            if worst == best or counts[worst] == 1:
                return
            counts[worst], counts[best] = counts[worst] - 1, counts[best] + 1
            moved = self.stages(counts)
            if sorted(self._burdens(moved), reverse=True) >= sorted(burdens, reverse=True):
                return
            stages = moved
