"""`mindtrain run`, which is also what run.py does under msrun."""

import argparse
import contextlib
import logging
import os
import sys
from pathlib import Path

from mindtrain.cli.arguments import refuse_stray_word
from mindtrain.cli.closing import with_closing_lines
from mindtrain.cli.common import add_recipe_arguments, log_to, own_log_handlers, read_recipe, shows_bar
from mindtrain.cli.virtual import add_card_arguments, again_on_cards, needs_cards, refuse_cpu
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.console.capture import captured
from mindtrain.console.telling import telling
from mindtrain.parallel.cards import on_virtual_cards
from mindtrain.parallel.layout import launched_ranks
from mindtrain.progress import has_launcher

_LOG_FILE = "run.log"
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

    local = with_overrides(recipe, {"output_dir": recipe.train_url}) if recipe.local_train_url else recipe
    role, is_alone = os.environ.get("MS_ROLE"), ranks == 1 and not has_launcher()
    log = local.output_path / _LOG_FILE if is_alone and not role and shows_bar(recipe) else None
    if has_launcher() or role == "MS_SCHED" or os.environ.get("RANK_ID", "0") != "0":
        return _work(recipe, ranks, log)
    return with_closing_lines(lambda: _work(recipe, ranks, log), local, None if role else ["run", *words], log)


def _work(recipe: Recipe, ranks: int, log: Path | None) -> int:
    with captured(log) if log else contextlib.nullcontext():
        from mindtrain.cli.virtual_job import for_virtual_cards
        from mindtrain.generation.predict import predict
        from mindtrain.runner import run, schedule

        with own_log_handlers():
            log_to(logging.StreamHandler(sys.stdout), _LOG_FORMAT)
            with telling():
                if on_virtual_cards():
                    recipe = for_virtual_cards(recipe, ranks)
                if os.environ.get("MS_ROLE") == "MS_SCHED":
                    schedule(recipe)
                else:
                    run(recipe, predict if recipe.predicts else None)
    return 0
