"""A checkpoint as a folder that transformers loads."""

import contextlib
import json
import logging
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindtrain import hub, registry
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import TOKENIZER_FOLDER, ModelRecord
from mindtrain.checkpoint.new_folder import new_folder, require_empty
from mindtrain.checkpoint.results import result_at, runs_inside
from mindtrain.checkpoint.tensor_file import ITEM_BYTES, write_tensors
from mindtrain.config.schema import Component, parse
from mindtrain.data.tokenizers.folders import restate_in_place
from mindtrain.errors import InputError, MindtrainError
from mindtrain.export.tensors import ExportedTensors
from mindtrain.export.whole_weights import WholeWeights
from mindtrain.models.base import Model, ModelConfig
from mindtrain.models.weight_table import Export
from mindtrain.tasks.building import unsplit_meta_model

logger = logging.getLogger(__name__)

DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
SHARD_BYTES = 5 * 10**9
_STALE_KEYS = (
    "auto_map",
    "quantization_config",
    "layer_types",
    "rope_parameters",
    "transformers_version",
    "transformers_weights",
    "_name_or_path",
)
_NOT_TOKENIZER_FILES = ("config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json", hub.ADAPTER_FILE)


def export(
    source: Path,
    target: Path,
    dtype: str | None = None,
    tokenizer: str = "",
    shard_bytes: int = SHARD_BYTES,
    upstream_names: bool = False,
    approximate: bool = False,
    base: str = "",
) -> Path:
    """Export the newest checkpoint at `source`, and return it. `target` gets its config.json only once it is whole.

    An adapter is merged into its base. `base` says where that is now, if it has moved.
    """
    require_empty(target)
    checkpoint, model, config = saved_model(source)
    folder, record = checkpoint.folder, checkpoint.manifest.model
    weights = WholeWeights(checkpoint, model, config, base)
    plan, dtype = model.weight_table.export(), dtype or config.params_dtype
    if weights.unties:
        plan = replace(plan, config=plan.config | {"tie_word_embeddings": False})
    plan = replace(plan, config=plan.config | model.task.exported_settings(record.special_ids))
    tensors = ExportedTensors(weights, weights.specs, weights.stored_as, plan, fits_float16=dtype == "float16")
    renamed = {}
    for name in tensors.shapes:
        if (written := model.weight_table.upstream_name(name) if upstream_names else name) is None:
            raise InputError(f"--names: {record.architecture} cannot be written under MindFormers' names.")
        renamed[written] = name
    if not upstream_names:
        plan = _for_transformers(plan, approximate)
    with writing(target, last="config.json") as draft:
        copy_tokenizer(checkpoint, tokenizer, draft)
        _write_weights(tensors, renamed, DTYPES[dtype], shard_bytes, draft)
        weights.require_unchanged_base()
        write_json(draft / "config.json", _settings(record, config, plan, dtype))
    return folder


def saved_model(source: Path) -> tuple[Checkpoint, Model, ModelConfig]:
    """Return the checkpoint that is the result at `source`, and its model without any adapter."""
    if (folder := result_at(source, must_be_final=True)) is None:
        raise InputError(f"{source} is not a complete checkpoint, nor a folder that holds one.{runs_inside(source)}")
    checkpoint = Checkpoint(folder)
    record = checkpoint.manifest.model
    config_class = registry.lookup("config", record.config_type, f"{folder} (try --register_path)")
    config: ModelConfig = parse(config_class, record.settings, str(folder))
    model_class = registry.lookup("model", record.architecture, f"{folder} (try --register_path)")
    if task := record.task and parse(Component, record.task, str(folder)):
        registry.lookup("task", task.type, f"{folder} (try --register_path)")
    return checkpoint, unsplit_meta_model(model_class, config, task or None), config


@contextlib.contextmanager
def writing(target: Path, last: str) -> Iterator[Path]:
    try:
        with new_folder(target, last=last) as draft:
            yield draft
    except OSError as error:
        raise MindtrainError(f"Cannot write {target}: {error.strerror or error}.") from None


def _for_transformers(plan: Export, approximate: bool) -> Export:
    if plan.inexpressible and not approximate:
        raise InputError(*(f"{reason} To accept that, add --approximate." for reason in plan.inexpressible))
    for note in (*plan.inexpressible, *plan.notes):
        logger.warning(note)
    return replace(plan, config=plan.config | plan.nearest)


def _settings(record: ModelRecord, config: ModelConfig, plan: Export, dtype: str) -> dict[str, Any]:
    """Lay what the model decides over the pretrained config.json, and over each config nested in that."""

    def laid_over(published: dict[str, Any], decided: dict[str, Any], is_text: bool) -> dict[str, Any]:
        # Another spelling of a decided key could win over it, and a setting folded into the weights would count twice.
        superseded = {config.spellings.get(key, key) for key in decided}
        superseded |= {*_STALE_KEYS, *config.keys_that_transformers_ignores(published)}
        kept = {key: value for key, value in published.items() if config.spellings.get(key, key) not in superseded}
        if is_text:
            kept = _stopping_at_trained_eos(record.special_ids | kept, record)
            longest = max((kept | decided).get("max_position_embeddings", 0), record.seq_length)
            decided = decided | {"max_position_embeddings": longest}
        return kept | decided | {"dtype": dtype, "torch_dtype": dtype}

    nested = {
        key: laid_over(record.published.get(key) or {}, plan.config[key], key == "text_config")
        for key in ("text_config", "vision_config")
        if key in plan.config
    }
    return laid_over(record.published, plan.config | nested, not nested)


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


def copy_tokenizer(checkpoint: Checkpoint, name: str, target: Path) -> None:
    """Copy the named tokenizer, or else the one that the run used, or else that of its pretrained folder."""
    record, saved = checkpoint.manifest.model, checkpoint.folder / TOKENIZER_FOLDER
    reason = "The run used no tokenizer."
    if name:
        _copy_tokenizer_files(hub.model_folder(name, hub.TOKENIZER_FILES, "--tokenizer"), target)
    elif saved.is_dir():
        # It may also hold further chat templates in a folder, and the code of its class.
        for file in filter(Path.is_file, saved.rglob("*")):
            (copy := target / file.relative_to(saved)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    elif record.pretrained_model_dir:
        try:
            _copy_tokenizer_files(hub.model_folder(record.pretrained_model_dir, hub.TOKENIZER_FILES), target)
        except InputError as error:
            reason = str(error)
    if not any(target.glob("tokenizer*")):
        if name:
            raise InputError(f"--tokenizer: '{name}' has no tokenizer files.")
        logger.warning(f"{reason} The export has none; name one with --tokenizer.")
    if record.generation or record.end_token_ids:
        stated = record.generation or {key: value for key, value in record.special_ids.items() if value is not None}
        write_json(target / "generation_config.json", _stopping_at_trained_eos(stated, record))


def _copy_tokenizer_files(folder: Path, target: Path) -> None:
    for file in {file for pattern in hub.TOKENIZER_FILES for file in folder.glob(pattern)}:
        if file.name not in _NOT_TOKENIZER_FILES:
            shutil.copyfile(file, target / file.name)
    restate_in_place(target)


def _stopping_at_trained_eos(settings: dict[str, Any], record: ModelRecord) -> dict[str, Any]:
    trained, stated = [*record.end_token_ids, record.special_ids.get("eos_token_id")], settings.get("eos_token_id")
    stops = [] if stated is None else stated if isinstance(stated, list) else [stated]
    absent = [token for token in dict.fromkeys(trained) if token is not None and token not in stops]
    return settings | {"eos_token_id": [*absent, *stops]} if absent else settings


def _write_weights(
    tensors: ExportedTensors, renamed: dict[str, str], dtype: str, shard_bytes: int, target: Path
) -> None:
    """`renamed` maps each name to write to the tensor's Hugging Face name."""
    dtypes = {name: "F32" if renamed[name] in tensors.kept_wide else dtype for name in renamed}
    sizes = {name: math.prod(tensors.shapes[renamed[name]]) * ITEM_BYTES[dtypes[name]] for name in renamed}
    shards: list[list[str]] = [[]]
    room = shard_bytes
    for name, size in sizes.items():
        if size > room and shards[-1]:
            shards, room = [*shards, []], shard_bytes
        shards[-1].append(name)
        room -= size
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        shapes = {name: tensors.shapes[renamed[name]] for name in names}
        files |= dict.fromkeys(
            write_tensors(target / file, shapes, lambda name: tensors.fetch(renamed[name]), dtypes), file
        )
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(target / "model.safetensors.index.json", index)
