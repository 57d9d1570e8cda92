"""Other ways in which a recipe may write a key, and their translation into the keys that the package reads.

MindFormers' recipes and PanGu-alpha's arguments give some settings under another name, or in another section.
A model's config class lists the other names of its own keys, in its `spellings`.
"""

from typing import Any

from mindtrain.config.schema import Section
from mindtrain.errors import Problems

TOP_LEVEL_SPELLINGS = {"profiler_level": "profile_level"}
MEGATRON_LOADER_SPELLINGS = {"random_seed": "seed"}
DATA_PATHS = ("dataset_dir", "data_files", "annotation_file", "dataset_files", "dataset_path")
"""The names under which the loaders take the path of their data."""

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


def translated_override(key: str) -> str:
    """Return the dotted key that an override sets. One that names a task's copy of a dataset sets the dataset."""
    for task, dataset in _DATASET_OF_TASK.items():
        key = key.replace(f"{task}.{_COPY_OF_DATASET}", dataset)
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
