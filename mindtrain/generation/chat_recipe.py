"""The recipe of a chat, worked out from nothing but the folder or hub name that holds the model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain import hub, registry
from mindtrain.checkpoint import store
from mindtrain.checkpoint.adapted import AdaptedCheckpoint
from mindtrain.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER, ModelRecord, Origin, read_manifest
from mindtrain.checkpoint.merging import MergedWeights
from mindtrain.checkpoint.opening import Opener, checkpoint_named
from mindtrain.config.generation import GenerationKeys
from mindtrain.config.recipe import recipe_from, with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.models.adaptation import EMBEDDING, HEAD
from mindtrain.models.base import SETTINGS_KEY, ModelConfig
from mindtrain.models.published import read_object
from mindtrain.models.selection import choose_model
from mindtrain.tasks.building import choose_task
from mindtrain.training.job import Job, with_meta_model

_USUAL_CONTEXT = 4096
_USUAL_NEW_TOKENS = 1024
_POSITIONS = "max_position_embeddings"
_OF_THE_RUN = {*GenerationKeys.model_fields, "checkpoint_name_or_path", "offset", "pp_interleave_num"}
"""These settings of a checkpoint were chosen for its run's evaluations, inputs and layout, and not for its model."""

_Values = dict[str, Any]


def chat_recipe(name: str, overrides: Mapping[str, Any]) -> Recipe:
    """`name` is a run's output folder, a checkpoint, or the folder or hub name of a model or of a PEFT adapter."""
    if register_path := overrides.get("register_path"):
        registry.import_user_code(str(register_path))
    if checkpoint := checkpoint_named(name):
        values = _of_checkpoint(checkpoint, overrides)
    else:
        values = _of_published(name, overrides)
    recipe = recipe_from(values | {"run_mode": "predict", "predict_batch_size": 1}, overrides)
    if not recipe.predicts or recipe.predict_batch_size != 1 or recipe.predict_data:
        raise InputError("chat reads its turns from stdin. Leave out run_mode, predict_data and predict_batch_size.")
    choice = choose_model(recipe)
    is_classifier = "ForSequenceClassification" in str(choice.published.get("architectures"))
    if is_classifier or choose_task(recipe.task, choice.model_class).scores_texts:
        raise _only_scores(name)

    config, defaults = choice.config, {}
    if not {"seq_length", f"{SETTINGS_KEY}.seq_length"} & overrides.keys():
        usual = max(_USUAL_CONTEXT, config.seq_length or 0, config.max_decode_length or 0)
        defaults["seq_length"] = min(usual, config.longest_row or usual)
    if not config.max_new_tokens:
        defaults[f"{SETTINGS_KEY}.max_new_tokens"] = _USUAL_NEW_TOKENS
    return with_overrides(recipe, defaults)


def _only_scores(name: str) -> InputError:
    return InputError(
        f"{name} is a reward model or a classifier: it scores texts, and writes none. "
        "To score with it, use `mindtrain run --run_mode predict` and its recipe."
    )


def _of_checkpoint(folder: Path, overrides: Mapping[str, Any]) -> _Values:
    """The manifest describes the model, so the folder that the run started from is needed only as an adapter's base."""
    record = read_manifest(folder / MANIFEST).model
    named = {"config": record.config_type, "model": record.architecture, "task": (record.task or {}).get("type")}
    for kind, type_name in named.items():
        if type_name:
            registry.lookup(kind, type_name, f"{folder} (try --register_path)")
    model = {"model_config": _settings_of(record), "arch": {"type": record.architecture}}
    values: _Values = {"load_checkpoint": str(folder), "model": model, "task": record.task}
    saved = folder / TOKENIZER_FOLDER
    tokenizer = str(saved) if saved.is_dir() else overrides.get("pretrained_model_dir", record.pretrained_model_dir)
    if tokenizer and "processor.tokenizer.type" not in overrides:
        values["processor"] = {"tokenizer": {"pretrained_model_dir": tokenizer}}
    return values


def _settings_of(record: ModelRecord) -> _Values:
    settings = {key: value for key, value in record.settings.items() if key not in _OF_THE_RUN}
    stated = [each.get("eos_token_id") for each in (record.settings, record.generation, record.special_ids)]
    ends = {token for ids in (*stated, record.end_token_ids) if ids is not None for token in np.ravel(ids).tolist()}
    settings |= {"type": record.config_type, "eos_token_id": sorted(ends)}
    settings["seq_length"] = settings.get("seq_length") or record.seq_length
    # Most families' positions are not recorded. A model that was trained from scratch knows only those of its rows.
    positions = record.published.get(_POSITIONS)
    config_class: type[ModelConfig] = registry.lookup("config", record.config_type, SETTINGS_KEY)
    if (positions or not record.published) and _POSITIONS not in config_class.spellings:
        settings[_POSITIONS] = max(positions or 0, record.seq_length)
    return settings


def _of_published(name: str, overrides: Mapping[str, Any]) -> _Values:
    if (path := Path(name).expanduser()).is_file():
        raise InputError(f"{name} is a file. Name the folder of a run, a checkpoint, a model or an adapter.")
    folder = hub.model_folder(name, hub.CONFIG_FILES, "FOLDER")
    has_model = (folder / "config.json").is_file()
    if (folder / hub.ADAPTER_FILE).is_file():
        adapter = read_object(folder / hub.ADAPTER_FILE)
        if adapter.get("task_type") == "SEQ_CLS":
            raise _only_scores(name)
        base = name if has_model else adapter.get("base_model_name_or_path") or ""
        if not base and "pretrained_model_dir" not in overrides:
            raise InputError(f"The adapter in {name} does not name its base. Give that as --pretrained_model_dir.")
        return {"pretrained_model_dir": base, "pet_config": {"adapter_dir": name}}
    if store.is_unfinished(path) or store.lacks_manifest(path):
        raise InputError(f"{name} has no manifest: the checkpoint was never completed, or was copied in part.")
    if not has_model:
        raise InputError(
            f"{name} holds no checkpoint, no config.json and no {hub.ADAPTER_FILE}. Name the output folder of a run "
            "that has saved, one of its checkpoints, or the folder of a model or an adapter."
        )
    return {"pretrained_model_dir": name}


def with_untied_adapter(job: Job, chip: str) -> Job | None:
    """If a checkpoint adapts a tied head or embedding, return the job with its weights, and a table for each.

    A checkpoint's adapter is merged into its base as that is loaded, which one shared table could not hold.
    """
    recipe, config = job.recipe, job.choice.config
    folder = checkpoint_named(recipe.load_checkpoint)
    if not folder or recipe.pet_config or not getattr(config, "tie_word_embeddings", False):
        return None
    plan = read_manifest(folder / MANIFEST).model.adaptation
    if {EMBEDDING, HEAD}.isdisjoint(plan.targets):
        return None
    moved = Origin(key="pretrained_model_dir", name=recipe.pretrained_model_dir)
    opener = Opener(job.meta_model, recipe.output_path)
    adapted = AdaptedCheckpoint(folder, opener, config, moved if moved.name else None)
    choice = replace(job.choice, config=config.model_copy(update={"tie_word_embeddings": False}))
    return with_meta_model(replace(job, choice=choice, weights=MergedWeights(adapted, job.meta_model, plan)), chip)
