"""What the hardware offers, and a record of each place where a fused kernel was passed over."""

import logging
import os
import re
from dataclasses import dataclass, field

from mindtrain.parallel.cards import CHIP_FAMILIES

logger = logging.getLogger(__name__)

DEFAULT_CHIP = "Ascend910B1"


@dataclass
class KernelChoice:
    chip: str | None = None
    """The Ascend chip's name, or None on a CPU."""
    flash_attention: bool = True
    verifies: bool = False
    """Whether the graph is for `verify`: all in float32, with the fused kernels whatever their dtype limits."""
    assumes_balance: bool = False
    """Whether expert ranks send each other equal shares. The dry run needs that, as it refuses sizes that vary."""
    packs_weights: bool = False
    """Whether a layer may hold several weights as one. That is faster, but an optimiser then sees them as one too."""
    is_quiet: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def first_generation(self) -> bool:
        """Whether this is an original 910, which has neither the fused kernels nor bfloat16."""
        # A card reports its family, and "ascend910b" is the second generation's.
        return self.chip != "ascend910b" and bool(
            re.fullmatch(CHIP_FAMILIES["ascend910"], self.chip or "", re.IGNORECASE)
        )

    @property
    def saturates(self) -> bool:
        """Whether an overflow gives the largest number and raises a flag. MindSpore can ask that of a 910B too."""
        is_asked_for = os.environ.get("MS_ASCEND_CHECK_OVERFLOW_MODE") == "SATURATION_MODE"
        return self.first_generation or (self.chip is not None and is_asked_for)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            logger.log(logging.DEBUG if self.is_quiet else logging.INFO, message)

    def fuses(self, kernel: str, limits: dict[str, bool] | None = None) -> bool:
        """Say whether to use a fused kernel. `limits` maps each reason not to use it to whether it applies."""
        if self.chip is None:
            return False
        if self.first_generation:
            self.note("First-generation 910 cards have no fused kernels; the portable forms are used.")
            return False
        reasons = [reason for reason, applies in (limits or {}).items() if applies]
        if reasons:
            self.note(f"{kernel} uses its portable form: {'; '.join(reasons)}.")
        return not reasons
