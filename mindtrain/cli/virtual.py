"""The options with which `run` and `launch` use virtual cards."""

import argparse
import os
import sys

from mindtrain.config.overrides import parse_overrides
from mindtrain.errors import InputError
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.parallel.cards import chip_family, on_virtual_cards


def add_order_argument(parser: argparse.ArgumentParser) -> argparse.Action:
    return parser.add_argument(
        "--order", type=int, metavar="SEED", help="let the virtual cards' streams drift as far apart as events allow"
    )


def add_card_arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [
        parser.add_argument("--virtual", action="store_true", help="run the Ascend job on virtual cards, with no NPU"),
        parser.add_argument("--chip", help=f"the virtual cards' chip, as npu-smi names it (default: {DEFAULT_CHIP})"),
        add_order_argument(parser),
    ]


def needs_cards(options: argparse.Namespace) -> bool:
    """Say whether this command asks for virtual cards, and is not yet running on them."""
    for name in ("chip", "order"):
        if getattr(options, name) is not None and not options.virtual:
            raise InputError(f"--{name}: it describes virtual cards. Add --virtual, or leave it out.")
    chip_family(options.chip or DEFAULT_CHIP)  # Under msrun, a worker would wait for cards that never start.
    return options.virtual and not on_virtual_cards()


def refuse_cpu(options: argparse.Namespace, overrides: list[str]) -> None:
    """--virtual overrides a recipe's `device_target`. One on the command line contradicts it, and is refused."""
    if options.virtual and str(parse_overrides(overrides).get("context.device_target")).upper() == "CPU":
        raise InputError("--virtual: the cards are Ascend ones, but --device_target is CPU. Leave one of the two out.")


def again_on_cards(words: list[str], options: argparse.Namespace, count: int) -> int:
    """Run a `mindtrain` command afresh, because CANN's libraries must be in place before Python starts."""
    from mindtrain.rehearsal.card.host import Cards, environment_of_schedulers_cards, run_on_cards

    command = [sys.executable, "-m", "mindtrain", *words]
    if os.environ.get("MS_ROLE") == "MS_WORKER":
        os.execve(sys.executable, command, environment_of_schedulers_cards())
    return run_on_cards(command, Cards(options.chip or DEFAULT_CHIP, count, options.order))
