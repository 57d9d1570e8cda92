"""From a recipe to a finished run, in one worker process."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Callable

from mindtrain import registry
from mindtrain.checkpoint.mirror import Mirror
from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError
from mindtrain.generation.evaluating import AnswerEvaluation, evaluate_answers
from mindtrain.generation.questions import read_questions
from mindtrain.heartbeat import NotedStream, beating, phase
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.parallel.device import device_problems, known_chip, serve_as_scheduler
from mindtrain.parallel.layout import launched_ranks
from mindtrain.planning.answering import require_room_to_answer
from mindtrain.planning.fit import CPU, meta_job, refuse_what_cannot_fit, states_its_rows
from mindtrain.planning.host import workers_known_here
from mindtrain.planning.replanning import replanned
from mindtrain.training.job import Job, prepare_job
from mindtrain.training.profiling import profile_problems
from mindtrain.training.recipe_metrics import answer_metrics, build_metrics, recipe_to_run
from mindtrain.training.run_folder import RunFolder, make_output_dir
from mindtrain.training.same_run import check_resume

logger = logging.getLogger(__name__)


def prepare(recipe: Recipe, ranks: int) -> Job:
    """Fetch what the run needs, and refuse it if anything is wrong. No device is touched."""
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
    """Read the questions of the metrics that score generated answers, if the job has any."""
    if not answer_metrics(job.metrics):
        return None
    on_cpu = job.recipe.context.device_target == CPU
    found_chip = None if on_cpu else known_chip()
    chip, workers = found_chip or DEFAULT_CHIP, workers_known_here(job.layout.ranks)
    with phase("reading the evaluation's questions"):
        evaluation = AnswerEvaluation(read_questions(job, chip))
    if (on_cpu or found_chip) and not job.recipe.predicts:
        require_room_to_answer(job, evaluation.job, chip, workers, is_strict=False)
    return evaluation


def schedule(recipe: Recipe) -> None:
    """Serve as msrun's scheduler, for the same layout as the workers have."""
    if recipe.run_mode == "eval" and recipe.metric and recipe.register_path:
        registry.import_user_code(recipe.register_path)
    serve_as_scheduler(recipe_to_run(recipe, build_metrics(recipe)[0]) if recipe.run_mode == "eval" else recipe)


def run(recipe: Recipe, work: Callable[[Job], object] | None = None) -> None:
    """Train, fine-tune or evaluate, as the recipe's `run_mode` says; or hand the prepared job to `work`."""
    with beating(f"Rank {os.environ.get('RANK_ID', 0)}"):
        _run(prepare(recipe, launched_ranks() or 1), work)


def _run(job: Job, work: Callable[[Job], object] | None) -> None:
    recipe, answering = job.recipe, _prepare_answers(job)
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
