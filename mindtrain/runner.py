"""From a recipe to a finished run, in one worker process."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Callable

from mindtrain import registry
from mindtrain.checkpoint.mirror import Mirror
from mindtrain.cluster.inputs import with_local_inputs, with_model_config
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError
from mindtrain.generation.evaluating import AnswerEvaluation, evaluate_answers, prepare_answers
from mindtrain.heartbeat import NotedStream, beating, phase
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.parallel.device import device_problems, join_ranks, known_chip, serve_as_scheduler
from mindtrain.parallel.host_group import ALONE, HostGroup
from mindtrain.parallel.layout import launched_ranks, plan_layout
from mindtrain.planning.answering import require_room_to_answer
from mindtrain.planning.fit import CPU, meta_job, refuse_what_cannot_fit, states_its_rows
from mindtrain.planning.host import workers_known_here
from mindtrain.planning.replanning import changes_to_fit, replanned
from mindtrain.training.job import Job, prepare_job
from mindtrain.training.profiling import profile_problems
from mindtrain.training.recipe_metrics import build_metrics, recipe_to_run
from mindtrain.training.run_folder import RunFolder, make_output_dir
from mindtrain.training.same_run import check_resume

logger = logging.getLogger(__name__)


def prepare(recipe: Recipe, ranks: int) -> Job:
    """Fetch what the run needs, and refuse it if anything is wrong. This uses no device and no collective."""
    if os.environ.get("MS_SIMULATION_LEVEL"):
        raise InputError(
            "MS_SIMULATION_LEVEL is set, so nothing would be computed. Unset it, or use `mindtrain rehearse`."
        )
    problems, mirror = device_problems(recipe.context), Mirror.of(recipe)
    recipe = with_local_inputs(recipe, downloads=not problems)
    if recipe.profile and recipe.auto_tune:
        logger.warning("auto_tune is off for this run, because MindSpore cannot tune while it profiles.")
        recipe = with_overrides(recipe, {"auto_tune": False})
    if recipe.trains and recipe.output_path.is_dir():
        with RunFolder(recipe).locked(only_looking=True):
            pass  # Refuse a folder that is in use before preparing the data. Rank 0 takes the lock later.
    on_cpu = recipe.context.device_target == CPU
    found_chip = None if on_cpu else known_chip()
    knows_memory, chip, workers = on_cpu or found_chip, found_chip or DEFAULT_CHIP, workers_known_here(ranks)
    with phase("opening the weights and preparing the data"):
        recipe = replanned(recipe, ranks, chip)
        if knows_memory and not problems and (without_inputs := meta_job(recipe, ranks, chip)).meta_model is not None:
            refuse_what_cannot_fit(without_inputs, chip, workers, states_its_rows(without_inputs))
        if mirror and recipe.trains and not problems:
            Mirror(mirror.bucket, make_output_dir(recipe)).restore()
        job = prepare_job(recipe, ranks, chip, known_problems=problems)
    job.require_everything()
    job = check_resume(job)
    if problems := profile_problems(job):
        raise InputError(*problems)
    if knows_memory:
        refuse_what_cannot_fit(job, chip, workers)  # The data has now settled the shape of a row.
    return job


def _prepare_answers(job: Job) -> AnswerEvaluation | None:
    """Read what the evaluations will ask, if the job has samples or a metric that scores generated answers."""
    on_cpu = job.recipe.context.device_target == CPU
    found_chip = None if on_cpu else known_chip()
    chip, workers = found_chip or DEFAULT_CHIP, workers_known_here(job.layout.ranks)
    with phase("reading the evaluation's questions"):
        evaluation = prepare_answers(job, chip)
    if evaluation and (on_cpu or found_chip) and not job.recipe.predicts:
        require_room_to_answer(job, evaluation.job, chip, workers, is_strict=False)
    return evaluation


def _as_it_will_run(recipe: Recipe) -> Recipe:
    """An evaluation that only scores answers is laid out as a prediction."""
    if recipe.run_mode != "eval":
        return recipe
    if recipe.metric and recipe.register_path:
        registry.import_user_code(recipe.register_path)
    return recipe_to_run(recipe, build_metrics(recipe)[0])


def schedule(recipe: Recipe) -> None:
    """Serve as msrun's scheduler, for the same layout as the workers have."""
    serve_as_scheduler(_as_it_will_run(recipe))


def _join(recipe: Recipe, ranks: int) -> tuple[Recipe, HostGroup]:
    """Join the other ranks before anything slow is done, because the scheduler waits only so long for them.

    The card's memory pool is sized as it joins, for the layout. So this returns the recipe with its layout settled.
    Where that cannot be done yet, the rank stays alone, and joins when it has prepared the job.
    """
    if ranks == 1 or os.environ.get("MS_SIMULATION_LEVEL") or device_problems(recipe.context):
        return recipe, ALONE
    try:
        if recipe.register_path:
            registry.import_user_code(recipe.register_path)  # It may set MindSpore up in its own way.
        if recipe.replan_to_fit and recipe.context.device_target != CPU:
            if (described := with_model_config(recipe)) is None:
                return recipe, ALONE
            recipe = with_overrides(recipe, changes_to_fit(described, ranks, known_chip() or DEFAULT_CHIP))
        layout = plan_layout(running := _as_it_will_run(recipe), ranks)
    except InputError:
        return recipe, ALONE  # `prepare` reports this, along with whatever else is wrong.
    return recipe, HostGroup(join_ranks(running, layout), ranks)


def run(recipe: Recipe, work: Callable[[Job], object] | None = None) -> None:
    """Train, fine-tune or evaluate, as the recipe's `run_mode` says; or hand the prepared job to `work`."""
    ranks = launched_ranks() or 1
    with beating(f"Rank {os.environ.get('RANK_ID', 0)}"):
        recipe, hosts = _join(recipe, ranks)
        with phase("preparing the job"):
            job = hosts.patiently(lambda: prepare(recipe, ranks))
            answering = hosts.patiently(lambda: _prepare_answers(job))
        _run(job, answering, work)


def _run(job: Job, answering: AnswerEvaluation | None, work: Callable[[Job], object] | None) -> None:
    recipe = job.recipe
    if recipe.context.device_target == "CPU" and not (work or recipe.predicts):
        logger.info(
            f"On a CPU the global batch stays {job.layout.global_batch}: {job.layout.ranks} worker(s) split it, other "
            "parallel degrees fold into accumulation, compute is float32, and Ascend-only keys are set aside."
        )
    try:
        if work:
            with phase("working on the prompts"), contextlib.redirect_stdout(NotedStream(sys.stdout)):
                work(job)
        elif answering and recipe.predicts:
            evaluate_answers(answering)
        else:
            trainer = registry.build("trainer", recipe.trainer, "trainer", job=job)
            trainer.answering = answering
            trainer.run()
        if (mirror := Mirror.of(recipe)) and not recipe.trains and os.environ.get("RANK_ID", "0") == "0":
            with phase(f"uploading to {mirror.bucket.address}"):
                mirror.upload_records(with_run_files=False)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise MindtrainError(
            f"Cannot write to {recipe.output_dir}: {error.strerror}. Its checkpoints are intact."
        ) from None
