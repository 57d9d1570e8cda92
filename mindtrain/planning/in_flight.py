"""How many micro-batches a pipeline stage has been through forward and not yet backward, under each schedule."""

import functools
from typing import NamedTuple

from mindtrain.config.parallelism import GPIPE, ZERO_BUBBLE_V
from mindtrain.parallel.layout import Layout


class Moment(NamedTuple):
    """The start of one chunk's backward pass."""

    chunk: int
    in_flight: tuple[int, ...]
    """The micro-batches whose activations each of the stage's chunks keeps, this one included."""


def fullest_moments(layout: Layout, stage: int) -> frozenset[Moment]:
    """Return the moments at which a stage's memory may peak. Which is the worst depends on the chunks' sizes."""
    stages, chunks = layout.pp, layout.pp_chunks
    if layout.pp_schedule == GPIPE:
        return frozenset({Moment(chunks - 1, (layout.micro_batches,) * chunks)})
    if layout.pp_schedule == ZERO_BUBBLE_V:
        # Every stage keeps the same number in all, and the earlier it is, the more of them are in its first chunk.
        return frozenset({Moment(1, (2 * stages - stage - 1, stage + 1)), Moment(0, (2 * stages - stage, stage))})
    return _alternating(stages, chunks, layout.micro_batches, stage)


@functools.cache
def _alternating(stages: int, chunks: int, micro_batches: int, stage: int) -> frozenset[Moment]:
    """Follow the one-forward-one-backward schedule, in which a round of micro-batches takes each chunk in turn.

    A round has one micro-batch for each stage, and the first also has those that are left over.
    """
    whole_rounds, left_over = divmod(micro_batches, stages)
    # From the third round on, nothing new happens.
    rounds = [stages + left_over, *[stages] * min(whole_rounds - 1, 3)] if whole_rounds else [left_over]
    forward = [chunk for size in rounds for chunk in range(chunks) for _ in range(size)]
    # With several chunks, MindSpore runs two further ahead for each later stage, and not one.
    warm_up = min(rounds[0] * (chunks - 1) + (stages - stage - 1) * min(chunks, 2), len(forward))
    in_flight, moments = [forward[:warm_up].count(chunk) for chunk in range(chunks)], set()
    for index, mirrored in enumerate(forward):
        if warm_up + index < len(forward):
            in_flight[forward[warm_up + index]] += 1
        backward = chunks - 1 - mirrored
        moments.add(Moment(backward, tuple(in_flight)))
        in_flight[backward] -= 1
        if warm_up + index + 1 >= len(forward) and backward == 0:
            break  # The pipeline only drains from here.
    return frozenset(moments)
