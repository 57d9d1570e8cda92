"""What offloading takes off a card, and what it then asks of the host."""

import operator
from collections.abc import Iterator, Sequence

from mindspore import nn

from mindtrain.config.offload import offload_keys
from mindtrain.config.sections import Recipe
from mindtrain.kernels.stash import is_offloaded
from mindtrain.layers.base import stated
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.pipeline import Place
from mindtrain.planning.host import host_memory_mib
from mindtrain.planning.in_flight import fullest_moments

_KERNEL_OUTPUTS = 3


def offloaded_bytes(cell: nn.Cell) -> int:
    """Return how many of a cell's `kept_bytes` go to the host. A layer states those of its kernels and projections."""
    return sum(stated(inner, "kept_bytes") for _, inner in cell.cells_and_names() if is_offloading_layer(inner))


def is_offloading_layer(cell: nn.Cell) -> bool:
    return any(map(is_offloaded, cell.cells()))


def activations_on_host(layout: Layout, stage: int, offloaded: Sequence[int], places: Sequence[Place]) -> int:
    """Return the most that the host holds of a stage's activations, given what each part offloads of a micro-batch."""
    by_chunk = [0] * layout.pp_chunks
    for size, place in zip(offloaded, places):
        by_chunk[place.chunk] += size * layout.micro_interleave * (not place.is_recomputed)
    return max(sum(map(operator.mul, moment.in_flight, by_chunk)) for moment in fullest_moments(layout, stage))


def in_offloaded_update(weights: Sequence[tuple[float, float]]) -> float:
    """Return the update's peak above the state, given the bytes of each weight's gradient and fetched tensors.

    Every gradient is scaled first. The weights then take turns from the smallest up, and each frees its gradient. What
    was fetched for one is still on its way back during the next one's turn.
    """
    waiting = sum(gradient for gradient, _ in weights)
    peak, returning = waiting + max(weights)[0], 0.0
    for gradient, fetched in sorted(weights):
        peak = max(peak, waiting + _KERNEL_OUTPUTS * gradient + fetched + returning)
        waiting, returning = waiting - gradient, fetched
    return peak


def host_problems(recipe: Recipe, mib_a_card: int, cards: int) -> Iterator[str]:
    """For the machine that is about to run the job. Offloaded memory is pinned, so swap space cannot make up for it."""
    if mib_a_card * cards > (present := host_memory_mib()):
        yield (
            f"{' and '.join(offload_keys(recipe))}: the host would keep an estimated {mib_a_card:,} MiB for each of "
            f"{cards} card(s), and this machine has {present:,}. Offload less, or use more machines."
        )
