"""Which weights are the reference of a task such as DPO. Nothing here touches a device or reads a tensor."""

import logging
from dataclasses import replace

from mindtrain.checkpoint.choosing import starting_weights
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.opening import checkpoint_named
from mindtrain.checkpoint.sources import WeightSource
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.models.selection import ModelChoice
from mindtrain.tasks.base import Task
from mindtrain.tasks.network import Network
from mindtrain.tasks.reference import needs_reference

logger = logging.getLogger(__name__)

KEY = "task.reference_model"


def named_reference(task: Task) -> str:
    return getattr(task, "reference_model", None) or ""


def open_reference(name: str, recipe: Recipe, choice: ModelChoice, model: Network, fetch: bool = True) -> WeightSource:
    """Open weights as a new run would start from them, with `name` as its load_checkpoint."""
    new_run = recipe.model_copy(update={"load_checkpoint": name, "resume_training": False, "run_mode": "train"})
    if name and name == named_reference(model.task):
        choice = replace(choice, adapter=None)  # The adapter that training starts from is no part of another model.
    try:
        return starting_weights(new_run, choice, model, fetch)
    except InputError as error:
        problems = (f"{KEY}: {problem.removeprefix('load_checkpoint: ')}" for problem in error.problems)
        raise type(error)(*problems) from None


def aligned_checkpoint(name: str) -> Checkpoint | None:
    """Return the checkpoint at `name`, if its run had a reference."""
    folder = checkpoint_named(name)
    checkpoint = Checkpoint(folder) if folder else None
    return checkpoint if checkpoint and checkpoint.manifest.reference else None


def require_reference(recipe: Recipe, choice: ModelChoice, model: Network, fetch: bool) -> None:
    """Refuse a new run or an evaluation whose reference is absent, does not fit the model, or is not clear."""
    if recipe.predicts or not needs_reference(model.task):
        return
    if name := named_reference(model.task):
        open_reference(name, recipe, choice, model, fetch)
    elif recipe.trains or aligned_checkpoint(recipe.load_checkpoint):
        return
    elif not (recipe.load_checkpoint or choice.adapter):
        logger.warning(f"{KEY}: it is not set, so the model is its own reference, and every reward will be 0.")
    else:
        evaluated = recipe.load_checkpoint or "the adapter"
        raise InputError(
            f"{KEY}: {evaluated} does not say what it was aligned from, and against itself every reward "
            "would be 0. Name the weights to compare it with."
        )
