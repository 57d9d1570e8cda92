"""Whether a job fits the card or the machine that it is for.

`check` goes by the estimate. A run is refused only by a lower figure, so that no job that would fit is turned away.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mindtrain import registry
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.models.selection import choose_model
from mindtrain.parallel.cards import CardMemory
from mindtrain.parallel.layout import plan_layout
from mindtrain.planning.cpu_estimate import IDLE_PROCESS_MIB, estimate_on_cpu
from mindtrain.planning.host import host_memory_mib, swap_mib
from mindtrain.planning.memory import StageMemory, estimate_memory
from mindtrain.planning.offload import host_problems
from mindtrain.planning.oversized import oversized_refusal
from mindtrain.planning.subject import Subject
from mindtrain.training.job import Job, prepare_job
from mindtrain.training.job_limits import require_within_limits

CPU = "CPU"
_CERTAIN_SHARE = 0.5
"""Of what is estimated beyond the state. No measured job has needed so little."""


@dataclass(frozen=True)
class Fit:
    """Every size is for one device: a card, or a CPU worker."""

    subject: Subject
    chip: str
    stages: list[StageMemory]
    least_mib: int
    cap_mib: float
    cap_reason: str
    swap_mib: int = 0

    @property
    def fullest(self) -> StageMemory:
        return max(self.stages, key=lambda stage: stage.total_mib)

    @property
    def fits(self) -> bool:
        return self.fullest.total_mib <= self.cap_mib

    @property
    def cannot_run(self) -> bool:
        return self.least_mib > self.cap_mib + self.swap_mib

    @property
    def shortfall(self) -> str:
        stage = self.fullest
        needs = f"an estimated {stage.total_mib:,} MiB"
        state = f"({stage.state_mib:,} for weights and optimiser state)"
        if self.chip == CPU:
            return (
                f"{SETTINGS_KEY}: the job does not fit this machine. {self.subject} needs {needs} a CPU worker "
                f"{state}, and a worker can have {self.cap_mib:,.0f}: {self.cap_reason}. Make the model, seq_length or "
                "runner_config.batch_size smaller, or use fewer workers or a larger machine."
            )
        return (
            f"The job does not fit: stage {stage.stage} of {self.subject} needs {needs} a device {state}, "
            f"and it can have {self.cap_mib:,.0f} of an {self.chip}: {self.cap_reason}."
        )


def fit_of(job: Job, chip: str, local_workers: int, knows_rows: bool = True) -> Fit:
    """`chip` is for an Ascend job, and `local_workers` for one on CPUs."""
    recipe, subject = job.recipe, Subject.of(job)
    if recipe.context.device_target == CPU:
        stages, host = [estimate_on_cpu(job)], host_memory_mib()
        # The estimate's factors are those of graph mode.
        least = _least_mib(stages[0], knows_rows and recipe.context.mode == 0)
        if local_workers == 1:
            return Fit(subject, CPU, stages, least, host, "this machine's memory", swap_mib())
        reason = f"this machine's {host:,} MiB, shared by {local_workers} workers and their scheduler"
        share = max(host - IDLE_PROCESS_MIB, 0) // local_workers
        return Fit(subject, CPU, stages, least, share, reason, swap_mib() // local_workers)
    card, stages = CardMemory.of(recipe, chip, job.layout), estimate_memory(job)
    least = max(_least_mib(stage, knows_rows) for stage in stages)
    return Fit(subject, card.chip, stages, least, card.cap_mib, card.reason)


def _least_mib(stage: StageMemory, counts_activations: bool) -> int:
    beyond = stage.runtime_mib + stage.activations_mib * counts_activations
    return int(stage.state_mib + _CERTAIN_SHARE * beyond)


def refuse_what_cannot_fit(job: Job, chip: str, local_workers: int, knows_rows: bool = True) -> None:
    if (fit := fit_of(job, chip, local_workers, knows_rows)).cannot_run:
        advice = f" `mindtrain plan --chip {fit.chip} --devices N` finds a parallel_config that does."
        raise InputError(*job.problems.found, fit.shortfall + advice * (fit.chip != CPU and job.recipe.trains))
    if problems := list(host_problems(job.recipe, min(stage.host_mib for stage in fit.stages), local_workers)):
        raise InputError(*job.problems.found, *problems)


def meta_job(recipe: Recipe, devices: int | None, chip: str) -> Job:
    """Prepare a job with no weights and no data. Whatever it has to say is said when it is prepared in full."""
    with silence():
        if recipe.context.device_target == CPU and (refusal := _absurdity(recipe, devices)):
            raise refusal
        return prepare_job(recipe, devices, chip, reads_inputs=False)


def _absurdity(recipe: Recipe, devices: int | None) -> InputError | None:
    if recipe.register_path:
        registry.import_user_code(recipe.register_path)
    try:
        require_within_limits(recipe)
        choice, layout = choose_model(recipe), plan_layout(recipe, devices)
        require_within_limits(choice.config)
    except InputError:
        return None  # these are reported with the job's other problems
    return oversized_refusal(recipe, choice, layout, host_memory_mib() + swap_mib())


def states_its_rows(job: Job) -> bool:
    """Otherwise the data decides how long a row is, and it may be far shorter than a meta model assumes."""
    loaders = (getattr(dataset, "loader", None) for dataset in job.datasets.values())
    is_stated = job.choice.config.seq_length or any(getattr(loader, "seq_length", None) for loader in loaders)
    return bool(is_stated or job.recipe.predicts)


@contextmanager
def silence() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier)
