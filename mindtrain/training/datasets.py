"""From a recipe's dataset sections to datasets, and from a loaded dataset to the order of its rows."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mindtrain import limits, registry
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.config.mixing import member_sections
from mindtrain.config.sections import Dataset, Recipe
from mindtrain.data import holding_out
from mindtrain.data.causal import FILLER
from mindtrain.data.members import Members, is_sampled, refuse_size, whole_length
from mindtrain.data.mixing import HeldOut, Mixture
from mindtrain.data.sampler import Sampler
from mindtrain.data.source import DataSource
from mindtrain.errors import InputError, Problems
from mindtrain.machine import usable_cores
from mindtrain.models.selection import ModelChoice
from mindtrain.rows import Batch, RowShape
from mindtrain.tasks.base import Task
from mindtrain.tasks.building import has_own_loss
from mindtrain.tasks.network import Network, TaskNetwork
from mindtrain.training.vocabulary import tokenizer_settings

logger = logging.getLogger(__name__)

TRAIN, EVAL = "train_dataset", "eval_dataset"
_ANY_LENGTH = 4096
_OF_PAIRS = ("PreferenceDataset", "ScoredPairDataset", "RewardModelDataset")


def build_datasets(
    recipe: Recipe, choice: ModelChoice | None, task: Task | None, sample_size: int | None, rows: RowShape | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the datasets that the run uses, and the problems of any that cannot be built. Nothing is read yet.

    `rows` is for datasets that will never be loaded. It gives their blank batches the shape of the real ones.
    """
    builder, datasets, problems = _Builder(recipe, choice, task, sample_size), {}, Problems()
    used = (TRAIN,) * recipe.trains + (EVAL,) * recipe.evaluates
    for key in (TRAIN,) if used and recipe.holds_out else used:
        if getattr(recipe, key) is None:
            continue  # This was reported as the recipe was read.
        with problems.collect():
            datasets[key] = builder.build(key)
    if recipe.holds_out and datasets:
        datasets[EVAL] = HeldOut(datasets[TRAIN])
    datasets = {key: dataset for key, dataset in datasets.items() if key in used}
    if rows:
        for dataset in datasets.values():
            dataset.shape = rows
    return datasets, problems.found


def strategy_problems(recipe: Recipe) -> list[str]:
    strategy, section = recipe.parallel.dataset_strategy, recipe.train_dataset or recipe.eval_dataset
    if isinstance(strategy, list) and section and section.input_columns and len(strategy) != len(section.input_columns):
        return [
            f"parallel.dataset_strategy: it has {len(strategy)} entries, "
            f"but input_columns lists {len(section.input_columns)} columns."
        ]
    return []


@dataclass(frozen=True)
class _Builder:
    recipe: Recipe
    choice: ModelChoice | None
    task: Task | None
    sample_size: int | None

    def build(self, key: str) -> Any:
        section = getattr(self.recipe, key)
        source = self._source(key, section)
        if not (section.mix or section.validation_split):
            return self._dataset(source, key)
        sections = member_sections(section, key)
        sources = [self._source(place, own) for place, own in sections.items()]
        if section.validation_split:
            # A handler that shuffles by the run's seed would let another seed hold out other rows.
            sources = [replace(each, seed=0) for each in sources]
        datasets = self._members(sources, source)
        if section.validation_split:
            holding_out.require_rows_apart(datasets, sections)
        return Mixture(source, Members(datasets), shuffles=key == TRAIN)

    def _members(self, sources: list[DataSource], shared: DataSource) -> dict[str, Any]:
        datasets, problems = {}, Problems()
        for source in sources:
            try:
                datasets[source.key] = self._dataset(source, shared.key)
            except InputError as error:
                # Every member inherits a fault in the shared keys. Report it once, under the key where it is written.
                inherited = {text.replace(shared.key, source.key): text for text in self._faults_of(shared)}
                problems.add(*(inherited.get(text, text) for text in error.problems))
        if len(datasets) < len(sources):
            raise InputError(*problems.found)
        return datasets

    def _faults_of(self, source: DataSource) -> list[str]:
        problems = Problems()
        with problems.collect():
            self._dataset(source, source.key)
        return problems.found

    def _source(self, key: str, section: Dataset) -> DataSource:
        recipe = self.recipe
        if section.tokenizer is None:
            keys = registry.build("processor", recipe.processor, "processor").tokenizer_keys
            section = section.model_copy(update={"tokenizer": keys})
        of_model: dict[str, Any] = {"vocab_size": 0}
        if self.choice:
            config = self.choice.config
            of_model = config.model_dump(include={"vocab_size", "seq_length", "ignore_token_id", "eod_reset"})
            of_model["model"] = config
            if section.eod_reset is False and "eod_reset" not in config.model_fields_set:
                of_model["eod_reset"] = False  # What the recipe writes wins over a family's default.
        return DataSource(
            key,
            section,
            **tokenizer_settings(recipe, self.choice),
            seed=recipe.seed,
            conversations=recipe.conversations,
            workers=min(section.num_parallel_workers or 1, usable_cores()),
            sample_size=self.sample_size,
            lengths_vary=recipe.model.is_dynamic or section.dynamic_batch,
            is_length_fixed=recipe.seq_length is not None,
            **of_model,
        )

    def _dataset(self, source: DataSource, key: str) -> Any:
        section = getattr(self.recipe, f"{key}_task")
        # The task overrules the default type, which MindRLHF's recipes name even for pairs, and their type for pairs.
        if self.task and (section.type == Task.dataset or {section.type, self.task.dataset}.issubset(_OF_PAIRS)):
            section = section.model_copy(update={"type": self.task.dataset})
        try:
            dataset = registry.build("dataset", section, f"{key}_task", source=source)
        except InputError as error:
            if self.choice:
                raise
            # The model could not be read, so the seq_length that a dataset falls back on is unknown. A problem that
            # goes away once there is a length only follows from the model's own problem, and is left out.
            with_length = Problems()
            with with_length.collect():
                registry.build("dataset", section, f"{key}_task", source=replace(source, seq_length=_ANY_LENGTH))
            raise InputError(*(problem for problem in error.problems if problem in with_length.found)) from None
        if not (self.task and self.choice) or has_own_loss(self.choice.model_class):
            return dataset
        if not _columns_of(registry.lookup("dataset", self.task.dataset, "task")) <= _columns_of(dataset):
            tasks: dict[str, Any] = registry.registered("task")
            alike = _OF_PAIRS if section.type in _OF_PAIRS else (section.type,)
            suited = [name for name, task in tasks.items() if task.dataset in alike]
            raise InputError(
                f"task.type: {registry.name_of('task', type(self.task))} cannot learn from a {section.type}."
                + f" That is for {' or '.join(suited)}." * bool(suited)
            )
        return dataset


def _columns_of(dataset: Any) -> set[str]:
    return set(getattr(dataset, "columns", Batch._fields))


def column_problems(network: Network, datasets: Iterable[Any]) -> list[str]:
    """Make an empty row wherever the task reads a column that its dataset does not state, to see that it is there."""
    problems = Problems()
    for dataset in datasets if isinstance(network, TaskNetwork) else ():
        if not set(network.columns) <= _columns_of(dataset):
            with problems.collect():
                network.inputs(dataset.batch([FILLER], np.zeros(0, int)))
    return problems.found


def sampler_for(recipe: Recipe, key: str, dataset: Any, batch: int) -> Sampler:
    is_mixture = isinstance(dataset, Mixture)
    rows = len(dataset) if is_mixture else whole_length(dataset)
    if key == EVAL:
        return Sampler(rows, batch, drop_remainder=False)
    section, shuffles = getattr(recipe, key), not is_mixture and dataset.loader.shuffle
    sampler = Sampler(rows, batch, shuffles, recipe.seed, section.drop_remainder, section.repeat, counts_on=is_mixture)
    held_out = sum(part.size for part in dataset.held_out) if is_mixture else 0
    if not sampler.steps_per_epoch:
        refuse_size(
            f"{key}: its {rows} row(s){f', with {held_out} more held out,' * bool(held_out)} do not fill one global "
            f"batch of {batch}. Lower runner_config.batch_size, or set drop_remainder to False.",
            is_sampled(dataset),
        )
    if (
        not recipe.runner_config.max_steps
        and (steps := sampler.total_steps(recipe.runner_config.epochs)) > limits.STEPS
    ):
        problem = f"runner_config.epochs: that makes {steps:,} steps, and the limit is {limits.STEPS:,}."
        refuse_size(problem, is_sampled(dataset))
    if held_out:
        logger.info(f"{holding_out.KEY}: {held_out:,} rows are held out, and an epoch trains on {rows:,}.")
    if held_out and not recipe.evaluates:
        logger.warning(f"do_eval: it is False, so the rows that {holding_out.KEY} holds out are not evaluated.")
    return sampler


def require_unseen(recipe: Recipe, held_out: HeldOut, checkpoint: Checkpoint) -> None:
    """Refuse to evaluate a checkpoint on held-out rows that it may have been trained on.

    Other data, other packing or another split would hold out other rows than the checkpoint's own run did.
    """
    if TRAIN not in recipe.accept_changes and held_out.rest.fingerprint() != checkpoint.manifest.progress.dataset:
        raise InputError(
            f"{holding_out.KEY}: {checkpoint.folder} was trained on other rows than this recipe leaves for training, "
            f"so it may have seen the held-out ones. Give {TRAIN} and seq_length as that run had them; or evaluate "
            f"all the same with --accept_changes {TRAIN}."
        )
