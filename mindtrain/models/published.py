"""A model folder's config.json, read as transformers reads it. What it asks for and we lack is refused by name."""

import itertools
import json
from pathlib import Path
from typing import Any

from mindtrain import hub, registry
from mindtrain.errors import InputError
from mindtrain.models.base import SETTINGS_KEY, ModelConfig

KEY = "pretrained_model_dir"
_STANDARD_HEADS = (
    "Model", "ForCausalLM", "LMHeadModel", "HeadModel", "ForSequenceClassification", "ForConditionalGeneration",
)  # fmt: skip
_BESIDE_ROPE_SCALING = ("rope_theta", "partial_rotary_factor")
_USUAL_WEIGHT_FILES = (None, "model.safetensors", "model.safetensors.index.json")


def read_configs(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a folder's config.json and its generation_config.json."""
    folder = hub.model_folder(name, hub.CONFIG_FILES)
    path, generation = folder / "config.json", folder / "generation_config.json"
    if not path.exists() and (folder / hub.ADAPTER_FILE).exists():
        raise InputError(
            f"{KEY}: {folder} holds a PEFT adapter and no model. Name its base model here, and this folder in "
            "pet_config.adapter_dir."
        )
    published = read_object(path)
    text = nested if isinstance(nested := published.get("text_config"), dict) else published
    if (published.get("quantization_config") or text.get("quantization_config")) and not fp8_block_of(published):
        raise InputError(
            f"{KEY}: quantization_config in {path} describes quantised weights, of which only block-scaled FP8 can be "
            "read. Use the model's unquantised folder."
        )
    if (weights := published.get("transformers_weights")) not in _USUAL_WEIGHT_FILES:
        raise InputError(
            f"{KEY}: transformers_weights in {path} puts the weights in {weights}. "
            "Remove that key, and set load_checkpoint to that file."
        )
    _restate_rope(text)
    return published, read_object(generation) if generation.exists() else {}


def fp8_block_of(published: dict[str, Any]) -> tuple[int, int] | None:
    """Return the rows and columns that share a scale, if a config.json says that its weights are block-scaled FP8."""
    match published.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    return None


def read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{KEY}: cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{KEY}: {path} is not a JSON object.")
    return values


def _restate_rope(published: dict[str, Any]) -> None:
    """transformers 5 keeps all of RoPE's settings in `rope_parameters`. Put them where transformers 4 has them.

    Model cards tell people to add `rope_scaling` for long texts. It wins in both releases, and the base stays.
    """
    if isinstance(rope := published.get("rope_parameters"), dict):
        scaling = published.get("rope_scaling") or rope
        stated = {"rope_parameters": rope, "rope_scaling": scaling} if isinstance(scaling, dict) else {}
        for (name, values), key in itertools.product(stated.items(), _BESIDE_ROPE_SCALING):
            if values.get(key) is None:
                continue
            if published.get(key) not in (None, values[key]):
                raise InputError(
                    f"{KEY}: {key} and {name} in config.json disagree, and releases of transformers "
                    "differ on which counts. Remove the wrong one."
                )
            published[key] = values[key]
        if stated:
            published["rope_scaling"] = {key: scaling[key] for key in scaling if key not in _BESIDE_ROPE_SCALING}
    if isinstance(scaling := published.get("rope_scaling"), dict):
        is_dynamic = "dynamic" in (scaling.get("rope_type"), scaling.get("type"))
        # Dynamic scaling starts past max_position_embeddings, whatever its own mapping says.
        if is_dynamic or not scaling.get("original_max_position_embeddings"):
            scaling["original_max_position_embeddings"] = published.get("max_position_embeddings")


def refuse_own_code(config_class: type[ModelConfig], published: dict[str, Any]) -> None:
    """Refuse a folder that borrows a family's model_type for a class of its own."""
    family = config_class.__name__.removesuffix("Config")
    standard = {(family + head).lower() for head in _STANDARD_HEADS}
    standard |= {name.lower() for name in config_class.other_architectures}
    named, auto_map = published.get("architectures") or [], published.get("auto_map")
    own = [name for name in (named if isinstance(named, list) else [named]) if str(name).lower() not in standard]
    if isinstance(auto_map, dict):
        copies = standard if config_class.comes_with_code else set()
        own += [
            name
            for kind, name in auto_map.items()
            if kind.startswith("AutoModel") and str(name).rpartition(".")[2].lower() not in copies
        ]
    if own:
        raise InputError(
            f"{KEY}: config.json names the class {own[0]}, which may compute something other than "
            f"{config_class.architecture}. A folder's code is never run. If the maths is the same, set "
            f"{SETTINGS_KEY}.type to {config_class.__name__}."
        )


def refuse_other_family(config_class: type[ModelConfig], published: dict[str, Any]) -> None:
    """Refuse to build one of transformers' other families as ours. Several have Llama's tensors, but not its maths."""
    model_type = str(published.get("model_type") or "")
    if not model_type or model_type in registry.registered("config") or model_type in config_class.same_maths_as:
        return

    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    if model_type in CONFIG_MAPPING_NAMES:
        raise InputError(
            f"{KEY}: model_type in config.json is '{model_type}', a family that {config_class.__name__} does not "
            "compute. Use a folder of a supported family, or add this one with register_path."
        )


def settings_from(config_class: type[ModelConfig], published: dict[str, Any], written: set[str]) -> dict[str, Any]:
    """Return what a config.json says, under our keys. `written` are the keys that the recipe settles itself."""
    fields = config_class.model_fields
    problems = [
        f"{KEY}: config.json has {key}: {json.dumps(published[key])}, but only {json.dumps(matched)} is supported."
        for key, matched in config_class.lacking_keys.items()
        if key not in fields and published.get(key) not in (None, matched)
    ]
    try:
        values = config_class.respell(config_class.from_transformers(published, written))
    except ValueError as error:
        raise InputError(*problems, f"{KEY}: in config.json, {error}.") from None
    problems += [
        f"{KEY}: config.json has {key}: {json.dumps(values[key])}, which transformers ignores. "
        f"Set {SETTINGS_KEY}.{key} to the value that you mean."
        for key, same in config_class.keys_that_transformers_ignores(published).items()
        if key not in written and values.get(key) not in (None, *same)
    ]
    if problems:
        raise InputError(*problems)
    # The rest only concerns transformers' own code, or is ignored by it too.
    # A folder describes a model, and has no say in which files a run reads.
    return {key: value for key, value in values.items() if key in fields and key not in config_class.file_keys}
