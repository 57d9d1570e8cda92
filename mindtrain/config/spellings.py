"""Other ways in which a recipe may write a key, and their translation into the keys that the package reads.

MindFormers' recipes and PanGu-alpha's arguments give some settings under another name, or in another section.
A model's config class lists the other names of its own keys, in its `spellings`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mindtrain.config import adapters
from mindtrain.config.generation import GenerationKeys
from mindtrain.config.schema import Section
from mindtrain.errors import Problems

TOP_LEVEL_SPELLINGS = {"profiler_level": "profile_level"}
DATASET_SPELLINGS = {"eod_token_id": "eod_id"}
MEGATRON_LOADER_SPELLINGS = {"random_seed": "seed"}
DATA_PATHS = ("dataset_dir", "data_files", "annotation_file", "dataset_files", "dataset_path")
"""The names under which the loaders take the path of their data."""

GENERATION_SECTIONS = ("generation", "generation_config")
"""Top-level sections that are laid over the generation keys of `model_config`."""

_TRAINER_SPELLINGS = {"MultiModalToTextGenerationTrainer": "CausalLanguageModelingTrainer"}
_DATASET_OF_TASK = {"train_dataset_task": "train_dataset", "eval_dataset_task": "eval_dataset"}
_COPY_OF_DATASET = "dataset_config"
"""In MindFormers' recipes, each task section repeats its dataset section under this key."""

_MOVED_FOR_ANY_MODEL = {
    "use_seq_parallel": ("parallel_config", "use_seq_parallel"),
    "use_select_recompute": ("recompute_config", "select_recompute"),
}
"""Keys of `model_config`, with the section and key that each stands for. If both are given, that section wins."""

_MOVED_FOR_A_FAMILY = {
    "pangu": {
        "data_parallel_num": ("parallel_config", "data_parallel"),
        "model_parallel_num": ("parallel_config", "model_parallel"),
        "stage_num": ("parallel_config", "pipeline_stage"),
        "micro_size": ("parallel_config", "micro_batch_num"),
        "word_emb_dp": ("parallel_config", "vocab_emb_dp"),
        "batch_size": ("runner_config", "batch_size"),
    },
}
"""More such keys, for the models whose `type` holds the given word. If both are given, they must agree."""

_TURN_ON_PARALLEL = ("data_parallel", "model_parallel", "pipeline_stage")
"""When one of these is moved and is not 1, `use_parallel` defaults to True."""


def move_dataset_copies(values: dict[str, Any]) -> None:
    """Take each dataset section out of its task. As in MindFormers, a top-level section wins over that copy."""
    for task, dataset in _DATASET_OF_TASK.items():
        if isinstance(values.get(task), dict) and (copy := values[task].pop(_COPY_OF_DATASET, None)):
            values.setdefault(dataset, copy)


def with_prediction_keys_moved(values: Mapping[str, Any]) -> dict[str, Any]:
    """Move the prompts and the generation keys to where the package reads them. Any other key stays, to be refused.

    This is done before the overrides as well as after them, so that a flag wins however the file spells its key.
    """
    moved = dict(values)
    if (prompts := moved.pop("input_data", None)) is not None:
        moved["predict_data"] = prompts
    model = moved.get("model") or {}
    if not isinstance(model, dict) or not isinstance(settings := model.get("model_config") or {}, dict):
        return moved
    settings = _with_one_length(settings)
    for name in GENERATION_SECTIONS:
        if isinstance(moved.get(name), dict):
            section = _with_one_length(moved[name])
            known = {key: value for key, value in section.items() if key in GenerationKeys.model_fields}
            settings |= {key: value for key, value in known.items() if value is not None}
            moved[name] = {key: value for key, value in section.items() if key not in known}
    return moved | {"model": model | {"model_config": settings}} if settings else moved


def _with_one_length(keys: dict[str, Any]) -> dict[str, Any]:
    """`max_length` wins, as in MindFormers. Only a recipe's is read, as a config.json often has a stale one."""
    keys = dict(keys)
    if (length := keys.pop("max_length", None)) is not None:
        keys["max_decode_length"] = length
    return keys


def without_auto_register(value: Any) -> Any:
    """MindFormers imports the class that this key names. Here the `type` beside it is ours, or from `register_path`."""
    if isinstance(value, dict):
        return {key: without_auto_register(item) for key, item in value.items() if key != "auto_register"}
    return [without_auto_register(item) for item in value] if isinstance(value, list) else value


def move_run_keys(values: dict[str, Any]) -> None:
    """Translate the trainer's type, and the device's settings that MindFormers also takes in other places."""
    if isinstance(trainer := values.get("trainer"), dict) and str(trainer.get("type")) in _TRAINER_SPELLINGS:
        values["trainer"] = trainer | {"type": _TRAINER_SPELLINGS[trainer["type"]]}
    if not isinstance(context := values.get("context") or {}, dict):
        return
    context, predicts = dict(context), str(values.get("run_mode")).lower() == "predict"
    for key, applies in (("train_precision_sync", not predicts), ("infer_precision_sync", predicts)):
        if (is_on := context.pop(key, values.pop(key, None))) is not None and applies:
            context["deterministic"] = is_on
    if "jit_level" in context and isinstance(jit := context.get("jit_config") or {}, dict):
        context["jit_config"] = {"jit_level": context.pop("jit_level"), **jit}
    values["context"] = context


def layers_of_patterns(setting: Any) -> Any:
    """Return the layers for `select_recompute`, where it names MindFormers' operators by patterns.

    Our layers have other operators, and say themselves which are cheap. So a layer that any pattern covers is chosen.
    """
    if (
        isinstance(setting, list)
        and setting
        and all(isinstance(item, str) and not item.isdecimal() for item in setting)
    ):
        return True
    if not isinstance(setting, dict):
        return setting
    asked = [layers for layers in setting.values() if layers and str(layers).lower() != "false"]
    if not asked or any(str(layers).lower() == "true" for layers in asked):
        return bool(asked)
    try:
        return np.array(asked, int).max(axis=0).tolist()
    except (TypeError, ValueError, OverflowError):
        raise ValueError("should give each pattern True, False, or a number of layers for each stage") from None


def translated_override(key: str) -> str:
    """Return the dotted key that an override sets. One that names a task's copy of a dataset sets the dataset."""
    for task, dataset in _DATASET_OF_TASK.items():
        key = key.replace(f"{task}.{_COPY_OF_DATASET}", dataset)
    for place in adapters.OTHER_PLACES:
        key = key.replace(place, adapters.KEY)
    return key


def move_model_keys(values: dict[str, Any], problems: Problems) -> None:
    """Move the layout and batch settings that some recipes keep under the model into their own sections."""
    model = values.get("model")
    settings = model.get("model_config") if isinstance(model, dict) else None
    if isinstance(settings, Section):  # A program may pass a config object.
        settings = {"type": type(settings).__name__, **settings.model_dump(exclude_unset=True)}
    if not (isinstance(model, dict) and isinstance(settings, dict)):
        return
    values["model"] = model | {"model_config": (settings := dict(settings))}
    for old, (section, new) in _MOVED_FOR_ANY_MODEL.items():
        if old in settings and isinstance(target := values.get(section) or {}, dict):
            values[section] = {new: settings.pop(old), **target}
    model_type = str(settings.get("type")).lower()
    of_family = next((keys for word, keys in _MOVED_FOR_A_FAMILY.items() if word in model_type), {})
    if of_family:
        _move_separator(settings, values)
    runner = values.get("runner_config")
    if settings.get("type") == "PanguAlphaConfig" and isinstance(runner, dict) and runner.get("batch_size"):
        # Under MindFormers' name for the class, the two sizes are apart, as they are for any other model.
        of_family = {old: place for old, place in of_family.items() if old != "batch_size"}
    for old, (section, new) in of_family.items():
        if settings.get(old) is None or not isinstance(target := values.get(section) or {}, dict):
            continue
        value = settings.pop(old)
        if target.get(new) is not None and str(target[new]) != str(value) and target[new] != value:
            problems.add(f"model.model_config.{old}: it is {value}, but {section}.{new} is {target[new]}.")
        values[section] = target | {new: value}
        if new in _TURN_ON_PARALLEL and str(value) != "1":
            values.setdefault("use_parallel", True)
    # Under any other model, `batch_size` is the number of prompts that are answered at once.
    prompts_at_once = settings.pop("batch_size", None)
    if values.get("predict_batch_size") is None:
        values["predict_batch_size"] = prompts_at_once


def _move_separator(settings: dict[str, Any], values: dict[str, Any]) -> None:
    """The id that ends a document belongs to the data. A dataset section that gives its own keeps it."""
    if (eod_id := settings.pop("eod_token_id", None)) is None:
        return
    for key in _DATASET_OF_TASK.values():
        section = values.get(key)
        if isinstance(section, dict) and section.get("eod_id") is None and section.get("eod_token_id") is None:
            values[key] = {name: value for name, value in section.items() if name != "eod_token_id"}
            values[key]["eod_id"] = eod_id
