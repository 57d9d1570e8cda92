"""Loading a recipe and its overrides as a validated `Recipe`, and writing one back as YAML."""

import contextlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from mindtrain.config import lengths
from mindtrain.config.adapters import with_pet_config_moved
from mindtrain.config.files import find_recipe, read_recipe, with_fallback_config
from mindtrain.config.generation import GenerationKeys
from mindtrain.config.mending import Mended, mend
from mindtrain.config.mixing import check_mixing
from mindtrain.config.older_moe import move_balancing_callback
from mindtrain.config.overrides import apply_override
from mindtrain.config.param_groups import move_grouped_schedule
from mindtrain.config.schema import parse
from mindtrain.config.sections import Recipe
from mindtrain.config.spellings import (
    GENERATION_SECTIONS,
    move_dataset_copies,
    move_model_keys,
    move_run_keys,
    with_prediction_keys_moved,
    without_auto_register,
)
from mindtrain.config.upstream import WITHOUT_EFFECT, set_aside
from mindtrain.errors import InputError, Problems, without_url_secrets

_OWN_OWNERS = (
    "model", "trainer", "runner_config", "context", "context.jit_config", "parallel", "parallel_config",
    "recompute_config", "moe_config", "pet_config",
)  # fmt: skip
_SECTION_OWNERS = {key: key for key in _OWN_OWNERS} | {"train_dataset": "dataset", "eval_dataset": "dataset"}
"""Each section that has keys in the tables of MindFormers' keys, with its name there."""
_LAYOUT_SECTIONS = ("parallel_config", "recompute_config")
_SECRET_KEY = re.compile(r"(use_auth_|hf_|access_|session_)?token|storage_options|.*(secret|password|_key)")


class FaultyRecipe(InputError):
    """The recipe's sections have problems, but what is left of it can still be checked for more."""

    def __init__(self, problems: list[str], rest: Recipe, mended: Mended) -> None:
        super().__init__(*problems)
        self.rest, self._mended = rest, mended

    def with_those_of(self, check: Callable[[Recipe], object]) -> InputError:
        """Return an error that also has the problems that `check` raises for the rest of the recipe."""
        problems = Problems()
        problems.add(*self.problems)
        # The rest may lack a section that every sound recipe has. A failure on that must not hide the real problems.
        with contextlib.suppress(Exception):
            try:
                check(self.rest)
            except InputError as error:
                problems.add(*self._mended.independent(error.problems))
        return InputError(*problems.found)


def load_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a recipe from a path or a shipped name. `overrides` maps dotted keys to values."""
    return recipe_from(read_recipe(find_recipe(str(name))), overrides or {})


def recipe_from(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> Recipe:
    """Return the recipe that these values make, as a file would have them, with the overrides applied."""
    values = with_pet_config_moved(with_prediction_keys_moved(written))
    move_dataset_copies(values)
    is_layout_typed = any(key.startswith(_LAYOUT_SECTIONS) for key in overrides)
    if values.get("replan_to_fit") is None and _is_laid_out_for_mindformers(values) and not is_layout_typed:
        values["replan_to_fit"] = True
    return _overridden(values, overrides)


def _is_laid_out_for_mindformers(values: Mapping[str, Any]) -> bool:
    """A layout with a key that only MindFormers acts on was sized by MindFormers' use of memory, and not by ours."""
    sections = {name: keys for name in _LAYOUT_SECTIONS if isinstance(keys := values.get(name), dict)}
    return any(f"{name}.{key}" in WITHOUT_EFFECT for name, keys in sections.items() for key in keys)


def with_overrides(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    values = recipe.model_dump(by_alias=True)
    # A default that is written out would count as a choice, and contradict a named dataset_strategy.
    if "full_batch" not in recipe.parallel.model_fields_set:
        del values["parallel"]["full_batch"]
    return _overridden(values, overrides)


def _overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> Recipe:
    # The new length goes in first, so that an override of a handler's cut is taken as it was typed.
    if lengths.KEY in overrides:
        values[lengths.KEY] = overrides[lengths.KEY]
    values = lengths.with_one_length(values)
    for key, value in overrides.items():
        apply_override(values, key, value)
    lengths.require_overrides_kept(values, overrides)
    return parse_recipe(values)


def parse_recipe(values: Mapping[str, Any]) -> Recipe:
    problems = Problems()
    rest = Mended(_translated(values, problems), frozenset())
    # Each pass takes out at least one key, or corrects its name, so this ends.
    while True:
        try:
            recipe = parse(Recipe, rest.values)
            break
        except InputError as error:
            problems.add(*rest.independent(error.problems))
            if (mended := mend(rest.values, error.problems, at_any_cost=True)) is None:
                raise InputError(*problems.found) from None
            rest = Mended(mended.values, rest.unsettled | mended.unsettled)
    if "run_mode" in rest.unsettled:
        problems.raise_any()  # What else the recipe needs depends on what it is to do.
    across_sections = _missing_sections(recipe)
    with problems.collect(into=across_sections):
        check_mixing(recipe)
    problems.add(*rest.independent(across_sections))
    if problems.found:
        raise FaultyRecipe(problems.found, recipe, rest)
    return recipe


def _translated(values: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """Return the values under our own keys, without those that the tables of MindFormers' keys have."""
    kept = without_auto_register(with_prediction_keys_moved(with_fallback_config(values)))
    kept = set_aside(with_pet_config_moved(kept), "", "", problems)
    move_balancing_callback(kept, problems)
    move_grouped_schedule(kept, problems)
    for key, owner in _SECTION_OWNERS.items():
        _set_aside_within(kept, key, owner, problems)
    for key in GENERATION_SECTIONS:
        _set_aside_within(kept, key, "model_config", problems)
        with problems.collect():
            parse(GenerationKeys, kept.pop(key, None) or {}, key)
    match kept:
        case {"model": {"model_config": {"type": str(config_class)}}}:
            _set_aside_within(kept, "model.model_config", config_class, problems)
    move_run_keys(kept)
    move_model_keys(kept, problems)
    return lengths.with_one_length(kept)


def _set_aside_within(values: Any, key: str, owner: str, problems: Problems) -> None:
    *outer, name = key.split(".")
    for part in outer:
        values = values.get(part) if isinstance(values, dict) else None
    if isinstance(values, dict) and isinstance(values.get(name), dict):
        values[name] = set_aside(values[name], key, owner, problems)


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
    values = without_secrets(recipe.model_dump(mode="json", by_alias=True, exclude_none=True))
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items() if not _SECRET_KEY.fullmatch(key)}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return without_url_secrets(value) if isinstance(value, str) else value
