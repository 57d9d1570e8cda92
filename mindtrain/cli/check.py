"""`mindtrain check`: everything that can be known without compiling."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mindtrain.cli.arguments import positive
from mindtrain.cli.check_data import describe_data, describe_samples, of_data, of_request, with_questions
from mindtrain.cli.common import Report, add_report_arguments, describe_subject, run_report
from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError, MissingInput, Problems

if TYPE_CHECKING:
    from mindtrain.planning.fit import Fit
    from mindtrain.planning.subject import Subject
    from mindtrain.training.job import Job

logger = logging.getLogger(__name__)

_SAMPLE_SIZE = 5000


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_report_arguments(parser)
    parser.add_argument("--samples", type=int, default=2, help="how many rows to show (default: %(default)s)")
    parser.add_argument(
        "--all_records", action="store_true", help=f"read all of the data, and not a sample of {_SAMPLE_SIZE:,} records"
    )
    parser.add_argument("--local_worker_num", type=positive, help="CPU workers on this machine (default: all of them)")
    blank: Report = {"parameters": None, "global_batch_size": None, "fits": None, "needed_to_run": []}
    return run_report(parser, words, blank, _fill, _describe, downloads=True, check_rest=_check_rest)


def _check_rest(recipe: Recipe, options: argparse.Namespace) -> None:
    """Look for more problems in a recipe whose faulty keys were taken out. Its figures are not shown."""
    _fill(with_local_inputs(recipe), options, {"needed_to_run": []}, is_mended=True)


def _fill(recipe: Recipe, options: argparse.Namespace, report: Report, is_mended: bool = False) -> None:
    from mindtrain.generation.request import read_request
    from mindtrain.parallel.device import speed_up_problems
    from mindtrain.parallel.layout import launched_ranks
    from mindtrain.planning.fit import CPU, fit_of, meta_job, states_its_rows
    from mindtrain.planning.replanning import replanned
    from mindtrain.planning.subject import Subject
    from mindtrain.training.job import TRAIN, prepare_job
    from mindtrain.training.profiling import profile_problems
    from mindtrain.training.same_run import check_resume

    devices, on_cpu = options.devices or launched_ranks(), recipe.context.device_target == CPU
    recipe = recipe if is_mended else replanned(recipe, devices, options.chip)
    workers = options.local_worker_num or devices or 1
    if on_cpu and (without_inputs := meta_job(recipe, devices, options.chip)).meta_model is not None:
        fit = fit_of(without_inputs, options.chip, workers, states_its_rows(without_inputs))
        if fit.cannot_run:  # no data is read for a job that this machine can never run
            report |= _of_layout(without_inputs) | fit.subject.as_report() | _of_fit(fit)
            raise InputError(*without_inputs.problems.found, fit.shortfall)

    sample_size = None if options.all_records else _SAMPLE_SIZE
    job = prepare_job(recipe, devices, options.chip, fetch=False, sample_size=sample_size, is_thorough=True)
    is_mended, too_large = is_mended or job.is_mended, []
    report["needed_to_run"] += [] if on_cpu else speed_up_problems(recipe.context)
    problems, missing_data = Problems(), list(job.missing_data)
    problems.add(*job.problems.found)
    if recipe.predicts and job.meta_model:
        with problems.collect(), problems.collect(MissingInput, missing_data):
            request = read_request(job, sample_size)
            job = request.job
            report |= of_request(request, options.samples)
    if job.meta_model and not (problems.found or missing_data):
        with problems.collect(), problems.collect(MissingInput, missing_data):
            job = with_questions(job, report, options, sample_size, workers)
    if job.layout and not is_mended:
        report |= _of_layout(job)
    if job.meta_model and not is_mended:
        fit = fit_of(job, options.chip, workers)
        report |= _of_fit(fit)
        if on_cpu and fit.cannot_run:
            problems.add(fit.shortfall)
        elif not fit.fits:
            too_large.append(fit.shortfall + ("" if on_cpu else _remedies(job, options.chip, report)))
    if job.choice and not is_mended:
        subject = Subject.of(job)
        report |= subject.as_report()
        report["needed_to_run"] += job.choice.unfetched
        _judge_unfetched_weights(job, subject, report, problems)
    with problems.collect():
        job = check_resume(job)
    if job.resume_candidates:
        report["weights"] = f"resumed from {job.resume_candidates[0]}, if it verifies"
    elif job.weights:
        report["weights"] = job.weights.description
    if job.samplers:
        report |= of_data(job, options.samples)
    if job.layout and (TRAIN in job.samplers or not recipe.trains):
        problems.add(*profile_problems(job))
    problems.add(*job.missing_weights, *missing_data)
    if problems.found:
        problems.add(*too_large)
        problems.raise_any()
    if too_large:
        raise MindtrainError(*too_large)


def _of_layout(job: "Job") -> Report:
    return {"global_batch_size": job.layout.global_batch, "devices": job.layout.ranks, "layout": str(job.layout)}


def _of_fit(fit: "Fit") -> Report:
    return {
        "chip": fit.chip,
        "estimated_memory": [vars(stage) | {"total_mib": stage.total_mib} for stage in fit.stages],
        "least_memory_mib": fit.least_mib,
        "memory_cap_mib": fit.cap_mib,
        "memory_cap_reason": fit.cap_reason,
        "fits": fit.fits,
    }


def _remedies(job: "Job", chip: str, report: Report) -> str:
    from mindtrain.planning.remedies import remedies

    fitting = remedies(job, chip)
    report["would_fit"] = [vars(remedy) for remedy in fitting]
    return f" It would fit with {'; or with '.join(remedy.describe(job) for remedy in fitting)}." if fitting else ""


def _judge_unfetched_weights(job: "Job", subject: "Subject", report: Report, problems: Problems) -> None:
    """Warn of weights that a run would download or merge by itself, and report those that it could not."""
    recipe = job.recipe
    are_pretrained = not (recipe.load_checkpoint or job.choice.config.checkpoint_name_or_path)
    is_local = Path(recipe.pretrained_model_dir).expanduser().is_dir()
    if job.unfetched_weights and are_pretrained and subject.misfits:
        problems.add(
            f"model.model_config: the weights of {subject.source} cannot be loaded, because "
            f"{'; '.join(map(str, subject.misfits))}. Leave those keys out, or name another pretrained_model_dir."
        )
    for absent in job.unfetched_weights:
        if are_pretrained and is_local and not recipe.src_strategy_path_or_dir:
            report["needed_to_run"].append(absent)
        else:
            logger.warning(absent)


def _describe(report: Report) -> Iterator[str]:
    yield from describe_subject(report)
    if "weights" in report:
        yield f"Weights: {report['weights']}"
    if "layout" in report:
        yield f"Layout: {report['layout']}"
    yield from describe_data(report)
    for stage in report.get("estimated_memory", ()):
        runtime = f", the process itself {stage['runtime_mib']:,}" if stage["runtime_mib"] else ""
        on_host = f", and {stage['host_mib']:,} on the host for each card" if stage["host_mib"] else ""
        yield (
            f"Estimated memory, stage {stage['stage']}: {stage['total_mib']:,} of {report['memory_cap_mib']:,.0f} MiB "
            f"(state {stage['state_mib']:,}, activations {stage['activations_mib']:,}{runtime}){on_host}"
        )
    yield from describe_samples(report)
    yield from (f"A run will be refused until this is mended: {needed}" for needed in report["needed_to_run"])
    if not (report["errors"] or report["needed_to_run"]):
        yield "No errors."
