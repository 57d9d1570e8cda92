"""What is known of an Ascend card without opening one."""

import os
import re
from dataclasses import dataclass

from mindtrain import registry
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.parallel.layout import CARDS_A_SERVER, Layout

CARDS_VARIABLE = "MINDTRAIN_CARDS"
"""Where a process finds the server of its virtual card."""
CHIP_VARIABLE = "MINDTRAIN_CARD_CHIP"
CHIP_FAMILIES = {
    "ascend910": r"(Ascend)?910(A|B|ProA|ProB|PremiumA)?",
    "ascend910b": r"(Ascend)?910B\d[\w-]*",
    "ascend910_93": r"(Ascend)?910_93\d\d",
}

_RUNTIME_MIB = 512
"""An allowance for CANN's streams, events and loaded kernels. No page of CANN's gives a figure."""
_HCCL_BUFFER_MIB = 200
"""The default of HCCL_BUFFSIZE. A group has one such buffer for sending, and one for receiving."""
_DEFAULT_POOL_SHARE = 15 / 16
"""What MindSpore takes of the free memory when it is given no cap."""


def on_virtual_cards() -> bool:
    return CARDS_VARIABLE in os.environ


def chip_family(chip: str) -> str:
    """Return MindSpore's name for a chip's family. Plain "Ascend910B" is a first-generation card; B1 to B4 are not."""
    for family, pattern in CHIP_FAMILIES.items():
        if re.fullmatch(pattern, chip, re.IGNORECASE):
            return family
    raise InputError(f"--chip: unknown chip '{chip}'. Give a name such as Ascend910B1, Ascend910_9391 or Ascend910A.")


def full_chip_name(chip: str) -> str:
    """Return the name as CANN spells it, for one in any case, with or without its "Ascend"."""
    chip_family(chip)
    model = chip.upper().removeprefix("ASCEND").removeprefix("910") or "A"
    return "Ascend910" + re.sub("PRO|PREMIUM", lambda word: word[0].capitalize(), model)


def free_mib(chip: str) -> int:
    """Return about what a process finds free on a card: the size in CANN's platform files, less the driver's part."""
    if chip_family(chip) == "ascend910":
        return 32 * 1024 - 512
    return (32 if full_chip_name(chip) in ("Ascend910B4", "Ascend910_9362") else 64) * 1024 - 3072


def communication_groups(layout: Layout, weight_shards: int = -1) -> int:
    """Return how many groups a rank may belong to. `weight_shards` is `optimizer_weight_shard_size`."""
    # A group is its size and the distance between its ranks.
    of_layers = {(layout.mp, 1), (layout.cp, layout.mp), (layout.cp * layout.mp, 1), (layout.ep, 1)}
    of_copies = {(layout.stage_ranks // pieces, pieces) for pieces in (1, layout.mp, layout.ep)}
    if layout.sharded_optimizer and weight_shards > 0:
        # The copies are divided into those that share a weight's shards, and those that hold the same shard.
        for size, stride in [group for group in of_copies if group[0] > weight_shards]:
            of_copies |= {(weight_shards, stride), (size // weight_shards, stride * weight_shards)}
    # The compiler makes its own groups for the copies, even where a layer has one of the same ranks.
    partial = sum(1 < size < layout.ranks for size, _ in (*of_layers, *of_copies))
    # A stage has a group with each neighbour, and the two ends have one to add up the gradients of a tied table.
    return (layout.ranks > 1) + partial + min(layout.pp - 1, 2) + (layout.loss_stage > 0)


@dataclass(frozen=True)
class CardMemory:
    """What a job may use of one card."""

    chip: str
    asked_mib: float | None
    """The recipe's max_device_memory."""
    groups: int
    buffers_mib: int

    @classmethod
    def of(cls, recipe: Recipe, chip: str, layout: Layout) -> "CardMemory":
        groups = communication_groups(layout, recipe.parallel.parallel_optimizer_config.optimizer_weight_shard_size)
        if recipe.trains and layout.partitioned and _works_in_teams(recipe.optimizer.type):
            # It shares its work within teams, and sums across them. One machine's cards are a single team.
            groups += 2 * (layout.ranks > CARDS_A_SERVER or layout.pp > 1)
        size = os.environ.get("HCCL_BUFFSIZE", "")
        buffers = 2 * groups * (int(size) if size.isdecimal() else _HCCL_BUFFER_MIB)
        card = cls(full_chip_name(chip), recipe.context.memory_cap_mib, groups, buffers)
        if card.room_mib <= 0:
            raise InputError(f"HCCL_BUFFSIZE: at {size} MB, the buffers of {groups} group(s) fill an {card.chip}.")
        return card

    @property
    def room_mib(self) -> int:
        return free_mib(self.chip) - _RUNTIME_MIB - self.buffers_mib

    @property
    def _pool_mib(self) -> float:
        return self.asked_mib or int(free_mib(self.chip) * _DEFAULT_POOL_SHARE)

    @property
    def lowers_the_cap(self) -> bool:
        return self.room_mib < self._pool_mib

    @property
    def cap_mib(self) -> float:
        return min(self._pool_mib, self.room_mib)

    @property
    def reason(self) -> str:
        if not self.lowers_the_cap:
            return "max_device_memory" if self.asked_mib else "MindSpore's share when max_device_memory is not set"
        buffers = f" and {self.buffers_mib:,} for {self.groups} communication group(s)" if self.groups else ""
        return f"{free_mib(self.chip):,} free, less {_RUNTIME_MIB} for the runtime{buffers}"

    def as_report(self) -> dict[str, object]:
        return {"chip": self.chip, "memory_cap_mib": self.cap_mib, "memory_cap_reason": self.reason}


def _works_in_teams(optimizer: str) -> bool:
    return getattr(registry.registered("optimizer").get(optimizer), "works_in_teams", False)
