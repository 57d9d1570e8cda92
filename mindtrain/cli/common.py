"""What the commands that take --config share."""

import argparse
import contextlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mindtrain.cli.arguments import positive, refuse, refuse_stray_word
from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.config.overrides import FLAGS, parse_overrides
from mindtrain.config.recipe import FaultyRecipe, load_recipe
from mindtrain.config.sections import Recipe
from mindtrain.console.screen import is_terminal
from mindtrain.errors import MindtrainError

Report = dict[str, Any]


def add_recipe_arguments(parser: argparse.ArgumentParser, needs_config: bool = True) -> None:
    parser.add_argument(
        "--config", required=needs_config, metavar="RECIPE", help="a YAML file, or a shipped recipe's name"
    )
    parser.epilog = (
        "Any key of the recipe can be set as --a.b.c VALUE, list indices included. "
        f"These stand for nested keys: {', '.join(f'--{flag}' for flag in FLAGS)}."
    )


def read_recipe(
    options: argparse.Namespace, overrides: list[str], check_rest: Callable[[Recipe], object] | None = None
) -> Recipe:
    """Refuse a faulty recipe with all of its problems: those of its sections, and those that `check_rest` finds."""
    try:
        return load_recipe(options.config, parse_overrides(overrides))
    except FaultyRecipe as error:
        raise error.with_those_of(check_rest or _check_keys) from None


def _check_keys(recipe: Recipe) -> None:
    from mindtrain.training.job import require_sound_keys

    require_sound_keys(with_local_inputs(recipe, downloads=False))


def shows_bar(recipe: Recipe) -> bool:
    """A prediction has none, because it streams its answers."""
    return recipe.progress_bar and not recipe.predicts and is_terminal()


def log_to(handler: logging.Handler, pattern: str) -> None:
    logger = logging.getLogger("mindtrain")
    handler.setFormatter(logging.Formatter(pattern))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


@contextlib.contextmanager
def own_log_handlers() -> Iterator[None]:
    """Leave the package's logger as it was found, for programs that call `main` more than once."""
    logger = logging.getLogger("mindtrain")
    handlers, propagates, level = logger.handlers[:], logger.propagate, logger.level
    logger.propagate = False
    try:
        yield
    finally:
        for added in logger.handlers[len(handlers) :]:
            added.close()
        logger.handlers, logger.propagate = handlers, propagates
        logger.setLevel(level)


def add_report_arguments(parser: argparse.ArgumentParser, needs_config: bool = True) -> None:
    add_recipe_arguments(parser, needs_config)
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")
    parser.add_argument("--devices", type=positive, help="the cluster's size (default: what the recipe's degrees make)")
    parser.add_argument(
        "--chip", default="Ascend910B1", help="the chip's name, as npu-smi gives it (default: %(default)s)"
    )


class _Warnings(logging.Handler):
    def __init__(self, found: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.found = found

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.found:
            self.found.append(record.getMessage())


def run_report(
    parser: argparse.ArgumentParser,
    words: list[str],
    blank: Report,
    fill: Callable[[Recipe, argparse.Namespace, Report], None],
    describe: Callable[[Report], Iterator[str]],
    downloads: bool = False,
    check_rest: Callable[..., None] | None = None,
    without_config: Callable[[argparse.Namespace, list[str], list[str]], Recipe] | None = None,
) -> int:
    """Run a command that fills in a report. What it had worked out before a failure is still shown.

    `without_config` makes the recipe when --config is not given, from the options, the words left over and all words.
    """
    report: Report = {**blank, "errors": [], "notes": []}
    as_json, exit_code = "--json" in words, 0
    if as_json:
        parser.error = refuse  # type: ignore[assignment,method-assign]
    with own_log_handlers():
        log_to(_Warnings(report["notes"]), "%(message)s")
        try:
            options, overrides = parser.parse_known_args(words)
            with _stdout_to_stderr():
                if without_config and options.config is None:
                    recipe = without_config(options, overrides, words)
                else:
                    refuse_stray_word(overrides, words)
                    check = partial(check_rest, options=options) if check_rest else None
                    recipe = read_recipe(options, overrides, check)
                fill(with_local_inputs(recipe, downloads), options, report)
        except MindtrainError as error:
            report["errors"], exit_code = error.problems, error.exit_code
        except Exception as error:
            traceback.print_exc()
            report["errors"], exit_code = [f"{type(error).__name__}: {error}"], 1
    if as_json:
        print(json.dumps(report, indent=2))
        return exit_code
    for line in (*describe(report), *(f"note: {note}" for note in report["notes"])):
        print(line)
    sys.stdout.flush()
    for problem in report["errors"]:
        print(f"error: {problem}", file=sys.stderr)
    return exit_code


def describe_subject(report: Report) -> Iterator[str]:
    """Yield the lines that say which model, and which card, the figures after them are for."""
    if report.get("parameters"):
        name = f"{report['model_name']}: " if report["model_name"] else ""
        total, trainable = report["parameters"], report.get("trainable_parameters")
        of_which = (
            f", of which {trainable:,} train ({trainable / total:.2%})" if trainable and trainable < total else ""
        )
        yield f"Model: {name}{report['model']}, {total:,} parameters{of_which}"
    if "memory_cap_mib" in report:
        cap = f"{report['memory_cap_mib']:,.0f} MiB ({report['memory_cap_reason']})"
        yield f"Device: {report['chip']}, of which the job can have {cap}"


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the report, whatever a library or a user's own code prints, from Python or from C++."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
