"""What is known of an Ascend card without opening one."""

import os
import re

from mindtrain.kernels.choice import chip_family

CARDS_VARIABLE = "MINDTRAIN_CARDS"
"""Where a process finds the server of its virtual card."""
CHIP_VARIABLE = "MINDTRAIN_CARD_CHIP"


def on_virtual_cards() -> bool:
    return CARDS_VARIABLE in os.environ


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
