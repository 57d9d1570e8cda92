"""A recipe for a model that has none: instruction tuning with the usual settings, on so many devices.

`default_recipe` reads nothing. `with_default_length` reads the model's config, so it comes after any remote folder is
fetched. `planning.layouts` then finds a layout that fits.
"""

import math
from collections.abc import Mapping
from typing import Any

from mindtrain import registry
from mindtrain.config import adapters
from mindtrain.config.files import SHIPPED, merge, read_recipe
from mindtrain.config.recipe import recipe_from, with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.config.spellings import translated_override
from mindtrain.errors import InputError
from mindtrain.models.selection import ModelChoice, choose_model

USUAL_LENGTH = 4096
_ROWS_A_DEVICE = 4
_LEAST_GLOBAL_BATCH = 32
_HANDLERS = [{"type": "AlpacaInstructDataHandler", "template": "auto"}, {"type": "PackingHandler"}]


def default_global_batch(devices: int) -> int:
    """Several rows a device leave room for the micro-batches of a pipeline."""
    return devices * max(_ROWS_A_DEVICE, math.ceil(_LEAST_GLOBAL_BATCH / devices))


def default_recipe(model: str, devices: int, overrides: Mapping[str, Any]) -> Recipe:
    """Return a data-parallel recipe for a folder or hub name. Any key of `pet_config` brings LoRA's settings."""
    values = read_recipe(SHIPPED / "base" / "instruction_tuning.yaml")
    if asks_for_lora(overrides):
        lora = read_recipe(SHIPPED / "base" / "lora.yaml")
        if names_an_adapter(overrides):
            del lora[adapters.KEY]
        values = merge(values, lora)
    own = {
        "pretrained_model_dir": model,
        "predict_template": "auto",
        "train_dataset": {"data_loader": {"handler": [dict(handler) for handler in _HANDLERS]}},
        "runner_config": {"batch_size": 1, "gradient_accumulation_steps": default_global_batch(devices) // devices},
        "parallel": {"dataset_strategy": None},
        "parallel_config": {"data_parallel": devices, "model_parallel": 1, "use_seq_parallel": False},
    }
    return recipe_from(merge(values, own), overrides)


def with_default_length(recipe: Recipe) -> Recipe:
    """Give a default recipe that has no length the usual one, or all of the model's positions if those are fewer."""
    positions = text_model(recipe).config.longest_row
    if recipe.seq_length or recipe.model.settings.get("seq_length"):
        return recipe
    return with_overrides(recipe, {"seq_length": min(USUAL_LENGTH, positions or USUAL_LENGTH)})


def text_model(recipe: Recipe) -> ModelChoice:
    if recipe.register_path:
        registry.import_user_code(recipe.register_path)
    choice = choose_model(recipe)
    if choice.model_class.takes_images:
        raise InputError(
            f"{recipe.pretrained_model_dir} takes images, and only text models have a default recipe. "
            "Start from a recipe, such as --config mllama/finetune_11b, with --pretrained_model_dir."
        )
    return choice


def asks_for_lora(overrides: Mapping[str, Any]) -> bool:
    keys = (translated_override(key) for key, value in overrides.items() if value is not None)
    return any(key.partition(".")[0] == adapters.KEY for key in keys)


def names_an_adapter(overrides: Mapping[str, Any]) -> bool:
    """An adapter's folder says what the adapter is, so a default recipe must not."""
    return any("adapter_dir" in f"{key} {value}" for key, value in overrides.items())
