"""python -m mindtrain.rehearsal.card [OPTION ...] COMMAND ...: run any program on virtual cards."""

import argparse
import sys
from pathlib import Path

from mindtrain.errors import MindtrainError
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.rehearsal.card.host import Cards, run_on_cards

parser = argparse.ArgumentParser("python -m mindtrain.rehearsal.card", description="Run a program on virtual cards.")
parser.add_argument("--chip", default=DEFAULT_CHIP, help="default: %(default)s")
parser.add_argument("--count", type=int, default=1, help="how many cards, if more than 8")
parser.add_argument("--order", type=int, metavar="SEED", help="let streams drift as far apart as their events allow")
parser.add_argument("--trace", type=Path, metavar="FILE", help="write a line here for every task")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
try:
    cards = Cards(options.chip, options.count, options.order, options.trace)
    sys.exit(run_on_cards([options.program, *options.arguments], cards))
except MindtrainError as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)
