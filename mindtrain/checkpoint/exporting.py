"""A checkpoint as a folder that transformers loads."""

import json
import logging
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindtrain import hub, registry
from mindtrain.checkpoint import store
from mindtrain.checkpoint.exported_tensors import ExportedTensors
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import TOKENIZER_FOLDER, ModelRecord
from mindtrain.checkpoint.tensor_file import ITEM_BYTES, write_tensors
from mindtrain.config.schema import parse
from mindtrain.errors import InputError, MindtrainError
from mindtrain.models.base import ModelConfig
from mindtrain.models.building import unsplit_outline
from mindtrain.models.weight_table import Export

logger = logging.getLogger(__name__)

DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
SHARD_BYTES = 5 * 10**9
_STALE_KEYS = ("auto_map", "rope_parameters", "layer_types", "transformers_version", "_name_or_path")
_NOT_TOKENIZER_FILES = ("config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json")


def export(
    source: Path,
    target: Path,
    dtype: str | None = None,
    tokenizer: str = "",
    shard_bytes: int = SHARD_BYTES,
    upstream_names: bool = False,
) -> Path:
    """Export the newest checkpoint at `source`, and return it. `target` appears only once it is whole."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists and is not empty. Export to a new folder.")
    if (folder := store.result_at(source)) is None:
        raise InputError(f"{source} is not a complete checkpoint, nor a folder that holds one.")
    checkpoint = Checkpoint(folder)
    record = checkpoint.manifest.model
    config_class = registry.lookup("config", record.config_type, f"{folder} (try --register_path)")
    config: ModelConfig = parse(config_class, record.settings, str(folder))
    model = unsplit_outline(registry.lookup("model", record.architecture, f"{folder} (try --register_path)"), config)
    checkpoint.fitted_to(model)
    plan, dtype = model.weight_table.export(), dtype or config.params_dtype
    rename = getattr(model.weight_table, "upstream_name", None) if upstream_names else str
    if rename is None:
        raise InputError(f"--names: MindFormers' names are written only for Mllama, not for {record.architecture}.")
    for warning in () if upstream_names else plan.warnings:
        logger.warning(warning)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            (draft := Path(scratch) / "model").mkdir()
            _copy_tokenizer(checkpoint, tokenizer, draft)
            tensors = ExportedTensors(checkpoint, model, plan, fits_float16=dtype == "float16")
            _write_weights(tensors, rename, DTYPES[dtype], shard_bytes, draft)
            _write_json(draft / "config.json", _settings(record, plan, dtype))
            draft.replace(target.resolve())
    except OSError as error:
        raise MindtrainError(f"Cannot write {target}: {error.strerror}.") from None
    return folder


def _settings(record: ModelRecord, plan: Export, dtype: str) -> dict[str, Any]:
    """Lay what the model decides over the pretrained config.json, and over each config nested in that."""

    def laid_over(published: dict[str, Any], decided: dict[str, Any], is_text: bool) -> dict[str, Any]:
        kept = {key: value for key, value in published.items() if key not in _STALE_KEYS}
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


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


def _copy_tokenizer(checkpoint: Checkpoint, name: str, target: Path) -> None:
    """Copy the named tokenizer; or the one that the run used; or its pretrained folder's."""
    record, saved = checkpoint.manifest.model, checkpoint.folder / TOKENIZER_FOLDER
    folders = [hub.model_folder(name, hub.TOKENIZER_FILES, "--tokenizer")] if name else [saved] * saved.is_dir()
    if not folders and record.pretrained_model_dir:
        try:
            folders = [hub.model_folder(record.pretrained_model_dir, hub.TOKENIZER_FILES)]
        except InputError as error:
            logger.warning(str(error))
    for file in {file for folder in folders for pattern in hub.TOKENIZER_FILES for file in folder.glob(pattern)}:
        if file.name not in _NOT_TOKENIZER_FILES:
            shutil.copyfile(file, target / file.name)
    if not any(target.glob("tokenizer*")):
        if name:
            raise InputError(f"--tokenizer: '{name}' has no tokenizer files.")
        logger.warning("The run used no tokenizer, so the export has none. Name one with --tokenizer.")
    if record.generation:
        _write_json(target / "generation_config.json", _stopping_at_trained_eos(record.generation, record))


def _stopping_at_trained_eos(settings: dict[str, Any], record: ModelRecord) -> dict[str, Any]:
    trained, stated = record.special_ids.get("eos_token_id"), settings.get("eos_token_id")
    stops = [] if stated is None else stated if isinstance(stated, list) else [stated]
    return settings if trained is None or trained in stops else settings | {"eos_token_id": [trained, *stops]}


def _write_weights(
    tensors: ExportedTensors, rename: Callable[[str], str], dtype: str, shard_bytes: int, target: Path
) -> None:
    renamed = {rename(name): name for name in tensors.shapes}
    sizes = {name: math.prod(tensors.shapes[renamed[name]]) * ITEM_BYTES[dtype] for name in renamed}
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
            write_tensors(target / file, shapes, lambda name: tensors.fetch(renamed[name]), dtype), file
        )
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        _write_json(target / "model.safetensors.index.json", index)
