"""What a checkpoint, and the output folder, say of the run that wrote them."""

import contextlib
import math
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from mindtrain import registry
from mindtrain.checkpoint.manifest import Health, ModelRecord, Progress, Ranking
from mindtrain.config.offload import OPTIMIZER_KEYS
from mindtrain.config.schema import Component
from mindtrain.config.sections import Recipe
from mindtrain.data.templates.base import taught_with
from mindtrain.tasks.building import task_section
from mindtrain.tasks.counting import parameter_count, trainable_count, training_flops
from mindtrain.training.describing import description_record
from mindtrain.training.job import TRAIN, Job
from mindtrain.training.state import State


def model_record(job: Job, tokenizer: Any | None) -> ModelRecord:
    choice, named = job.choice, job.recipe.pretrained_model_dir
    special_ids = {key: getattr(tokenizer, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return ModelRecord(
        architecture=registry.name_of("model", choice.model_class),
        config_type=registry.name_of("config", type(choice.config)),
        settings=choice.config.model_dump(mode="json"),
        seq_length=job.rows.seq_length,
        pretrained_model_dir=str(Path(named).resolve()) if named and Path(named).is_dir() else named,
        published=choice.published,
        generation=choice.generation,
        task=task_record(job),
        special_ids=special_ids if tokenizer else {},
        end_token_ids=taught_with(tokenizer).get("end_token_ids", []),
        adaptation=job.meta_model.adaptation,
    )


def task_record(job: Job) -> dict[str, Any] | None:
    return task_with_defaults(job.recipe.task, job) if job.recipe.task else None


def task_with_defaults(asked: Component | None, job: Job) -> dict[str, Any]:
    section = task_section(asked, job.choice.model_class)
    name = registry.name_of("task", registry.lookup("task", section.type, "task.type"))
    record = {"type": name}
    for key, value in registry.options("task", section, "task").items():
        # A value that JSON cannot hold is left out, and an export then builds the task with that key's default.
        with contextlib.suppress(PydanticSerializationError):
            record[key] = to_jsonable_python(value, inf_nan_mode="strings")
    return record


def optimizer_record(recipe: Recipe) -> dict[str, Any]:
    """Return what turns gradients into updates, by recipe key, with defaults. That excludes the rate and loss scale."""
    optimizer = registry.lookup("optimizer", recipe.optimizer.type, "optimizer.type")
    own = registry.options("optimizer", recipe.optimizer, "optimizer", ("weights", "kernels", "mesh"))
    wrapper = registry.options("wrapper", recipe.runner_wrapper, "runner_wrapper", ("parts",))
    record = {
        "optimizer.type": registry.name_of("optimizer", optimizer),
        **{f"optimizer.{key}": value for key, value in own.items() if key not in OPTIMIZER_KEYS},
        **{f"runner_wrapper.{key}": wrapper[key] for key in ("use_clip_grad", "max_grad_norm") if key in wrapper},
        "freeze": recipe.freeze,
    }
    return to_jsonable_python(record, fallback=lambda value: type(value).__name__, inf_nan_mode="strings")


def sizes_record(job: Job, state: State) -> dict[str, Any]:
    """Return the model's name and sizes, for the report. The state is this rank's weights and optimiser state."""
    held = {id(parameter): parameter for tensor in state.tensors.values() for parameter in tensor.parameters}
    return {
        **description_record(job),
        "parameters": parameter_count(job.meta_model),
        "trainable_parameters": trainable_count(job.meta_model),
        "flops_per_token": training_flops(job.meta_model).per_token,
        "state_mib": sum(math.prod(each.shape) * each.itemsize for each in held.values()) / 2**20,
    }


def progress_record(
    job: Job, step: int, scalars: dict[str, float], health: Health, ranking: Ranking | None
) -> Progress:
    _, passes, row = job.samplers[TRAIN].position(step)
    return Progress(
        step=step,
        passes=passes,
        row=row,
        seed=job.recipe.seed,
        global_batch=job.layout.global_batch,
        dataset=job.datasets[TRAIN].fingerprint(),
        scalars=scalars,
        pace=job.pace,
        health=health.model_copy(),
        ranking=ranking.model_copy() if ranking else None,
    )
