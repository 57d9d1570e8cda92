"""`mindtrain run`, which is also what run.py does under msrun."""

import argparse
import logging
import os
import sys

from mindtrain.cli.arguments import refuse_stray_word
from mindtrain.cli.common import add_recipe_arguments, log_to, own_log_handlers, read_recipe
from mindtrain.cli.virtual import add_card_arguments, again_on_cards, needs_cards, refuse_cpu
from mindtrain.parallel.cards import on_virtual_cards
from mindtrain.parallel.layout import launched_ranks

_LOG_FORMAT = "%(asctime)s - %(name)s[%(filename)s:%(lineno)d] - %(levelname)s - %(message)s"


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_recipe_arguments(parser)
    add_card_arguments(parser)
    options, overrides = parser.parse_known_args(words)
    refuse_stray_word(overrides, words)
    recipe, ranks = read_recipe(options, overrides), launched_ranks() or 1
    refuse_cpu(options, overrides)
    if needs_cards(options):
        return again_on_cards(["run", *words], options, ranks)

    from mindtrain.cli.virtual_job import for_virtual_cards
    from mindtrain.generation.predict import predict
    from mindtrain.runner import run, schedule

    with own_log_handlers():
        log_to(logging.StreamHandler(sys.stdout), _LOG_FORMAT)
        if on_virtual_cards():
            recipe = for_virtual_cards(recipe, ranks)
        if os.environ.get("MS_ROLE") == "MS_SCHED":
            schedule(recipe)
        else:
            run(recipe, predict if recipe.predicts else None)
    return 0
