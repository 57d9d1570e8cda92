"""Everything about a run that can be worked out, and refused, before a device is touched."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain import limits, registry
from mindtrain.checkpoint.choosing import NotFetched, starting_weights
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import TOKENIZER_FOLDER, Pace
from mindtrain.checkpoint.sources import WeightSource
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.data.members import is_sampled, widest
from mindtrain.data.sampler import Sampler
from mindtrain.errors import MissingInput, Problems
from mindtrain.kernels.choice import DEFAULT_CHIP, KernelChoice, chip_family
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.models.selection import ModelChoice, choose_model
from mindtrain.parallel.layout import Layout, plan_layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.rows import RowShape
from mindtrain.tasks.base import Task
from mindtrain.tasks.building import build_network, choose_task
from mindtrain.tasks.network import Network
from mindtrain.tasks.predicting import build_predictors, longest_text
from mindtrain.training.datasets import EVAL, TRAIN, build_datasets, require_unseen, sampler_for
from mindtrain.training.hooks import require_known_hooks
from mindtrain.training.job_limits import require_at_most, require_within_limits
from mindtrain.training.resume import resume_candidates
from mindtrain.training.run_folder import output_dir_problems

logger = logging.getLogger(__name__)

_STEPS_WITHOUT_DATA = 1000


@dataclass
class Job:
    """Call `prepare_job` to get one. A field stays None where a problem kept it from being worked out."""

    recipe: Recipe
    problems: Problems
    missing_data: list[str] = field(default_factory=list)
    missing_weights: list[str] = field(default_factory=list)
    unfetched_weights: list[str] = field(default_factory=list)
    """A run needs these three; a rehearsal does not."""
    resume_candidates: list[Path] = field(default_factory=list)
    layout: Layout = None  # type: ignore[assignment]
    choice: ModelChoice = None  # type: ignore[assignment]
    task: Task = None  # type: ignore[assignment]
    rows: RowShape = None  # type: ignore[assignment]
    meta_model: Network = None  # type: ignore[assignment]
    """The model on a mesh that is not connected: good for its weights' shapes and splits, not for running."""
    weights: WeightSource = None  # type: ignore[assignment]
    datasets: dict[str, Any] = field(default_factory=dict)
    samplers: dict[str, Sampler] = field(default_factory=dict)
    pace: Pace | None = None
    accepted_changes: list[str] = field(default_factory=list)
    """Resuming sets these two."""

    @property
    def total_steps(self) -> int:
        if TRAIN not in self.samplers:
            return _STEPS_WITHOUT_DATA
        return self.samplers[TRAIN].total_steps(self.recipe.runner_config.epochs)

    @property
    def is_estimated(self) -> bool:
        """Whether only a sample of some data was read. Such a job is good for a report, and not for running."""
        return any(map(is_sampled, self.datasets.values()))

    @property
    def saved_tokenizer(self) -> Path | None:
        """The folder of the tokenizer that the starting checkpoint was trained with."""
        folder = self.weights.folder / TOKENIZER_FOLDER if isinstance(self.weights, Checkpoint) else None
        return folder if folder and folder.is_dir() else None

    def rates(self) -> np.ndarray:
        assert self.recipe.lr_schedule
        run_steps, updates = self.total_steps, np.arange(self.total_steps)
        if pace := self.pace:
            batch = self.layout.global_batch
            run_steps = math.ceil((pace.step_offset + run_steps * batch) / pace.first_batch)
            updates = np.clip((pace.update_offset + updates * batch) // pace.first_batch, 0, run_steps - 1)
        schedule = registry.build("schedule", self.recipe.lr_schedule, "lr_schedule", run_steps=run_steps)
        return np.broadcast_to(schedule(updates), self.total_steps).astype(np.float32)

    def require_everything(self) -> None:
        self.problems.add(*self.missing_weights, *self.unfetched_weights, *self.missing_data)
        self.problems.raise_any()

    def kernels(self, chip: str | None, verifies: bool = False) -> KernelChoice:
        return KernelChoice(chip, self.choice.config.use_flash_attention, verifies)


def prepare_job(
    recipe: Recipe,
    devices: int | None,
    chip: str = DEFAULT_CHIP,
    rows: RowShape | None = None,
    reads_inputs: bool = True,
    fetch: bool = True,
    known_problems: Sequence[str] = (),
    sample_size: int | None = None,
) -> Job:
    """Check all that can be checked, cheapest first, gathering the problems rather than stopping at one.

    `rows` replaces the shape that the recipe implies, for a caller that does not read the inputs.
    With `sample_size`, a loader may read only so many records, unless the data must be held against a checkpoint.
    """
    job = Job(recipe, Problems())
    job.problems.add(*known_problems)
    require_within_limits(recipe)
    if recipe.register_path:
        registry.import_user_code(recipe.register_path)
    _check_components(job)
    with job.problems.collect():
        chip_family(chip)
        job.layout = plan_layout(recipe, devices)
    with job.problems.collect():
        choice = choose_model(recipe)
        require_within_limits(choice.config, SETTINGS_KEY)
        job.choice, job.task = choice, choose_task(recipe.task, choice.model_class)
    job.datasets = build_datasets(recipe, job.choice, job.task, job.problems, sample_size)
    if job.choice is None or (recipe.predicts and job.layout is None):
        return job
    on_chip = chip if recipe.context.device_target == "Ascend" else None
    with job.problems.collect():
        job.rows = _within_limits(rows or _shape_of_rows(job), job.layout)
    if job.rows is None:
        return job
    _build_meta_model(job, on_chip)
    if rows is not None:
        for dataset in job.datasets.values():
            dataset.shape = rows
    if not reads_inputs or job.meta_model is None:
        return job
    collect = job.problems.collect
    with collect(), collect(MissingInput, job.missing_weights), collect(NotFetched, job.unfetched_weights):
        _open_weights(job, fetch and not job.problems.found)
    if not job.problems.found:
        if sample_size and (job.resume_candidates or _checkpoint_on_held_out_rows(job)):
            job.datasets = build_datasets(
                recipe, job.choice, job.task, job.problems
            )  # a fingerprint is of every record
        _load_datasets(job)
        implied, job.rows = job.rows, _shape_of_rows(job)
        if job.rows != implied:
            _build_meta_model(job, on_chip)
    return job


def on_one_cpu(job: Job) -> Job:
    """Return the same rows and weights as a job for one CPU device, with nothing recomputed."""
    changes = {"context.device_target": "CPU", "parallel_config.data_parallel": job.layout.dp, "recompute_config": {}}
    recipe = with_overrides(job.recipe, changes)
    return replace(job, recipe=recipe, layout=plan_layout(recipe, 1))


def _check_components(job: Job) -> None:
    recipe = job.recipe
    components = [
        ("trainer", recipe.trainer, "trainer", ("job",)),
        ("wrapper", recipe.runner_wrapper, "runner_wrapper", ("parts",)),
        ("optimizer", recipe.optimizer, "optimizer", ("weights", "kernels", "mesh")),
        ("processor", recipe.processor, "processor", ()),
        *(("callback", callback, f"callbacks.{index}", ()) for index, callback in enumerate(recipe.callbacks)),
    ]
    for kind, component, key, provided in components:
        with job.problems.collect():
            registry.options(kind, component, key, provided)
            if kind == "callback":
                require_known_hooks(registry.lookup(kind, component.type, key), key)
    job.problems.add(*output_dir_problems(recipe))
    if recipe.lr_schedule:
        with job.problems.collect():
            job.rates()
    strategy, section = recipe.parallel.dataset_strategy, recipe.train_dataset or recipe.eval_dataset
    if isinstance(strategy, list) and section and section.input_columns and len(strategy) != len(section.input_columns):
        job.problems.add(
            f"parallel.dataset_strategy: it has {len(strategy)} entries, "
            f"but input_columns lists {len(section.input_columns)} columns."
        )


def _open_weights(job: Job, fetch: bool) -> None:
    job.resume_candidates = resume_candidates(job.recipe)
    if job.resume_candidates:
        return  # which of them is used depends on checksums, which the ranks read together
    job.weights = starting_weights(job.recipe, job.choice.config, job.meta_model, fetch)
    if job.weights.is_pretrained:
        for change in job.choice.changes_from_pretrained:
            logger.warning(change)


def _checkpoint_on_held_out_rows(job: Job) -> Checkpoint | None:
    is_asked = job.recipe.run_mode == "eval" and job.recipe.holds_out
    return job.weights if is_asked and isinstance(job.weights, Checkpoint) else None


def _load_datasets(job: Job) -> None:
    recipe, collect = job.recipe, job.problems.collect
    for key, dataset in job.datasets.items():
        with collect(), collect(MissingInput, job.missing_data):
            dataset.load()
            job.samplers[key] = sampler_for(recipe, key, dataset, job.layout.global_batch)
            if checkpoint := _checkpoint_on_held_out_rows(job):
                require_unseen(recipe, dataset, checkpoint)
        if recipe.holds_out and key not in job.samplers:
            return  # the held-out rows are of the same data, and would fail in the same way
    if recipe.trains and recipe.do_eval is None and any(text.startswith(EVAL) for text in job.missing_data):
        job.missing_data.append(f"do_eval: set it to False to train without evaluating on {EVAL}.")


def _within_limits(rows: RowShape, layout: Layout | None) -> RowShape:
    require_at_most(limits.SEQ_LENGTH, rows.seq_length, "seq_length", "tokens a row")
    if layout:
        key = "runner_config.batch_size"
        require_at_most(limits.BATCH_ROWS, layout.global_batch, key, "rows a step")
        require_at_most(limits.BATCH_TOKENS, layout.global_batch * rows.seq_length, key, "tokens a step")
    return rows


def _shape_of_rows(job: Job) -> RowShape:
    if job.recipe.predicts:
        return RowShape(
            longest_text(job.choice, job.task, job.layout)[0], images=int(job.choice.model_class.takes_images)
        )
    shapes = [dataset.shape for dataset in job.datasets.values()] or [RowShape(job.choice.config.seq_length or 4096)]
    if len(lengths := [shape.seq_length for shape in shapes]) > 1 and lengths[0] != lengths[1]:
        job.problems.add(f"{EVAL}: its seq_length is {lengths[1]}, but that of {TRAIN} is {lengths[0]}.")
    return widest(shapes)


def _build_meta_model(job: Job, chip: str | None) -> None:
    if job.layout is not None:
        with job.problems.collect():
            kernels = job.kernels(chip)
            kernels.is_quiet = True
            parts = job.recipe, job.choice, Mesh(job.layout, connect=False), kernels, job.rows
            job.meta_model = build_predictors(*parts)[0] if job.recipe.predicts else build_network(*parts)
