"""What `mindtrain launch` runs before msrun: all that a worker does before it touches a device, once for the node."""

import argparse
import logging
import sys

from mindtrain.cli.common import add_recipe_arguments, log_to, read_recipe
from mindtrain.errors import MindtrainError
from mindtrain.heartbeat import beating, phase
from mindtrain.parallel.cards import on_virtual_cards


def main() -> int:
    parser = argparse.ArgumentParser("mindtrain launch", allow_abbrev=False)
    add_recipe_arguments(parser)
    workers, *words = sys.argv[1:]
    log_to(logging.StreamHandler(sys.stdout), "check: %(message)s")
    logging.getLogger("mindtrain").propagate = False
    try:
        with beating("The check"), phase("checking the recipe"):
            recipe = read_recipe(*parser.parse_known_args(words))

            from mindtrain.cli.virtual_job import for_virtual_cards
            from mindtrain.runner import prepare

            prepare(for_virtual_cards(recipe, int(workers)) if on_virtual_cards() else recipe, int(workers))
    except MindtrainError as error:
        print(*(f"error: {problem}" for problem in error.problems), sep="\n", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
