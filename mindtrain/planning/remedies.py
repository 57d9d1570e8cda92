"""For a job that does not fit: changes to its recipe with which, by the estimate, it would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import SEMI_AUTO_PARALLEL
from mindtrain.errors import InputError
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.parallel.cards import CardMemory
from mindtrain.parallel.layout import CARDS_A_SERVER, plan_layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.planning.memory import estimate_memory
from mindtrain.tasks.building import build_network
from mindtrain.training.job import Job

_MOST_DEVICES = 1024


@dataclass(frozen=True)
class Remedy:
    overrides: dict[str, Any]
    devices: int
    total_mib: int
    memory_cap_mib: float

    @property
    def fits(self) -> bool:
        return self.total_mib <= self.memory_cap_mib

    def __str__(self) -> str:
        flags = " ".join(f"--{key} {value}" for key, value in self.overrides.items())
        return f"{flags} ({self.devices} device(s), an estimated {self.total_mib:,} MiB each)"


def remedies(job: Job, chip: str) -> list[Remedy]:
    """Return the first layout found that fits, and a way to train fewer weights on the same devices if there is one."""
    tried = (_tried(job, chip, overrides, {}) for overrides in _ever_leaner(job, chip))
    found = [next((remedy for remedy in tried if remedy and remedy.fits), None)]
    if lighter := getattr(job.choice.config, "lighter_settings", None):
        found.append(_tried(job, chip, {}, lighter))
    return [remedy for remedy in found if remedy and remedy.fits]


def _ever_leaner(job: Job, chip: str) -> Iterator[dict[str, Any]]:
    """Yield the overrides so far after each further step. What needs no more devices comes first."""
    recipe, degrees = job.recipe, job.recipe.parallel_config
    switches = {
        "use_parallel": recipe.use_parallel,
        "parallel.enable_parallel_optimizer": recipe.parallel.enable_parallel_optimizer or not recipe.trains,
        "recompute_config.recompute": recipe.recompute_config.recompute is True or not recipe.trains,
    }
    overrides: dict[str, Any] = {}
    for key in (key for key, is_on in switches.items() if not is_on):
        yield (overrides := overrides | {key: True})
    if recipe.parallel.parallel_mode != SEMI_AUTO_PARALLEL:
        overrides |= {"parallel.parallel_mode": 1}
    tensor, stages = degrees.model_parallel, degrees.pipeline_stage
    while tensor * stages * degrees.data_parallel * degrees.context_parallel < _MOST_DEVICES:
        wider = overrides | {"parallel_config.model_parallel": 2 * tensor}
        if 2 * tensor <= CARDS_A_SERVER and _tried(job, chip, wider, {}):
            tensor, overrides = 2 * tensor, wider
        else:
            stages *= 2
            overrides = overrides | {"parallel_config.pipeline_stage": stages}
            overrides |= {"parallel_config.micro_batch_num": stages} if degrees.micro_batch_num < stages else {}
        yield overrides


def _tried(job: Job, chip: str, overrides: dict[str, Any], settings: dict[str, Any]) -> Remedy | None:
    """`settings` are the model's. Return None if the job cannot be laid out like that."""
    choice = replace(job.choice, config=job.choice.config.model_copy(update=settings))
    kernels = job.kernels(chip)
    kernels.is_quiet = True
    try:
        recipe = with_overrides(job.recipe, overrides)
        layout = plan_layout(recipe, None)
        meta_model = build_network(recipe, choice, Mesh(layout, connect=False), kernels, job.rows)
        cap = CardMemory.of(recipe, chip, layout).cap_mib
    except InputError:
        return None
    stages = estimate_memory(replace(job, recipe=recipe, layout=layout, choice=choice, meta_model=meta_model))
    overrides = overrides | {f"{SETTINGS_KEY}.{key}": value for key, value in settings.items()}
    return Remedy(overrides, layout.ranks, max(stage.total_mib for stage in stages), cap)
