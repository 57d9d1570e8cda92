"""The pipeline plan: which stage holds each of a model's layers, and which of those layers are recomputed.

The layers are cut into chunks. A plain pipeline has one chunk a stage, and an interleaved one has several.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindspore import Tensor

from mindtrain.config.parallelism import ONE_F_ONE_B, ZERO_BUBBLE_V, LayerCounts, Recompute
from mindtrain.errors import InputError

Offset = int | list[int] | list[list[int]]
Table = list[list[int]]
"""A number for each chunk, as recipes write it: a row for the stages' first chunks, then one for their second."""


@dataclass(frozen=True)
class Place:
    """Where the plan puts one cell."""

    stage: int
    chunk: int = 0
    """Which of its stage's chunks it is in."""
    is_recomputed: bool = False
    is_selective: bool = False


class Chunk(NamedTuple):
    stage: int
    number: int
    """Which of its stage's chunks it is."""
    layers: int
    recomputed: int
    """How many of its layers, from the first, are computed again in the backward pass."""
    selective: int
    """How many of them compute again only what is cheap, unless they are recomputed whole."""


@dataclass(frozen=True)
class PipelinePlan:
    """What comes before the layers is in the first chunk, and what comes after them is in the last."""

    chunks: tuple[Chunk, ...]
    """In the order in which a micro-batch passes through them."""

    @classmethod
    def of(
        cls,
        layers: int,
        stages: int,
        offset: Offset,
        recompute: Recompute,
        chunks: int = 1,
        schedule: str = ONE_F_ONE_B,
    ) -> "PipelinePlan":
        route = _route(stages, chunks, schedule)
        sizes = _layers_per_chunk(layers, stages, route, offset)
        whole = _layers_chosen(recompute.recompute, sizes, "recompute")
        selective = _layers_chosen(recompute.select_recompute, sizes, "select_recompute")
        tables = sizes, whole, selective
        return cls(tuple(Chunk(stage, row, *(table[row][stage] for table in tables)) for row, stage in route))

    @property
    def stage_sizes(self) -> tuple[int, ...]:
        """How many layers each stage has."""
        stages = sorted({chunk.stage for chunk in self.chunks})
        return tuple(sum(chunk.layers for chunk in self.chunks if chunk.stage == stage) for stage in stages)

    def without_interleaving(self) -> "PipelinePlan":
        """Return a plain pipeline that recomputes nothing, in which each stage has as many layers as here."""
        return PipelinePlan(tuple(Chunk(stage, 0, size, 0, 0) for stage, size in enumerate(self.stage_sizes)))

    def without_last(self, layers: int) -> "PipelinePlan":
        """Return the plan for a model that lacks so many of the last layers."""
        kept = sum(self.stage_sizes) - layers
        starts = itertools.accumulate((chunk.layers for chunk in self.chunks), initial=0)
        sizes = (min(chunk.layers, max(kept - start, 0)) for chunk, start in zip(self.chunks, starts))
        return PipelinePlan(tuple(chunk._replace(layers=size) for chunk, size in zip(self.chunks, sizes)))

    def layers(self) -> list[Place]:
        return [
            Place(chunk.stage, chunk.number, index < chunk.recomputed, chunk.recomputed <= index < chunk.selective)
            for chunk in self.chunks
            for index in range(chunk.layers)
        ]

    def places(self, trained_encoder_blocks: Sequence[bool], after_layers: int) -> list[Place]:
        """Return the place of every cell. `trained_encoder_blocks` has an entry for each cell before the layers.

        An encoder's blocks are recomputed if the first layer is. A frozen one keeps nothing for the backward pass.
        """
        layers, last = self.layers(), self.chunks[-1]
        before = [layers[0] if follows else Place(0) for follows in trained_encoder_blocks]
        return [*before, *layers, *[Place(last.stage, last.number)] * after_layers]


def _route(stages: int, chunks: int, schedule: str) -> list[tuple[int, int]]:
    """Return each chunk's row and stage, in the model's order. A V goes back through the stages for its second row."""
    return [
        (row, stages - 1 - step if row and schedule == ZERO_BUBBLE_V else step)
        for row in range(chunks)
        for step in range(stages)
    ]


def _layers_per_chunk(layers: int, stages: int, route: list[tuple[int, int]], offset: Offset) -> Table:
    """Give each chunk layers // chunks plus its offset. With no offset, spread what is left over."""
    if stages == 1:
        return [[layers]]
    rows = len(route) // stages
    even, spare = divmod(layers, len(route))
    if offset == 0 and not even:
        raise InputError(
            f"parallel_config.pipeline_stage: {layers} layer(s) cannot fill {stages} stages."
            if rows == 1
            else f"model.model_config.pp_interleave_num: {layers} layer(s) cannot fill {rows} chunks on each of "
            f"{stages} stages. Use fewer chunks, or fewer stages."
        )
    if isinstance(offset, int):
        # The last chunk has the output head too, so it is never given a spare layer.
        leading = [even + (offset or index >= len(route) - 1 - spare) for index in range(len(route) - 1)]
        in_order = dict(zip(route, [*leading, layers - sum(leading)]))
        sizes = [[in_order[row, stage] for stage in range(stages)] for row in range(rows)]
    else:
        flat, nested = _flat_and_nested(offset)
        sizes = [[even + change for change in row] for row in nested or [flat] * rows]
    if list(map(len, sizes)) != [stages] * rows or sum(map(sum, sizes)) != layers or min(map(min, sizes)) < 1:
        holders, form = f"{stages} stages", " Several lists need pp_interleave_num." * (len(sizes) > 1)
        if rows > 1:
            holders += f" of {rows} chunks"
            form = f" Write {rows} lists, with a number for each stage, that add up to {spare}."
        raise InputError(
            f"model.model_config.offset: {offset} gives the stages {_shown(sizes)} layers, "
            f"but {holders} must share {layers}, with at least one each.{form}"
        )
    return sizes


def _layers_chosen(setting: LayerCounts, sizes: Table, key: str) -> Table:
    if isinstance(setting, bool):
        return [[size * setting for size in row] for row in sizes]
    totals, nested = _flat_and_nested(setting)
    chosen = nested or [list(row) for row in zip(*map(_dealt, totals, zip(*sizes)))]
    fits = list(map(len, chosen)) == list(map(len, sizes)) and all(
        wanted <= size for rows in zip(chosen, sizes) for wanted, size in zip(*rows)
    )
    if not fits or (totals and totals != list(map(sum, zip(*chosen)))):
        raise InputError(
            f"recompute_config.{key}: {setting} does not fit the stages, which have {_shown(sizes)} layers."
        )
    return chosen


def _dealt(count: int, sizes: Sequence[int]) -> list[int]:
    """Deal a number for a whole stage to its chunks in turn, as far as they have layers."""
    turns = [row for layer in range(max(sizes)) for row, size in enumerate(sizes) if layer < size]
    return [turns[:count].count(row) for row in range(len(sizes))]


def _flat_and_nested(setting: list[int] | Table) -> tuple[list[int], Table]:
    """Return a list as the one of these that it is. The other is empty."""
    return [item for item in setting if isinstance(item, int)], [item for item in setting if isinstance(item, list)]


def _shown(sizes: Table) -> list[int] | Table:
    return sizes[0] if len(sizes) == 1 else sizes


def keeping_sends(result: Tensor) -> tuple[Tensor]:
    """Return what a forward-only graph must return in a pipeline: its result in a tuple.

    Before the last stage, the result is a constant that waits for the stage's Sends. Where that is a bare tensor,
    MindSpore's back end keeps only the first Send of the last micro-batch. It leaves a tuple's Sends alone.
    """
    return (result,)
