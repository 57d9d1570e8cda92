"""From a recipe's name and its overrides to a checked `Recipe`, and back to YAML."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mindtrain.config.files import find_recipe, read_recipe, with_fallback_config
from mindtrain.config.mixing import check_mixing
from mindtrain.config.overrides import apply_override
from mindtrain.config.schema import Section, parse
from mindtrain.config.sections import Recipe
from mindtrain.config.upstream import set_aside
from mindtrain.errors import Problems, without_url_secrets

_SECTION_OWNERS = {
    "trainer": "trainer",
    "runner_config": "runner_config",
    "train_dataset": "dataset",
    "eval_dataset": "dataset",
}
_SWITCHES = {
    "use_seq_parallel": ("parallel_config", "use_seq_parallel"),
    "use_select_recompute": ("recompute_config", "select_recompute"),
}
_PANGU_ARGUMENTS = {
    "data_parallel_num": ("parallel_config", "data_parallel"),
    "model_parallel_num": ("parallel_config", "model_parallel"),
    "stage_num": ("parallel_config", "pipeline_stage"),
    "micro_size": ("parallel_config", "micro_batch_num"),
    "word_emb_dp": ("parallel_config", "vocab_emb_dp"),
    "batch_size": ("runner_config", "batch_size"),
}
_SECRET_KEY = re.compile(r"(use_auth_|hf_|access_|session_)?token|storage_options|.*(secret|password|_key)")


def load_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a recipe from a path or a shipped name. `overrides` maps dotted keys to values."""
    values = read_recipe(find_recipe(str(name)))
    for split in ("train", "eval"):
        task = values.get(f"{split}_dataset_task")
        # As in MindFormers, the dataset section wins over the task's copy of it.
        if isinstance(task, dict) and (copy := task.pop("dataset_config", None)):
            values.setdefault(f"{split}_dataset", copy)
    for key, value in (overrides or {}).items():
        apply_override(values, key, value)
    return parse_recipe(values)


def with_overrides(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    values = recipe.model_dump(by_alias=True)
    for key, value in overrides.items():
        apply_override(values, key, value)
    return parse_recipe(values)


def parse_recipe(values: Mapping[str, Any]) -> Recipe:
    problems = Problems()
    kept = set_aside(with_fallback_config(values), "", "", problems)
    for key, owner in _SECTION_OWNERS.items():
        if isinstance(kept.get(key), dict):
            kept[key] = set_aside(kept[key], key, owner, problems)
    _move_layout_keys(kept, problems)
    with problems.collect():
        recipe = parse(Recipe, kept)
        problems.add(*_missing_sections(recipe))
        check_mixing(recipe)
    problems.raise_any()
    return recipe


def _move_layout_keys(values: dict[str, Any], problems: Problems) -> None:
    """Some recipes keep settings of the layout under the model."""
    model = values.get("model")
    settings = model.get("model_config") if isinstance(model, dict) else None
    if isinstance(settings, Section):  # a program may pass a config object
        settings = {"type": type(settings).__name__, **settings.model_dump(exclude_unset=True)}
    if not (isinstance(model, dict) and isinstance(settings, dict)):
        return
    values["model"] = model | {"model_config": (settings := dict(settings))}
    for old, (section, new) in _SWITCHES.items():
        if old in settings and isinstance(target := values.get(section) or {}, dict):
            values[section] = {new: settings.pop(old), **target}
    is_pangu = "pangu" in str(settings.get("type")).lower()
    for old, (section, new) in _PANGU_ARGUMENTS.items() if is_pangu else ():
        if settings.get(old) is None or not isinstance(target := values.get(section) or {}, dict):
            continue
        value = settings.pop(old)
        if target.get(new) is not None and str(target[new]) != str(value) and target[new] != value:
            problems.add(f"model.model_config.{old}: it is {value}, but {section}.{new} is {target[new]}.")
        values[section] = target | {new: value}
        if old in ("data_parallel_num", "model_parallel_num", "stage_num") and str(value) != "1":
            values.setdefault("use_parallel", True)
    prompts_at_once = settings.pop("batch_size", None)
    if values.get("predict_batch_size") is None:
        values["predict_batch_size"] = prompts_at_once


def _missing_sections(recipe: Recipe) -> list[str]:
    needs_eval_dataset = recipe.evaluates and not recipe.holds_out
    needed = {"train_dataset": recipe.trains, "lr_schedule": recipe.trains, "eval_dataset": needs_eval_dataset}
    return [
        f"{key}: this section is required to {'evaluate' if key == 'eval_dataset' else 'train'}."
        for key, is_needed in needed.items()
        if is_needed and getattr(recipe, key) is None
    ]


def dump_recipe(recipe: Recipe) -> str:
    """Return the recipe as YAML that loads again, with defaults filled in and credentials left out."""
    values = _without_secrets(recipe.model_dump(mode="json", by_alias=True, exclude_none=True))
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if not _SECRET_KEY.fullmatch(key)}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return without_url_secrets(value) if isinstance(value, str) else value
