"""An estimate of a step's time, from arithmetic and assumed rates. It ranks layouts; no card has checked it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mindtrain.parallel.layout import CARDS_A_SERVER, Layout
from mindtrain.planning.parts import Part

_UPDATE_BYTES = 24
"""What an update reads and writes for each element of a weight, apart from the optimiser's state."""


@dataclass(frozen=True)
class Machine:
    """Rates for one card, in operations or bytes a second."""

    flops: float
    matmul_efficiency: float = 0.65
    memory: float = 1.2e12
    within_server: float = 100e9
    between_servers: float = 20e9
    launch_seconds: float = 1e-3
    """To launch one layer's operators, forward and backward. It hides behind the card's work when that is longer."""

    def ring_seconds(self, size: float, ranks: int, span: int) -> float:
        """For an all-gather or a reduce-scatter of `size` bytes, by ranks that lie within `span` consecutive ones."""
        return size * (ranks - 1) / ranks / (self.within_server if span <= CARDS_A_SERVER else self.between_servers)


@dataclass(frozen=True)
class Work:
    """What one row costs a part that is not split."""

    flops: float
    hidden_bytes: float
    """The size of its input."""
    routed_bytes: float
    """The size of the tokens that it hands to experts."""


def part_seconds(part: Part, work: Work, recomputed: bool, layout: Layout, machine: Machine) -> float:
    """Return the forward and backward time of one micro-batch. `part` is for one row."""
    rows, passes = layout.micro_rows, 3 + recomputed
    arithmetic = rows * work.flops / 3 * passes / layout.mp / (machine.flops * machine.matmul_efficiency)
    weights = sum(math.prod(w.shape) * w.itemsize / w.pieces(layout.mp, layout.ep, 1) for w in part.weights)
    # Matmuls are bound by arithmetic or by reading weights; other operators write and read every kept byte.
    on_card = max(arithmetic, passes * weights / machine.memory * (work.flops > 0))
    on_card += 2 * passes * rows * part.kept / machine.memory
    communicating_passes = 2 + recomputed
    traffic = machine.ring_seconds(4 * communicating_passes * rows * work.hidden_bytes, layout.mp, layout.mp)
    traffic += machine.ring_seconds(
        2 * communicating_passes * rows * work.routed_bytes / layout.mp, layout.ep, layout.ep
    )
    return max(on_card + traffic, machine.launch_seconds * (work.hidden_bytes > 0))


def update_seconds(parts: Sequence[Part], layout: Layout, shards_sums: bool, machine: Machine) -> float:
    """Return the time to sum a stage's gradients over their copies, and to update its weights."""
    seconds = 0.0
    for weight in (weight for part in parts for weight in part.weights if weight.trains):
        pieces = weight.pieces(layout.mp, layout.ep, 1)
        size, copies = math.prod(weight.shape) / pieces, layout.stage_ranks // pieces
        gradient = 4 if layout.micro_batches > 1 else weight.itemsize
        reductions = layout.micro_batches if shards_sums else 1
        sent = reductions * gradient + (weight.itemsize if layout.sharded_optimizer else gradient)
        seconds += machine.ring_seconds(size * sent, copies, layout.stage_ranks)
        # The update reads and writes its state once.
        moved = _UPDATE_BYTES + 2 * weight.state.per_element
        seconds += moved * size / (copies if layout.sharded_optimizer else 1) / machine.memory
        seconds += 10 * size * layout.micro_batches * (layout.micro_batches > 1) / machine.memory
    return seconds


def step_seconds(
    stages: Sequence[float], updates: Sequence[float], sent_bytes: float, layout: Layout, machine: Machine
) -> float:
    """One micro-batch passes through every stage, and the others follow at the slowest one's pace."""
    link = machine.within_server if layout.ranks <= CARDS_A_SERVER else machine.between_servers
    paced = [seconds + 2 * sent_bytes / link * (layout.pp > 1) for seconds in stages]
    return sum(paced) + (layout.micro_batches - 1) * max(paced) + max(updates)
