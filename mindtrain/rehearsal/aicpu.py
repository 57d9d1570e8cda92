"""Which operators of CANN's older interface run on AICPU, the card's slow general-purpose processor.

CANN chooses the processor as it compiles each operator, and a dry run never gets that far. These are the ones that
have no other kernel, so a dtype that the AI cores lack can still send others there.
"""

from collections.abc import Iterable

from mindtrain import internals
from mindtrain.parallel.cards import chip_family

_ON_THE_CORES_OF_A_910A_ONLY = {"TensorScatterElements"}
"""MindSpore calls ScatterElements for it. The later chips' cores have only ScatterElementsV2."""


def aicpu_operators(older_operators: Iterable[str], chip: str) -> list[str]:
    of_cann = set() if chip_family(chip) == "ascend910" else _ON_THE_CORES_OF_A_910A_ONLY
    return sorted((internals.own_aicpu_operators() | of_cann).intersection(older_operators))
