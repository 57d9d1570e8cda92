"""`replan_to_fit`: giving a recipe another layout where its own would not run.

A layout that was tuned for MindFormers may not fit here, because updates and gradient sums are kept in float32. The
devices and the global batch stay as they are. Every rank makes the same choice, since the search is only arithmetic.
"""

import logging
from collections.abc import Mapping
from typing import Any

from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.planning.fit import CPU, fit_of, meta_job
from mindtrain.planning.remedies import on_same_devices

logger = logging.getLogger(__name__)

_TO_KEEP = "--replan_to_fit False keeps the recipe's own."


def replanned(recipe: Recipe, devices: int | None, chip: str) -> Recipe:
    """Return the recipe as it is, unless it asks for this, needs it, and there is a layout that fits."""
    changes = changes_to_fit(recipe, devices, chip)
    return with_overrides(recipe, changes) if changes else recipe


def changes_to_fit(recipe: Recipe, devices: int | None, chip: str) -> Mapping[str, Any]:
    if not recipe.replan_to_fit or recipe.context.device_target == CPU:
        return {}
    job = meta_job(recipe, devices, chip)
    problems = job.problems.found
    if None in (job.layout, job.choice, job.rows) or not all(each.startswith("parallel_config") for each in problems):
        return {}  # Another layout would not help, and the problems are reported when the job is prepared.
    if not problems and fit_of(job, chip, 1).fits:
        return {}
    if (remedy := on_same_devices(job, chip)) is None:
        return {}
    reason = problems[0] if problems else "The recipe's own layout does not fit."
    logger.warning(f"replan_to_fit: {reason} Going on with {remedy.describe(job)}. {_TO_KEEP}")
    return remedy.overrides
