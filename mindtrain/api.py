"""The Python API, which `mindtrain` exports and docs/python.md describes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindtrain.config.recipe import FaultyRecipe, load_recipe, with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError
from mindtrain.registry import register
from mindtrain.versions import check_mindspore

__all__ = ["InputError", "MindtrainError", "load_recipe", "register", "register_with_mindformers", "train"]


def train(recipe: Recipe | str | Path, overrides: Mapping[str, Any] | None = None) -> Path:
    """Do what `mindtrain run` does, in this process, and return the output folder."""
    check_mindspore()
    os.environ.setdefault("GLOG_v", "3")

    from mindtrain.generation.predict import predict
    from mindtrain.runner import run, schedule
    from mindtrain.training.job import require_sound_keys

    try:
        if isinstance(recipe, Recipe):
            loaded = with_overrides(recipe, overrides or {})
        else:
            loaded = load_recipe(recipe, overrides)
    except FaultyRecipe as error:
        raise error.with_those_of(require_sound_keys) from None
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        schedule(loaded)
    else:
        run(loaded, predict if loaded.predicts else None)
    return loaded.output_path


def register_with_mindformers() -> dict[str, str]:
    """Put our causal language models in MindFormers' registry. Return each `model_config.type` with its `arch.type`."""
    check_mindspore()

    from mindtrain.compat.registering import register_models

    return register_models()
