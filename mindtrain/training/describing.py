"""Saying which model a job trains, for the report and for a run's closing lines."""

from typing import Any

from mindtrain import registry
from mindtrain.checkpoint import description
from mindtrain.errors import without_url_secrets
from mindtrain.tasks.building import has_own_loss, task_section
from mindtrain.training.job import Job


def description_record(job: Job) -> dict[str, Any]:
    recipe, choice, lora = job.recipe, job.choice, job.meta_model.adaptation.lora
    own_loss = has_own_loss(choice.model_class)
    named = recipe.pretrained_model_dir or recipe.load_checkpoint or choice.config.checkpoint_name_or_path
    described = description.Description(
        name=without_url_secrets(named or ""),
        family=registry.name_of("config", type(choice.config)).removesuffix("Config"),
        task="" if own_loss else task_section(recipe.task, choice.model_class).type,
        lora_rank=lora.lora_rank if lora else None,
        generates=not (own_loss or job.task.scores_texts),
    )
    return {description.KEY: described.model_dump()}
