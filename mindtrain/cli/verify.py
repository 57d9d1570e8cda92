"""`mindtrain verify`: run two steps of every rank on virtual cards, and compare them with one CPU device."""

import argparse
import logging
import sys
from collections.abc import Iterator

from mindtrain.cli.common import Report, add_report_arguments, run_report
from mindtrain.cli.virtual import add_order_argument
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError

logger = logging.getLogger(__name__)

_GROWTH = 4
"""A verified job is all float32, and each step's tensors are kept for the comparison."""


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_report_arguments(parser)
    add_order_argument(parser)
    return run_report(parser, words, {"ok": False, "max_relative_error": None}, _fill, _describe)


def _fill(recipe: Recipe, options: argparse.Namespace, report: Report) -> None:
    from mindtrain.cli.virtual_job import refuse_if_too_large
    from mindtrain.rehearsal.card.host import Cards
    from mindtrain.rehearsal.rehearse import for_ascend
    from mindtrain.rehearsal.verify import TOLERANCE
    from mindtrain.rehearsal.verify.prediction import verify_prediction
    from mindtrain.rehearsal.verify.training import verify_training
    from mindtrain.training.job import prepare_job
    from mindtrain.training.run_folder import make_output_dir

    if not (recipe.trains or recipe.predicts):
        raise InputError("run_mode: verify runs train, finetune or predict. It covers evaluation with --do_eval True.")
    recipe = with_overrides(for_ascend(recipe), {"resume_training": False})
    without_inputs = prepare_job(recipe, options.devices, options.chip, reads_inputs=False)
    without_inputs.problems.raise_any()
    refuse_if_too_large(without_inputs, _GROWTH)
    for key, value in (
        without_inputs.choice.config.changes_for_verifying(without_inputs.layout).items() if recipe.trains else ()
    ):
        logger.warning(f"Verifying with {key} set to {value}.")
        recipe = with_overrides(recipe, {f"model.model_config.{key}": value})
    job = prepare_job(recipe, options.devices, options.chip)
    job.require_everything()
    report |= {"layout": str(job.layout), "tolerance": TOLERANCE}

    verify = verify_prediction if recipe.predicts else verify_training
    cards = Cards(options.chip, job.layout.ranks, options.order)
    differences = verify(job, cards, (make_output_dir(recipe) / "rehearsal" / "verify").resolve())
    worst = max(differences, key=lambda difference: difference.error)
    report |= {
        "ok": worst.error <= TOLERANCE,
        "max_relative_error": min(worst.error, sys.float_info.max),
        "worst": f"{worst.quantity}, step {worst.step}",
        "steps": differences[-1].step,
        "compared": len(differences),
    }
    if failures := [difference for difference in differences if difference.error > TOLERANCE]:
        of_parameters = [failure for failure in failures if " of " in failure.quantity]
        first_ones = dict.fromkeys([failures[0], *of_parameters[:1]])
        raise MindtrainError(
            *(
                f"At step {each.step}, {each.quantity} differs from one device's by {each.error:.1e}."
                for each in first_ones
            )
        )


def _describe(report: Report) -> Iterator[str]:
    if "worst" in report:
        yield f"Ran {report['steps']} steps on virtual cards. Layout: {report['layout']}"
        yield f"Largest relative error of {report['compared']}: {report['max_relative_error']:.1e} ({report['worst']})"
        yield f"{'It agrees' if report['ok'] else 'It does not agree'} with one device to {report['tolerance']:.0e}."
