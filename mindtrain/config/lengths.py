"""The top-level `seq_length`, which is written into every section that has a length of its own.

The sections' own lengths are replaced, and not compared, so that one flag changes the length of any recipe.
"""

from collections.abc import Mapping
from typing import Any

from mindtrain.config.overrides import value_at
from mindtrain.config.schema import Count, Section, parse
from mindtrain.config.spellings import translated_override
from mindtrain.errors import InputError

KEY = "seq_length"
_DATASETS = ("train_dataset", "eval_dataset")
_LENGTH_KEYS = {"data_loader": KEY, "config": KEY, "modal_to_text_transform": "max_length"}
"""The parts of a dataset section that may state a length, each with its key. Megatron's loader has a `config`."""


class _Length(Section):
    seq_length: Count | None = None


def with_one_length(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's values with its `seq_length`, if it has one, in the model and in both datasets."""
    spread = dict(values)
    if not (length := _length_in(values)):
        return spread
    row = length
    model = values.get("model") or {}
    if isinstance(model, dict) and isinstance(settings := model.get("model_config") or {}, dict):
        row = _length_in(settings) or length
        spread["model"] = model | {"model_config": settings | {KEY: length}}
    return spread | {key: _resized(values[key], "", row, length) for key in _DATASETS if key in values}


def require_overrides_kept(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Refuse an override of one section's length that the top-level key would silently undo."""
    spread = with_one_length(values)
    for key in overrides:
        path = translated_override(key)
        given = value_at(values, path) if path.rpartition(".")[2] in _LENGTH_KEYS.values() else None
        if given is not None and str(given) != str(value_at(spread, path)):
            if not (given := _length_in({KEY: given})):
                raise InputError(f"--{key}: should be a positive whole number.")
            raise InputError(
                f"--{key}: it is {given}, but {KEY} sets every length to {values[KEY]}. "
                f"Give --{KEY} {given} instead, or turn that key off with --{KEY} None."
            )


def _length_in(section: Any) -> int | None:
    """A faulty length counts as none here. It is reported when its section is validated."""
    try:
        return parse(_Length, {KEY: section.get(KEY)}).seq_length if isinstance(section, Mapping) else None
    except InputError:
        return None


def _resized(part: Any, name: str, row: int, length: int) -> Any:
    """Return a part of a dataset section with `length` wherever it states one. `row` was the model's length."""
    if not isinstance(part, dict):
        return part
    resized = part | {key: _resized(part[key], key, row, length) for key in _LENGTH_KEYS if key in part}
    if name in _LENGTH_KEYS and part.get(_LENGTH_KEYS[name]) is not None:
        resized[_LENGTH_KEYS[name]] = length
    if isinstance(part.get("mix"), list):
        resized["mix"] = [_resized(member, "", row, length) for member in part["mix"]]
    if isinstance(part.get("handler"), list):
        resized["handler"] = _resized_handlers(part["handler"], row, length)
    return resized


def _resized_handlers(handlers: list[Any], row: int, length: int) -> list[Any]:
    """A cut that comes before packing keeps its share of the row, as the half that each side of a pair gets must."""
    resized: list[Any] = []
    packed_to = None
    for handler in reversed(handlers):
        own = _length_in(handler)
        share = max(1, length * min(own, packed_to) // packed_to) if own and packed_to else length
        resized.insert(0, handler | {KEY: share} if own else handler)
        if isinstance(handler, dict) and handler.get("type") == "PackingHandler":
            packed_to = own or row
    return resized
