"""Fitting a job to virtual cards, or refusing one that this host cannot hold."""

import logging
import os

from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.parallel.cards import CHIP_VARIABLE
from mindtrain.planning.host import host_memory_mib
from mindtrain.planning.memory import estimate_memory
from mindtrain.planning.subject import Subject
from mindtrain.training.job import Job, prepare_job

logger = logging.getLogger(__name__)

_PROCESS_MIB = 700
"""What a rank takes before it holds any of the model."""
_HOST_COPIES = 2
"""Of a card's memory: itself, and then MindSpore's host copies of the state and NumPy's float32 temporaries."""
_USABLE_SHARE = 0.8


def for_virtual_cards(recipe: Recipe, ranks: int) -> Recipe:
    """Call this in a process that runs on them, before any weights or data are fetched."""
    chip = os.environ[CHIP_VARIABLE]
    logger.info(f"Running on {ranks} virtual {chip} card(s). NumPy does their work, so no time here is an NPU's.")
    if recipe.context.device_target != "Ascend":
        logger.info("Running the job for Ascend, whatever the recipe's device_target says.")
    if (level := recipe.context.jit_config.jit_level) != "O0":
        logger.warning(f"Skipped jit_level {level}: virtual cards run only at O0.")
    recipe = with_overrides(recipe, {"context.device_target": "Ascend", "context.jit_config.jit_level": "O0"})
    job = prepare_job(with_local_inputs(recipe, downloads=False), ranks, chip, reads_inputs=False)
    if job.choice is None:  # The model's config may be in a bucket.
        job = prepare_job(with_local_inputs(recipe, downloads=True), ranks, chip, reads_inputs=False)
    job.problems.raise_any()
    refuse_if_too_large(job)
    return recipe


def refuse_if_too_large(job: Job, growth: float = 1) -> None:
    """`growth` is how many times its usual memory the job is going to take."""
    layout, usable = job.layout, host_memory_mib() * _USABLE_SHARE
    processes = (layout.ranks + 1) * _PROCESS_MIB
    if processes > usable:
        raise InputError(
            f"parallel_config: the job is too large for virtual cards: it has {layout.ranks} ranks, and this machine's "
            f"memory holds {max(int(usable // _PROCESS_MIB) - 1, 0)}. `mindtrain rehearse` takes a job of any size."
        )
    cards = sum(stage.total_mib + stage.host_mib for stage in estimate_memory(job)) * layout.stage_ranks
    if (needed := processes + cards * _HOST_COPIES * growth) > usable:
        raise InputError(
            f"model.model_config: the job is too large for virtual cards: {Subject.of(job)} needs about "
            f"{needed / 1024:,.0f} GiB, and this machine can spare {usable / 1024:,.0f}. Keep the layout, and make the "
            "model and seq_length small with overrides."
        )
