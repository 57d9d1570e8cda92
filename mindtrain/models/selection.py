"""Choosing a recipe's model: config.json from `pretrained_model_dir`, with `model_config` laid over it."""

import functools
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindtrain import registry
from mindtrain.config import llama_family, older_moe
from mindtrain.config.files import merge
from mindtrain.config.schema import parse
from mindtrain.config.sections import Recipe
from mindtrain.config.shipped_models import shipped_sizes
from mindtrain.config.upstream import set_aside
from mindtrain.errors import InputError, MissingInput, Problems
from mindtrain.models.adaptation import PeftAdapter, Vocabulary
from mindtrain.models.base import SETTINGS_KEY, Model, ModelConfig
from mindtrain.models.published import KEY, read_configs, refuse_other_family, refuse_own_code, settings_from

logger = logging.getLogger(__name__)

_Keys = dict[str, Any]


@dataclass(frozen=True)
class ModelChoice:
    model_class: type[Model]
    config: ModelConfig
    changes_from_pretrained: list[str]
    published: dict[str, Any]
    generation: dict[str, Any]
    """The pretrained folder's config.json and generation_config.json, which an export starts from."""
    unfetched: tuple[str, ...] = ()
    """Why those could not be had, where a shipped recipe's sizes stand in. Such a model can be sized, but not run."""
    adapter: PeftAdapter | None = None
    vocabulary: Vocabulary = Vocabulary()
    new_tokens: dict[str, int] = field(default_factory=dict)
    """These three need other files than the model's own, and are filled in as a job is prepared."""


def choose_model(recipe: Recipe) -> ModelChoice:
    choice = _described_by(recipe, recipe.pretrained_model_dir)
    key = "load_checkpoint" if recipe.load_checkpoint else f"{SETTINGS_KEY}.checkpoint_name_or_path"
    weights = recipe.load_checkpoint or choice.config.checkpoint_name_or_path
    if weights and (Path(weights).expanduser() / "config.json").is_file():
        _require_same_maths(recipe, choice.config, key, weights)
    return choice


def _require_same_maths(recipe: Recipe, config: ModelConfig, key: str, folder: str) -> None:
    """A model folder that is named only for its weights still says what they compute."""
    try:
        theirs = _described_by(recipe, folder).config.maths_beyond_shapes()
    except InputError as error:
        raise InputError(*(f"{key}: {problem.removeprefix(f'{KEY}: ')}" for problem in error.problems)) from None
    ours = config.maths_beyond_shapes()
    names = [name for name in ours if name in theirs and theirs[name] != ours[name]]
    if differing := [f"{name} is {theirs[name]}, not {ours[name]}" for name in names]:
        raise InputError(
            f"{key}: in {folder}/config.json, {'; '.join(differing)}. "
            f"Make that folder the {KEY}, or set those keys in {SETTINGS_KEY}."
        )


def _described_by(recipe: Recipe, folder: str) -> ModelChoice:
    problems = Problems()
    settings, whole, generation, unfetched = _settings_and_configs(recipe, folder)
    written = set_aside(settings, SETTINGS_KEY, "model_config", problems)
    older, name = older_moe.as_model_settings(recipe.moe_config), recipe.model.arch and recipe.model.arch.type
    with problems.collect():
        names_its_type = bool(written.get("type") or written.get("model_type"))
        defaults: dict[str, Any] = {}
        if written.get("type") == llama_family.TYPE and name in (None, *llama_family.ARCHITECTURES):
            model_type, written, defaults = llama_family.meant_by(written, older, whole)
            written["type"], name = model_type, None
        config_class = _config_class(written, whole, folder)
        name = name or config_class.architecture
        model_class = registry.lookup("model", name, "model.arch.type")
        # A user's own classes may well be what the folder describes.
        if _is_built_in(config_class) and _is_built_in(model_class):
            refuse_other_family(config_class, whole)
            if not names_its_type:
                refuse_own_code(config_class, whole)
        if older and "num_experts" not in config_class.model_fields:
            raise InputError(f"moe_config.expert_num: {config_class.__name__} has no experts.")
        # A key that has no effect for models in general may still be one of this family's spellings.
        spelt = {key: value for key, value in settings.items() if key in config_class.spellings}
        nested = config_class.from_nested(whole, spelt | written)
        if recipe.run_mode == "finetune":
            defaults = config_class.fine_tuning_defaults | defaults
        config, changes = (nested, []) if nested else _laid_over(config_class, defaults, whole, older, written)
        is_suited = name in (config_class.architecture, *config_class.other_architectures)
        if not is_suited and _is_built_in(model_class):
            raise InputError(f"model.arch.type: {name} cannot be built from a {config_class.__name__}.")
    problems.raise_any()
    return ModelChoice(model_class, config, changes, whole, generation, unfetched)


def _settings_and_configs(recipe: Recipe, folder: str) -> tuple[_Keys, _Keys, _Keys, tuple[str, ...]]:
    """Return the recipe's `model_config`, the folder's config.json and generation_config.json, and why they are absent.

    Where the hub is out of reach, a shipped recipe that names the same model may know its sizes.
    """
    try:
        return recipe.model.settings, *(read_configs(folder) if folder else ({}, {})), ()
    except MissingInput as error:
        if not (shipped := shipped_sizes(folder)):
            raise
        name, sizes = shipped
        _say_once(f"The hub did not supply {folder}, so its sizes are those in the shipped recipe {name}.")
        return merge(sizes, recipe.model.settings), {}, {}, tuple(error.problems)


@functools.cache
def _say_once(message: str) -> None:
    logger.warning(message)


def _is_built_in(registered: type) -> bool:
    return registered.__module__.startswith("mindtrain.")


def _laid_over(
    config_class: type[ModelConfig],
    defaults: dict[str, Any],
    whole: dict[str, Any],
    older: dict[str, Any],
    written: dict[str, Any],
) -> tuple[ModelConfig, list[str]]:
    """Return the config, and how it changes what the pretrained weights compute. Each argument wins over the last."""
    try:
        written = config_class.respell(config_class.from_recipe(written, whole))
    except ValueError as error:
        raise InputError(f"{SETTINGS_KEY}: {error}.") from None
    published = settings_from(config_class, whole, {*older, *written}) if whole else {}
    config = parse(config_class, defaults | published | older | written, SETTINGS_KEY)
    return config, config.changes_from(config_class.model_construct(**published)) if published else []


def _config_class(written: dict[str, Any], published: dict[str, Any], folder: str) -> type[ModelConfig]:
    """Take the keys that name the class out of `written`, and return that class."""
    written.pop("architectures", None)
    type_name, model_type = written.pop("type", None), written.pop("model_type", None)
    if type_name or model_type:
        return registry.lookup("config", str(type_name or model_type), f"{SETTINGS_KEY}.type")
    if "model_type" not in published:
        raise InputError(
            f"{SETTINGS_KEY}.type: give a type, or a pretrained_model_dir whose config.json has a model_type. "
            f"Choose from: {registry.choices('config')}."
        )
    return registry.lookup(
        "config", str(published["model_type"]), f"pretrained_model_dir: model_type in {folder}/config.json"
    )
