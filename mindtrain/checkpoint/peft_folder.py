"""Reading what a PEFT folder holds. An option that changes what an adapter computes, and that we lack, is refused."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from mindtrain import hub
from mindtrain.checkpoint.tensor_file import StoredTensor, open_tensors
from mindtrain.config.adapters import KEY, Lora
from mindtrain.config.schema import parse
from mindtrain.errors import InputError, MissingInput
from mindtrain.models.adaptation import PeftAdapter

DIR_KEY = f"{KEY}.adapter_dir"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
A, B, TABLE_A, TABLE_B = "lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B"
ROWS = "token_adapter.trainable_tokens_delta"
_TENSOR = re.compile(
    rf"{re.escape(PREFIX)}(.+?)\.(?:({'|'.join(map(re.escape, (A, B, TABLE_A, TABLE_B, ROWS)))})"
    r"|(?:(?:token_adapter\.)?base_layer\.)?([^.]+))"
)
_REPEATS = (".modules_to_save", ".original_module")
"""Beside a grown table that it trained, PEFT saves that table again, and the one that it started from."""
_TABLES = ("embed_tokens", "lm_head", "word_embeddings", "wte")
_PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0, "use_rslora": False}
_READ = (*_PEFT_DEFAULTS, "peft_type", "modules_to_save", "trainable_token_indices", "ensure_weight_tying")
# The tensors themselves say which modules are adapted.
_WITHOUT_EFFECT = (
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "task_type",
    "inference_mode", "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "megatron_core",
    "qalora_group_size", "runtime_config", "eva_config",
)  # fmt: skip
_HARMLESS = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""The other ways to start, such as PiSSA, change the base's weights too."""


class PeftTensors(NamedTuple):
    added: dict[tuple[str, str], StoredTensor]
    """By module and kind."""
    whole: dict[str, StoredTensor]
    """The modules' own weights, under their names in transformers."""


def peft_tensors(folder: Path) -> PeftTensors:
    if not (path := folder / WEIGHTS_FILE).exists():
        if (pickled := path.with_suffix(".bin")).exists():
            raise InputError(
                f"{DIR_KEY}: {pickled} is a PyTorch pickle, which is never opened here. Convert it to safetensors."
            )
        raise MissingInput(f"{DIR_KEY}: {folder} has no {WEIGHTS_FILE}.")
    found = PeftTensors({}, {})
    for name, tensor in open_tensors(path).items():
        if not (parts := _TENSOR.fullmatch(name)) or (parts[3] and ".lora_" in name):
            raise InputError(f"{DIR_KEY}: {path} holds {name}, which is not a tensor of plain LoRA as PEFT saves it.")
        tensor.require_floats()
        if parts[2]:
            found.added[parts[1], parts[2]] = tensor
        elif not parts[1].endswith(_REPEATS):
            found.whole[f"{parts[1]}.{parts[3]}"] = tensor
    return found


def read_peft_folder(name: str) -> PeftAdapter:
    folder = hub.model_folder(name, (WEIGHTS_FILE, *hub.TOKENIZER_FILES), DIR_KEY)
    config = _config_in(path := folder / hub.ADAPTER_FILE)
    _refuse_lacking_options(config, path)
    settings = {key: default if config.get(key) is None else config[key] for key, default in _PEFT_DEFAULTS.items()}
    try:
        lora = parse(Lora, {"lora_rank": settings.pop("r"), **settings})
    except InputError as error:
        raise InputError(*(f"{DIR_KEY}: in {path}, {problem}" for problem in error.problems)) from None
    saved = config.get("modules_to_save") or []
    if not isinstance(saved, list) or not all(isinstance(entry, str) for entry in saved):
        raise InputError(f"{DIR_KEY}: in {path}, modules_to_save should be a list of names.")

    added, whole = peft_tensors(folder)
    if not (modules := frozenset(module for module, kind in added if kind != ROWS)):
        raise InputError(f"{DIR_KEY}: {folder / WEIGHTS_FILE} has none of LoRA's matrices.")
    if config.get("ensure_weight_tying") and any(kind == TABLE_A for _, kind in added):
        raise InputError(
            f"{DIR_KEY}: {path} has ensure_weight_tying with LoRA on the embedding, which is not supported."
        )
    tables = {module: tensor for name, tensor in whole.items() if _is_table(module := name.rpartition(".")[0])}
    token_modules = frozenset(module for module, kind in added if kind == ROWS)
    ids = _token_ids(config.get("trainable_token_indices"), path) if token_modules else ()
    # Releases of PEFT match modules_to_save in different ways, so the modules are those that the file really has.
    whole_modules = frozenset(name.rpartition(".")[0] for name in whole)
    above = {module[: end.start()] for module in whole_modules for end in re.finditer(r"\.|$", module)}
    ties = bool(config.get("ensure_weight_tying"))
    saved = sorted(module for module in above if module.endswith(tuple(saved)))
    return PeftAdapter(
        folder,
        lora,
        modules,
        tuple(saved),
        whole_modules=whole_modules,
        token_modules=token_modules,
        token_ids=ids,
        vocab_size=max([max(ids, default=-1) + 1, *(tensor.shape[0] for tensor in tables.values())]),
        unties=not (ties or tables.keys().isdisjoint(saved)),
    )


def _is_table(module: str) -> bool:
    return module.rpartition(".")[2] in _TABLES


def _config_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise MissingInput(
            f"{DIR_KEY}: {path.parent} has no {path.name}. A run's own checkpoints go in load_checkpoint instead."
        )
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{DIR_KEY}: cannot read {path}: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{DIR_KEY}: {path} is not a JSON object.")
    return config


def _refuse_lacking_options(config: dict[str, Any], path: Path) -> None:
    """Each of PEFT's options is off when it is empty, so one that a later release adds is caught too."""
    if str(config.get("peft_type")).upper() != "LORA":
        raise InputError(f"{DIR_KEY}: {path} has peft_type {config.get('peft_type')}, and only LORA is supported.")
    problems = [
        f"{DIR_KEY}: {path} has {key}: {json.dumps(value)[:80]}, an option of PEFT's that is not supported."
        for key, value in config.items()
        if value and key not in (*_READ, *_WITHOUT_EFFECT) and value not in _HARMLESS.get(key, ())
    ]
    if problems:
        raise InputError(*problems)


def _token_ids(indices: Any, path: Path) -> tuple[int, ...]:
    first, *others = indices.values() if indices and isinstance(indices, dict) else [indices]
    is_ids = isinstance(first, list) and first and all(isinstance(token, int) and token >= 0 for token in first)
    if not is_ids or any(other != first for other in others):
        raise InputError(f"{DIR_KEY}: in {path}, trainable_token_indices should give every table the same token ids.")
    return tuple(first)
