"""Command-line changes to a recipe: MindFormers' flags, `--a.b.c value`, and `--options a.b=v`."""

import contextlib
import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from mindtrain.config.spellings import translated_override
from mindtrain.config.words import name_in
from mindtrain.config.yaml_text import PATH_ENDINGS, parse_yaml
from mindtrain.errors import InputError

# These flags are short for a nested key. Every top-level key is also a flag, under its own name.
FLAGS = {
    "mode": "context.mode",
    "device_id": "context.device_id",
    "device_target": "context.device_target",
    "epochs": "runner_config.epochs",
    "max_steps": "runner_config.max_steps",
    "learning_rate": "lr_schedule.learning_rate",
    "batch_size": "runner_config.batch_size",
    "gradient_accumulation_steps": "runner_config.gradient_accumulation_steps",
    "sink_mode": "runner_config.sink_mode",
    "train_dataset_dir": "train_dataset.data_loader.dataset_dir",
    "eval_dataset_dir": "eval_dataset.data_loader.dataset_dir",
    "num_samples": "train_dataset.data_loader.num_samples",
    "do_sample": "model.model_config.do_sample",
    "strategy_load_checkpoint": "parallel.strategy_ckpt_load_file",
}
_PROMPTS = "predict_data"
# A key with one of these in it has swallowed its value, as when "--key value" is passed as one word.
_SEPARATOR = re.compile(r"[\s:：＝]")
_BASE64 = re.compile(r"[\w+/-]+==|(?=.*[A-Z+/])[\w+/-]+=")


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Turn command-line words into dotted keys and their values, in the order in which they apply.

    No error repeats a value, because it may be a secret.
    """
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            groups.append(word[2:].split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise InputError("Unexpected argument before the first override. Overrides are written --key value.")
    pairs: list[tuple[str, Any]] = []
    for name, *texts in groups:
        if _SEPARATOR.search(name):
            raise InputError(f"{name_in(f'--{name}')}: a key and its value are two words, or are joined by '='.")
        if name == "options":
            pairs += [_assignment(text, number) for number, text in enumerate(texts, 1)]
        elif name == _PROMPTS and texts:
            pairs.append((name, texts))
        elif len(texts) == 1:
            pairs.append((FLAGS.get(name, name), texts[0]))
        else:
            raise InputError(f"--{name} takes one value, but has {len(texts)}. Booleans are written --{name} True.")
    overrides: dict[str, Any] = {}
    for key, text in pairs:
        overrides.pop(key, None)
        overrides[key] = _prompts(text) if key == _PROMPTS else _value(key, text)
    return overrides


def _assignment(text: str, number: int) -> tuple[str, str]:
    key, sign, value = text.partition("=")
    if not sign or _SEPARATOR.search(key) or _BASE64.fullmatch(text):
        raise InputError(f"--options takes key=value, but word {number} after it is not of that form.")
    return key, value


def _prompts(typed: str | list[str]) -> list[Any]:
    """Keep prompts as they were typed, unless they are a YAML list.

    `[INST] Hello` only starts like one, and is a prompt.
    """
    texts = [typed] if isinstance(typed, str) else typed
    if len(texts) == 1 and texts[0].startswith("["):
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            if isinstance(listed := yaml.load(texts[0], yaml.BaseLoader), list):
                return listed
    return texts


def _value(key: str, text: str) -> Any:
    """Read lists, mappings, numbers and booleans as YAML; anything else stays the text that was typed."""
    is_name = key.endswith(PATH_ENDINGS) and text not in ("None", "null", "''", '""')
    if not text.strip() or (is_name and text[0] not in "[{"):
        return text
    try:
        value = parse_yaml(text)
    except yaml.YAMLError as error:
        if text[0] in "[{":
            # PyYAML's own error quotes the text, so it is kept out of a traceback too.
            mark = getattr(error, "problem_mark", None)
            place = f" The fault is at character {min(mark.index + 1, len(text))} of {len(text)}." if mark else ""
            raise InputError(f"--{key}: the value is not a valid list or mapping.{place}") from None
        return text
    is_plain = isinstance(value, bool | int | float) or text in ("None", "null", "~")
    is_literal = text[0] in "[{'\"" or (is_plain and not re.search(r"[#&!]|---", text))
    return value if is_literal else text


def apply_override(recipe: dict[str, Any], key: str, value: Any) -> None:
    """Set one dotted key, creating missing sections. An index one past a list's end appends."""
    parts = translated_override(key).split(".")
    node: Any = recipe
    for depth, part in enumerate(parts):
        parent = ".".join(parts[:depth])
        slot: int | str = part
        if isinstance(node, list):
            if not part.isdecimal() or int(part) > len(node):
                raise InputError(f"--{key}: {parent} is a list of {len(node)}, so '{part}' is not an index in it.")
            slot = int(part)
            node.extend([None] * (slot == len(node)))
        elif isinstance(node, dict):
            node.setdefault(part, None)
        else:
            raise InputError(f"--{key}: {parent} is a single value, with no keys in it.")
        if depth == len(parts) - 1:
            node[slot] = copy.deepcopy(value)  # A later override may set a key inside it.
        elif node[slot] is None:
            node[slot] = [] if parts[depth + 1] == "0" else {}
        node = node[slot]


def value_at(values: Any, key: str) -> Any:
    """Return what a dotted key holds, or None if it is absent."""
    for part in key.split("."):
        if isinstance(values, list) and part.isdecimal() and int(part) < len(values):
            values = values[int(part)]
        else:
            values = values.get(part) if isinstance(values, Mapping) else None
    return values
