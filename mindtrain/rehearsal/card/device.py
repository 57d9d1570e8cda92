"""The state of a virtual card that its kernels can use, such as its memory and its overflow flag."""

from dataclasses import dataclass, field

import numpy as np

from mindtrain.parallel.cards import chip_family


class CardError(Exception):
    """A real card would refuse this work, or the virtual one cannot do it."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise CardError(f"it requires that {rule}")


@dataclass
class Device:
    chip: str
    memory: np.ndarray
    """Bytes, of which the first has the address `base` in the rank's process."""
    base: int
    saturation_is_requested: bool = False
    has_overflowed: bool = False
    """The flag that saturating arithmetic raises. It stays up until a kernel clears it."""
    fused_groups: set[str] = field(default_factory=set)
    """The groups in which it has run a product that is fused with a collective."""

    @property
    def is_first_generation(self) -> bool:
        return chip_family(self.chip) == "ascend910"

    @property
    def saturates(self) -> bool:
        """Whether arithmetic stores the largest number for an infinity, and 0 for a NaN."""
        return self.is_first_generation or self.saturation_is_requested

    def span(self, address: int, size: int) -> np.ndarray:
        """Return a writable view of `size` bytes."""
        start = address - self.base
        require(not size or 0 <= start <= len(self.memory) - size, f"{size} bytes at {address:#x} are on the card")
        return self.memory[start : start + size]
