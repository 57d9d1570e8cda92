"""The keys that spread a step over the devices, so that it fits their memory."""

from collections.abc import Collection
from typing import Any

from mindtrain.config.overrides import value_at
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.planning.fit import CPU, fit_of, meta_job
from mindtrain.planning.layouts import Layouts

BATCH, ACCUMULATION = "runner_config.batch_size", "runner_config.gradient_accumulation_steps"
MICRO_BATCHES = "parallel_config.micro_batch_num"
_OF_A_LAYOUT = ("parallel_config", "recompute_config", "use_parallel", "parallel.parallel_mode")
_CPU_MICRO_TOKENS = 1024
"""A larger micro-batch is no quicker on a CPU, and only takes more memory."""
_SAME_AS_UNSET = {
    "parallel.pipeline_config.pipeline_interleave": False,
    "recompute_config": {"recompute": False},
    "model.model_config.offset": 0,
}


def layout_keys(recipe: Recipe, devices: int, chip: str, global_batch: int, typed: Collection[str]) -> dict[str, Any]:
    """Return dotted keys. `recipe` has the user's overrides, whose keys are `typed`, and those win over these.

    Where the user has begun to give a layout, there is no search, and data parallelism takes the other devices.
    """
    runner = recipe.runner_config
    micro_rows = runner.batch_size if BATCH in typed else None
    if recipe.context.device_target != CPU and not any(key.startswith(_OF_A_LAYOUT) for key in typed):
        keys = _searched(recipe, devices, chip, global_batch, micro_rows)
    else:
        keys = _filled_in(recipe, devices)
        placed = with_overrides(recipe, {key: value for key, value in keys.items() if key not in typed})
        degrees = placed.parallel_config
        rows = max(global_batch // degrees.data_parallel, 1)
        keys[BATCH] = micro_rows or _micro_rows(placed, devices, chip, rows)
        micro_batches = max(round(rows / keys[BATCH]), degrees.pipeline_stage)
        keys[MICRO_BATCHES if degrees.pipeline_stage > 1 else ACCUMULATION] = micro_batches
    if ACCUMULATION in typed and MICRO_BATCHES in keys:
        keys[MICRO_BATCHES] = runner.gradient_accumulation_steps  # A pipeline counts its micro-batches under this key.
    return keys


def require_fit(recipe: Recipe, devices: int, chip: str) -> None:
    job = meta_job(recipe, devices, chip)
    job.problems.raise_any()
    if not (fit := fit_of(job, chip, devices)).fits:
        raise InputError(fit.shortfall + " --lora needs far less." * (recipe.pet_config is None))


def _searched(recipe: Recipe, devices: int, chip: str, global_batch: int, micro_rows: int | None) -> dict[str, Any]:
    (plan,) = Layouts(recipe, chip, global_batch, micro_rows).best(devices)
    keys = plan.overrides()
    if devices > 1:
        keys |= {"parallel.full_batch": False, "parallel.enable_alltoall": True}
    else:
        keys = {key: value for key, value in keys.items() if not key.startswith("parallel")}
    unset = Recipe().model_dump(by_alias=True)
    return {key: value for key, value in keys.items() if value != _SAME_AS_UNSET.get(key, value_at(unset, key))}


def _filled_in(recipe: Recipe, devices: int) -> dict[str, Any]:
    if devices == 1:
        return {}
    degrees = recipe.parallel_config
    others = degrees.model_parallel * degrees.pipeline_stage * degrees.context_parallel
    keys = {"use_parallel": True, "parallel_config.data_parallel": max(devices // others, 1)}
    if recipe.context.device_target == CPU:
        return keys
    return keys | {"parallel.full_batch": False, "parallel.enable_parallel_optimizer": True}


def _micro_rows(recipe: Recipe, devices: int, chip: str, rows: int) -> int:
    """Return the largest micro-batch that divides a replica's `rows`, and fits. A card's is not searched for here."""
    assert recipe.seq_length
    most = _CPU_MICRO_TOKENS // recipe.seq_length if recipe.context.device_target == CPU else 1
    for size in (size for size in range(min(rows, most), 1, -1) if rows % size == 0):
        job = meta_job(with_overrides(recipe, {BATCH: size}), devices, chip)
        if job.problems.found or fit_of(job, chip, devices).fits:
            return size
    return 1
