"""Which devices `finetune` writes its recipe for. It never falls back on the CPU beside cards that it cannot open."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from mindtrain import cann
from mindtrain.doctor.driver import find_driver
from mindtrain.errors import InputError
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.parallel.cards import full_chip_name
from mindtrain.parallel.device import ascend_count, known_chip
from mindtrain.parallel.layout import CARDS_A_SERVER


@dataclass(frozen=True)
class Devices:
    target: str
    count: int
    chip: str


def choose_devices(options: argparse.Namespace, typed_target: object) -> Devices:
    asked = options.devices
    if str(typed_target).upper() == "CPU":
        if options.chip:
            raise InputError("--chip: it describes cards, but --device_target is CPU. Leave one of the two out.")
        return Devices("CPU", asked or 1, DEFAULT_CHIP)
    present, own_chip = ascend_count(), known_chip()
    chip = full_chip_name(options.chip or own_chip or DEFAULT_CHIP)
    wants_cards = bool(asked or typed_target or options.chip)
    if options.virtual:
        return Devices("Ascend", asked or 1, chip)
    if options.write_only and wants_cards:
        return Devices("Ascend", asked or present or CARDS_A_SERVER, chip)
    if present:
        if (asked or 0) > present or chip != (own_chip or chip):
            raise InputError(
                f"--{'devices' if (asked or 0) > present else 'chip'}: this machine has {present} "
                f"{own_chip or 'Ascend'} card(s). To write a recipe for others, add --write_only."
            )
        return Devices("Ascend", asked or present, chip)
    if find_driver(Path("/")).has_npu:
        raise InputError(
            f"This machine has Ascend cards, but MindSpore cannot use them. {cann.advice()} "
            "`mindtrain doctor` says more. To train on the CPU all the same, add --device_target CPU."
        )
    if typed_target or options.chip or (asked or 1) > 1:
        raise InputError(
            "This machine has no Ascend NPU. Add --write_only to write the recipe for a machine that has, "
            "--virtual to run a small model on virtual cards, or --device_target CPU for workers on the CPU."
        )
    return Devices("CPU", 1, DEFAULT_CHIP)
