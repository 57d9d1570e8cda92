"""`check`'s advice for a job that does not fit: flags with which, by the estimate, it would.

The layouts come from the search that `plan` uses. Each is then applied to the recipe and estimated as `check` would
estimate it, so a user who runs `check` again with the flags gets the figure that was promised.
"""

import itertools
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mindtrain.config.parallelism import DATA_PARALLEL, SEMI_AUTO_PARALLEL
from mindtrain.config.recipe import with_overrides
from mindtrain.errors import InputError
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.parallel.cards import CardMemory
from mindtrain.parallel.layout import plan_layout
from mindtrain.planning.memory import estimate_memory
from mindtrain.planning.plan import Plan
from mindtrain.planning.search import Search, without_layout
from mindtrain.training.job import Job, JobProblems, with_meta_model

_LORA = {"pet_config.pet_type": "lora"}
_CLUSTER_SIZES = [2**power for power in range(11)]
_PLANS_TRIED_A_SIZE = 3
_MODE_NUMBERS = {DATA_PARALLEL: 0, SEMI_AUTO_PARALLEL: 1}


@dataclass(frozen=True)
class Remedy:
    overrides: dict[str, Any]
    devices: int
    global_batch_size: int
    total_mib: int
    memory_cap_mib: float

    def describe(self, job: Job) -> str:
        flags = " ".join(f"--{key} {_as_typed(value)}" for key, value in self.overrides.items())
        is_same_batch = self.global_batch_size == job.layout.global_batch
        batch = "" if is_same_batch else f", at a global batch of {self.global_batch_size}"
        return f"{flags} ({self.devices} device(s), an estimated {self.total_mib:,} MiB each{batch})"


def remedies(job: Job, chip: str) -> list[Remedy]:
    """Return a layout that fits, and ways to train fewer weights on the same devices, as far as there are any."""
    tried = (_if_it_fits(job, chip, overrides) for overrides in _layout_changes(job, chip))
    found = [next(filter(None, tried), None)]
    if lighter := job.choice.config.lighter_settings:
        settings = {f"{SETTINGS_KEY}.{key}": value for key, value in lighter.items()}
        tried = (_if_it_fits(job, chip, settings | overrides) for overrides in _ways_to_keep_less(job))
        found.append(next(filter(None, tried), None))
    return list(filter(None, [*found, _with_lora(job, chip)]))


def _adapted(job: Job, chip: str) -> Job | None:
    """Return the job with an adapter, if it starts from trained weights and has none yet."""
    recipe = job.recipe
    is_tuning = recipe.run_mode == "finetune" or (recipe.trains and recipe.load_checkpoint)
    return _changed(job, chip, _LORA) if is_tuning and not recipe.pet_config else None


def _with_lora(job: Job, chip: str) -> Remedy | None:
    if (adapted := _adapted(job, chip)) is None:
        return None
    planned = (_changes_for(job, plan) for plan in _plans(adapted, chip, may_grow=False))
    tried = (_if_it_fits(job, chip, _LORA | changes) for changes in itertools.chain(_ways_to_keep_less(job), planned))
    return next(filter(None, tried), None)


def fits_with_lora(search: Search, devices: int) -> bool:
    adapted = _adapted(search.job, search.chip)
    return adapted is not None and any(Search(adapted, search.global_batch, search.chip).ranked(devices))


def on_same_devices(job: Job, chip: str) -> Remedy | None:
    """Return the quickest layout that fits the job's own devices at its own global batch, if there is one."""
    tried = (_if_it_fits(job, chip, _changes_for(job, plan)) for plan in _plans(job, chip, may_grow=False))
    return next(filter(None, tried), None)


def _ways_to_keep_less(job: Job) -> Iterator[dict[str, Any]]:
    """Yield ever slower changes that keep the devices and the global batch."""
    yield {}
    yield {"recompute_config.recompute": True}
    if job.layout.pp == 1:
        steps = job.layout.micro_batches * job.layout.micro_rows
        one_row = {"runner_config.batch_size": 1, "runner_config.gradient_accumulation_steps": steps}
        yield {"recompute_config.recompute": True} | one_row


def _layout_changes(job: Job, chip: str) -> Iterator[dict[str, Any]]:
    if not job.recipe.use_parallel:
        yield {"use_parallel": True}  # The recipe may hold a good layout that is only switched off.
    for plan in _plans(job, chip):
        yield _changes_for(job, plan)


def _changes_for(job: Job, plan: Plan) -> dict[str, Any]:
    return {key: value for key, value in plan.overrides().items() if _present_value(job, key) != value}


def _plans(job: Job, chip: str, may_grow: bool = True) -> Iterator[Plan]:
    """Yield the best plans for the job's own devices, and then, if it `may_grow`, for ever more."""
    single = _changed(job, chip, without_layout(job.recipe))
    if single is None:
        return
    layout, predicts = job.layout, job.recipe.predicts
    search = Search(single, layout.micro_rows if predicts else layout.global_batch, chip)
    sizes = [layout.ranks, *(size for size in _CLUSTER_SIZES if size > layout.ranks and may_grow)]
    for devices in sizes:
        yield from itertools.islice(search.ranked(devices), _PLANS_TRIED_A_SIZE)
    # A small batch has too few rows to fill a pipeline. Changing it changes the run, so it is the last resort.
    for devices in (size for size in sizes if size > layout.global_batch and may_grow and not predicts):
        yield from itertools.islice(search.at_global_batch(devices).ranked(devices), _PLANS_TRIED_A_SIZE)


def _if_it_fits(job: Job, chip: str, overrides: dict[str, Any]) -> Remedy | None:
    if (changed := _changed(job, chip, overrides)) is None:
        return None
    layout = changed.layout
    cap = CardMemory.of(changed.recipe, chip, layout).cap_mib
    peak = max(stage.total_mib for stage in estimate_memory(changed))
    return Remedy(overrides, layout.ranks, layout.global_batch, peak, cap) if peak <= cap else None


def _changed(job: Job, chip: str, overrides: dict[str, Any]) -> Job | None:
    """Return the job with these overrides and the same rows, or None if it cannot be laid out like that."""
    prefix = f"{SETTINGS_KEY}."
    settings = {key.removeprefix(prefix): value for key, value in overrides.items() if key.startswith(prefix)}
    choice = replace(job.choice, config=job.choice.config.model_copy(update=settings))
    try:
        recipe = with_overrides(job.recipe, overrides)
        layout = plan_layout(recipe, None)
    except InputError:
        return None
    changed = with_meta_model(replace(job, recipe=recipe, layout=layout, choice=choice, problems=JobProblems()), chip)
    return None if changed.problems.found else changed


def _present_value(job: Job, key: str) -> Any:
    """Return a key's value in the form in which a plan would write it."""
    if key.startswith(f"{SETTINGS_KEY}."):
        return getattr(job.choice.config, key.removeprefix(f"{SETTINGS_KEY}."))
    if key == "recompute_config":
        return {"recompute": False} | job.recipe.recompute_config.model_dump(exclude_defaults=True)
    value: Any = job.recipe
    for name in key.split("."):
        value = getattr(value, name)
    return _MODE_NUMBERS.get(value, value) if key == "parallel.parallel_mode" else value


def _as_typed(value: Any) -> str:
    return shlex.quote(json.dumps(value)) if isinstance(value, list | dict) else str(value)
