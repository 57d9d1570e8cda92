"""Loading a recipe and its overrides as a validated `Recipe`, and writing one back as YAML."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mindtrain.config.files import find_recipe, read_recipe, with_fallback_config
from mindtrain.config.mixing import check_mixing
from mindtrain.config.older_moe import move_balancing_callback
from mindtrain.config.overrides import apply_override
from mindtrain.config.schema import parse
from mindtrain.config.sections import Recipe
from mindtrain.config.spellings import move_dataset_copies, move_model_keys
from mindtrain.config.upstream import set_aside
from mindtrain.errors import Problems, without_url_secrets

_SECTION_OWNERS = {
    "parallel_config": "parallel_config",
    "moe_config": "moe_config",
    "trainer": "trainer",
    "runner_config": "runner_config",
    "train_dataset": "dataset",
    "eval_dataset": "dataset",
}
_SECRET_KEY = re.compile(r"(use_auth_|hf_|access_|session_)?token|storage_options|.*(secret|password|_key)")


def load_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a recipe from a path or a shipped name. `overrides` maps dotted keys to values."""
    values = read_recipe(find_recipe(str(name)))
    move_dataset_copies(values)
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
    move_balancing_callback(kept, problems)
    for key, owner in _SECTION_OWNERS.items():
        if isinstance(kept.get(key), dict):
            kept[key] = set_aside(kept[key], key, owner, problems)
    move_model_keys(kept, problems)
    with problems.collect():
        recipe = parse(Recipe, kept)
        problems.add(*_missing_sections(recipe))
        check_mixing(recipe)
    problems.raise_any()
    return recipe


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
