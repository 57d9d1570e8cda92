"""A job is everything about a run that can be worked out, and refused, before a device is touched.

A job never changes. `prepare_job` makes one in stages, each of which takes a job and returns a fuller one. Resuming
from a checkpoint, and reading the prompts of a prediction, return a new job in the same way.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from mindtrain import registry
from mindtrain.checkpoint.choosing import checkpoint_behind, starting_weights
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import TOKENIZER_FOLDER, Pace
from mindtrain.checkpoint.opening import NotFetched
from mindtrain.checkpoint.sources import WeightSource
from mindtrain.config.mending import mend
from mindtrain.config.notes import notes_on
from mindtrain.config.recipe import with_overrides
from mindtrain.config.schema import parse
from mindtrain.config.sections import Recipe
from mindtrain.data.members import is_sampled, widest
from mindtrain.data.sampler import Sampler
from mindtrain.errors import InputError, MissingInput, Problems
from mindtrain.kernels.choice import DEFAULT_CHIP, KernelChoice
from mindtrain.metrics import Metric
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.models.selection import ModelChoice, choose_model
from mindtrain.parallel.cards import chip_family
from mindtrain.parallel.layout import Layout, can_shard_sums, keys_that_shard_sums, plan_layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.rows import RowShape
from mindtrain.tasks.base import Task
from mindtrain.tasks.building import build_network, choose_task
from mindtrain.tasks.network import Network
from mindtrain.tasks.predicting import build_predictors, longest_text
from mindtrain.training.best import ranking_problems
from mindtrain.training.components import component_problems
from mindtrain.training.datasets import (
    EVAL,
    TRAIN,
    build_datasets,
    column_problems,
    require_unseen,
    sampler_for,
    strategy_problems,
)
from mindtrain.training.eval_callbacks import eval_callback_problems
from mindtrain.training.job_limits import position_problems, require_batch_within_limits, require_within_limits
from mindtrain.training.optimizers.building import is_elementwise
from mindtrain.training.recipe_metrics import build_metrics, in_mode, metric_problems, recipe_to_run
from mindtrain.training.reference_weights import require_reference
from mindtrain.training.resume import base_of_newest, resume_candidates
from mindtrain.training.run_folder import output_dir_problems
from mindtrain.training.trackers import tracker_problems
from mindtrain.training.vocabulary import with_adapter_and_tokens

logger = logging.getLogger(__name__)

_STEPS_WITHOUT_DATA = 1000


@dataclass(frozen=True)
class JobProblems:
    """What is wrong with a job. Each problem is a sentence that names what to change."""

    found: tuple[str, ...] = ()

    def raise_any(self) -> None:
        if self.found:
            raise InputError(*self.found)


@dataclass(frozen=True)
class Job:
    """Call `prepare_job` to get one. A field is None where a problem kept it from being worked out."""

    recipe: Recipe
    problems: JobProblems = JobProblems()
    missing_data: tuple[str, ...] = ()
    missing_weights: tuple[str, ...] = ()
    unfetched_weights: tuple[str, ...] = ()
    """These three describe absent inputs. They are apart from `problems` because a rehearsal can do without them."""
    is_mended: bool = False
    """Whether faulty keys of the model were taken out to look for more problems. Its sizes may then be wrong."""
    resume_candidates: tuple[Path, ...] = ()
    """The checkpoints that the run may resume from, newest first."""
    layout: Layout = None  # type: ignore[assignment]
    choice: ModelChoice = None  # type: ignore[assignment]
    task: Task = None  # type: ignore[assignment]
    rows: RowShape = None  # type: ignore[assignment]
    meta_model: Network = None  # type: ignore[assignment]
    """The model on a mesh that is not connected. It gives its weights' shapes and splits, but it cannot run."""
    weights: WeightSource = None  # type: ignore[assignment]
    """The starting weights. A job that resumes has none, unless its checkpoints leave a base out."""
    datasets: Mapping[str, Any] = field(default_factory=dict)
    samplers: Mapping[str, Sampler] = field(default_factory=dict)
    """Both are keyed by the recipe's section. A dataset has a sampler once it is loaded."""
    pace: Pace | None = None
    """Where the learning-rate schedule stands, for a run that was resumed with another global batch."""
    accepted_changes: tuple[str, ...] = ()
    """How a resumed run differs from its checkpoint, as far as `accept_changes` allows."""
    metrics: tuple[Metric, ...] = ()
    """Those that the run computes. A prediction that has any is an evaluation of generated answers."""

    def __post_init__(self) -> None:
        for name in ("datasets", "samplers"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @property
    def total_steps(self) -> int:
        """The step after which the run ends, unless it stops early."""
        first = self.samplers[TRAIN].start.step if TRAIN in self.samplers else 0
        return max(first, min(self.scheduled_steps, self.recipe.runner_config.stop_step or self.scheduled_steps))

    @property
    def scheduled_steps(self) -> int:
        """The run's whole length, which `stop_step` only interrupts."""
        runner = self.recipe.runner_config
        if TRAIN not in self.samplers:
            return runner.max_steps or _STEPS_WITHOUT_DATA
        sampler = self.samplers[TRAIN]
        return max(sampler.start.step, runner.max_steps or sampler.total_steps(runner.epochs))

    @property
    def epochs(self) -> int:
        """How many epochs the run begins."""
        runner, sampler = self.recipe.runner_config, self.samplers[TRAIN]
        last = max(self.total_steps - 1, sampler.start.step)
        return sampler.place_in_epoch(last)[0] if runner.max_steps else runner.epochs

    @property
    def is_estimated(self) -> bool:
        """Whether only a sample of some data was read. Such a job can be reported on, but not run."""
        return any(map(is_sampled, self.datasets.values()))

    @property
    def saved_tokenizer(self) -> Path | None:
        """The folder of the tokenizer that the starting checkpoint was trained with."""
        checkpoint = checkpoint_behind(self.weights)
        folder = checkpoint.folder / TOKENIZER_FOLDER if checkpoint else None
        return folder if folder and folder.is_dir() else None

    def rates(self) -> np.ndarray:
        """Return the learning rate of each update."""
        assert self.recipe.lr_schedule
        run_steps, updates = self.scheduled_steps, np.arange(self.total_steps)
        if pace := self.pace:
            batch = self.layout.global_batch
            run_steps = math.ceil((pace.step_offset + run_steps * batch) / pace.first_batch)
            updates = np.clip((pace.update_offset + updates * batch) // pace.first_batch, 0, run_steps - 1)
        schedule = registry.build("schedule", self.recipe.lr_schedule, "lr_schedule", run_steps=run_steps)
        return np.broadcast_to(schedule(updates), self.total_steps).astype(np.float32)

    def with_problems(self, *problems: str) -> "Job":
        return replace(self, problems=JobProblems(tuple(dict.fromkeys((*self.problems.found, *problems)))))

    def require_everything(self) -> None:
        """Raise an InputError unless the job can run: it has no problems, and all of its inputs are here."""
        absent = *(self.choice.unfetched if self.choice else ()), *self.missing_weights, *self.unfetched_weights
        self.with_problems(*absent, *self.missing_data).problems.raise_any()

    def kernels(self, chip: str | None, verifies: bool = False) -> KernelChoice:
        packs = not self.recipe.trains or is_elementwise(self.recipe.optimizer)
        return KernelChoice(chip, self.choice.config.use_flash_attention, verifies, packs_weights=packs)


def prepare_job(
    recipe: Recipe,
    devices: int | None,
    chip: str = DEFAULT_CHIP,
    rows: RowShape | None = None,
    reads_inputs: bool = True,
    fetch: bool = True,
    known_problems: Sequence[str] = (),
    sample_size: int | None = None,
    is_thorough: bool = False,
) -> Job:
    """Check all that can be checked, cheapest first, and gather the problems instead of stopping at the first.

    `rows` replaces the shape that the recipe implies, for a caller that does not read the inputs.
    With `sample_size`, a loader may read only that many records, unless the data must be compared with a checkpoint's.
    A job that has problems has its data read only if it `is_thorough`, since that may take long.
    """
    require_within_limits(recipe)
    if recipe.register_path:
        registry.import_user_code(recipe.register_path)
    job = _described(Job(recipe).with_problems(*known_problems), devices, chip, rows, sample_size)
    if not reads_inputs:
        return job if job.meta_model is None else _with_columns_checked(job)

    for note in notes_on(recipe):
        logger.warning(note)
    if job.meta_model is not None:
        job = _with_weights(job, fetch)
    if job.problems.found or job.meta_model is None:
        return _with_data_loaded(job) if is_thorough and job.rows else job
    if sample_size and (job.resume_candidates or _checkpoint_on_held_out_rows(job)):
        job = _with_datasets(job, None, rows)  # A fingerprint covers every record, so a sample will not do.
    loaded = _with_positions_checked(_with_rows_of_datasets(_with_data_loaded(job)))
    return _with_columns_checked(loaded if loaded.rows == job.rows else with_meta_model(loaded, chip))


def _described(blank: Job, devices: int | None, chip: str, rows: RowShape | None, sample_size: int | None) -> Job:
    """Return the job with all that follows from its recipe alone.

    A faulty key keeps its class from being built, which would hide what else is wrong with that class and with all
    that depends on it. So the work is done again without the faulty keys, for as long as there are any.
    """
    job = _with_sums_that_compile(_with_layout_and_model(_with_keys_checked(blank), devices, chip))
    job = _with_datasets(job, sample_size, rows)
    if job.choice is not None and not (job.recipe.predicts and job.layout is None):
        job = _with_positions_checked(with_meta_model(_with_rows(job, rows), chip))
    if job.meta_model is not None:
        job = job.with_problems(*metric_problems(job), *ranking_problems(job))
    if not job.problems.found or not (mended := mend(blank.recipe.model_dump(by_alias=True), job.problems.found)):
        return job
    try:
        recipe = parse(Recipe, mended.values)
    except InputError:
        return job
    if recipe == blank.recipe:  # The faulty value is the default, so taking it out changes nothing.
        return job
    is_mended = blank.is_mended or recipe.model != blank.recipe.model
    rest = _described(Job(recipe, is_mended=is_mended), devices, chip, rows, sample_size)
    return replace(rest, problems=job.problems).with_problems(*mended.independent(rest.problems.found))


def require_sound_keys(recipe: Recipe, devices: int | None = None) -> None:
    """Raise an InputError for all that is wrong with a recipe, short of its data and weights."""
    prepare_job(recipe, devices, reads_inputs=False).problems.raise_any()


def on_one_cpu(job: Job) -> Job:
    """Return the same rows and weights as a job for one CPU device, with nothing recomputed."""
    changes = {"context.device_target": "CPU", "parallel_config.data_parallel": job.layout.dp, "recompute_config": {}}
    recipe = with_overrides(job.recipe, changes)
    return replace(job, recipe=recipe, layout=plan_layout(recipe, 1))


def with_meta_model(job: Job, chip: str) -> Job:
    """Return the job with a meta model built for its layout and rows, or else with the reasons why none can be."""
    if job.layout is None or job.rows is None:
        return job
    kernels = job.kernels(chip if job.recipe.context.device_target == "Ascend" else None)
    kernels.is_quiet = True
    parts = job.recipe, job.choice, Mesh(job.layout, connect=False), kernels, job.rows
    try:
        return replace(job, meta_model=build_predictors(*parts)[0] if job.recipe.predicts else build_network(*parts))
    except InputError as error:
        return job.with_problems(*error.problems)


def _with_keys_checked(job: Job) -> Job:
    recipe, problems = job.recipe, Problems()
    problems.add(*component_problems(recipe), *output_dir_problems(recipe), *tracker_problems(recipe))
    if recipe.lr_schedule:
        with problems.collect():
            job.rates()
    return _with_metrics(job.with_problems(*problems.found, *strategy_problems(recipe)))


def _with_metrics(job: Job) -> Job:
    metrics, problems = build_metrics(job.recipe)
    job = job.with_problems(*problems, *eval_callback_problems(job.recipe))
    return replace(job, recipe=recipe_to_run(job.recipe, metrics), metrics=metrics)


def _with_layout_and_model(job: Job, devices: int | None, chip: str) -> Job:
    recipe, problems = job.recipe, Problems()
    with problems.collect():
        chip_family(chip)
        job = replace(job, layout=plan_layout(recipe, devices))
    with problems.collect():
        choice = with_adapter_and_tokens(recipe, choose_model(recipe))
        require_within_limits(choice.config, SETTINGS_KEY)
        job = replace(job, choice=choice, task=choose_task(recipe.task, choice.model_class))
    return job.with_problems(*problems.found)


def _with_sums_that_compile(job: Job) -> Job:
    """Keep the gradient sums whole where sharded ones would never finish compiling. The results are the same."""
    recipe, layout = job.recipe, job.layout
    if layout is None or job.choice is None or layout.micro_batches == 1:
        return job
    keys = keys_that_shard_sums(recipe, layout)
    if not keys or can_shard_sums(layout, job.choice.config.num_hidden_layers):
        return job
    logger.warning(
        f"{' and '.join(keys)}: turned off. MindSpore cannot compile sharded gradient sums for so deep a model, "
        "except in a pipeline. The results are the same, but the job needs more memory."
    )
    recipe = with_overrides(recipe, dict.fromkeys(keys, False))
    return replace(job, recipe=recipe, layout=replace(layout, regathers_weights=False))


def _with_datasets(job: Job, sample_size: int | None, rows: RowShape | None) -> Job:
    datasets, problems = build_datasets(job.recipe, job.choice, job.task, sample_size, rows)
    return replace(job, datasets=datasets).with_problems(*problems)


def _with_rows(job: Job, given: RowShape | None) -> Job:
    """Settle the shape of a row from the recipe alone. Loading the data may change it later."""
    shaped = job
    try:
        shaped = replace(job, rows=given) if given else _with_rows_of_datasets(job)
        require_batch_within_limits(shaped.rows, job.layout)
    except InputError as error:
        return job.with_problems(*shaped.problems.found, *error.problems)
    return shaped


def _with_rows_of_datasets(job: Job) -> Job:
    if job.recipe.predicts:
        length, _ = longest_text(job.choice, job.task, job.layout)
        return replace(job, rows=RowShape(length, images=int(job.choice.model_class.takes_images)))
    shapes = [dataset.shape for dataset in job.datasets.values()] or [RowShape(job.choice.config.seq_length or 4096)]
    if len(lengths := [shape.seq_length for shape in shapes]) > 1 and lengths[0] != lengths[1]:
        job = job.with_problems(f"{EVAL}: its seq_length is {lengths[1]}, but that of {TRAIN} is {lengths[0]}.")
    return replace(job, rows=widest(shapes))


def _with_positions_checked(job: Job) -> Job:
    """A length that is only assumed, until the data is read, is not held against the model."""
    lengths = [job.choice.config.seq_length]
    if job.recipe.predicts and job.rows and lengths[0]:
        lengths = [job.rows.seq_length]  # A key such as max_decode_length may keep the texts shorter.
    for key, dataset in job.datasets.items():
        stated = getattr(getattr(dataset, "loader", None), "seq_length", None)
        lengths.append(dataset.shape.seq_length if key in job.samplers else stated)
    return job.with_problems(*position_problems(job.choice.config, lengths))


def _with_columns_checked(job: Job) -> Job:
    """This comes last, because a missing column may only follow from another problem, such as the wrong dataset."""
    return job if job.problems.found else job.with_problems(*column_problems(job.meta_model, job.datasets.values()))


def _with_weights(job: Job, fetch: bool) -> Job:
    try:
        if candidates := resume_candidates(job.recipe):
            # Which of them is used depends on their checksums, which the ranks later read together.
            job = replace(job, resume_candidates=tuple(candidates))
            if not job.recipe.pet_config:
                return job
        # An error should name the run_mode that was written, even where the job is run as a prediction.
        recipe = in_mode(job.recipe, "eval") if job.recipe.predicts and job.metrics else job.recipe
        fetches = fetch and not job.problems.found
        weights = starting_weights(recipe, job.choice, job.meta_model, fetches, base_of_newest(candidates))
        if not candidates:
            require_reference(job.recipe, job.choice, job.meta_model, fetches)
    except NotFetched as error:
        return replace(job, unfetched_weights=tuple(error.problems))
    except MissingInput as error:
        return replace(job, missing_weights=tuple(error.problems))
    except InputError as error:
        return job.with_problems(*error.problems)
    if weights.is_pretrained:
        for change in job.choice.changes_from_pretrained:
            logger.warning(change)
    return replace(job, weights=weights)


def _checkpoint_on_held_out_rows(job: Job) -> Checkpoint | None:
    """Return the checkpoint that the job evaluates on its validation split, if that is what it does."""
    is_asked = job.recipe.run_mode == "eval" and job.recipe.holds_out
    return checkpoint_behind(job.weights) if is_asked else None


def _with_data_loaded(job: Job) -> Job:
    recipe, problems = job.recipe, Problems()
    samplers: dict[str, Sampler] = {}
    missing: dict[str, list[str]] = {TRAIN: [], EVAL: []}
    for key, dataset in job.datasets.items():
        with problems.collect(), problems.collect(MissingInput, missing[key]):
            dataset.load()
            if job.problems.found:
                continue  # The layout may be unknown or wrong, so the rows are not shared out.
            samplers[key] = sampler_for(recipe, key, dataset, job.layout.global_batch)
            if checkpoint := _checkpoint_on_held_out_rows(job):
                require_unseen(recipe, dataset, checkpoint)
        if recipe.holds_out and key not in samplers:
            break  # The held-out rows come from the same data, and would fail in the same way.
    # Turning evaluation off does not help if training lacks the same thing, such as a tokenizer.
    if recipe.trains and recipe.do_eval is None and set(missing[EVAL]) - set(missing[TRAIN]):
        missing[EVAL].append(f"do_eval: set it to False to train without evaluating on {EVAL}.")
    job = replace(job, samplers=samplers, missing_data=(*missing[TRAIN], *missing[EVAL]))
    return job.with_problems(*problems.found)
