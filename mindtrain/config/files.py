"""Reading a recipe's YAML files: finding shipped recipes by name, expanding anchors, and merging `base_config`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mindtrain.config import places
from mindtrain.config.kinds import without_text
from mindtrain.config.yaml_text import parse_with_nodes
from mindtrain.errors import InputError, suggestion
from mindtrain.limits import RECIPE_BYTES, RECIPE_FILES
from mindtrain.text_files import open_text

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the recipes inside the package; a checkout keeps them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_RECIPE_DIR = "${recipe_dir}"
_MISTYPED_COLON = re.compile("[^:#]*?(：|:[\u00a0\u3000])")

_Located = list[tuple[str, Any, str]]


def shipped_recipes() -> dict[str, Path]:
    return {path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in sorted(SHIPPED.rglob("*.yaml"))}


def find_recipe(name: str, relative_to: Path = Path()) -> Path:
    """Return the file at path `name`, or else the shipped recipe of that name."""
    try:
        if (path := relative_to / Path(name).expanduser()).is_file():
            return path
    except (OSError, RuntimeError) as error:
        raise InputError(f"'{name[:200]}' cannot be opened: {getattr(error, 'strerror', error)}.") from None
    shipped = shipped_recipes()
    if (short := name.removeprefix("configs/").removesuffix(".yaml")) in shipped:
        return shipped[short]
    raise InputError(f"There is no recipe file '{path}', and no shipped recipe '{name}'. {suggestion(short, shipped)}")


def read_recipe(path: Path) -> dict[str, Any]:
    """Return a recipe's values, merged over those of its `base_config` files. A later file wins over an earlier one."""
    places.forget_all()
    return _with_bases(path.resolve(), (), [])


def _with_bases(path: Path, including: tuple[Path, ...], read: list[Path]) -> dict[str, Any]:
    read.append(path)
    if len(read) > RECIPE_FILES:
        raise InputError(f"{read[0]}: its base_config files come to more than the limit of {RECIPE_FILES}.")
    values, located = _read_file(path)
    bases = values.pop("base_config", None) or []
    named_at = next((place for key, _, place in located if key == "base_config"), "")
    merged: dict[str, Any] = {}
    for name in bases if isinstance(bases, list) else [bases]:
        try:
            base = find_recipe(str(name), path.parent).resolve()
        except InputError as error:
            raise InputError(f"{named_at}: base_config: {error}") from None
        if base in (chain := (*including, path)):
            raise InputError(f"{named_at}: base_config forms a cycle: {' -> '.join(map(str, (*chain, base)))}")
        merged = merge(merged, _with_bases(base, chain, read))
    for entry in located:
        places.remember(*entry)
    return merge(merged, values)


def _read_file(path: Path) -> tuple[dict[str, Any], _Located]:
    located: _Located = []

    def expand(value: Any, node: Any, key: str, line: int) -> Any:
        """Give each alias its own copy, so that an override changes one place only."""
        if isinstance(value, dict):
            pairs = {name.value: (child, name.start_mark.line) for name, child in getattr(node, "value", ())}
            items = {name: (item, *pairs.get(name, (None, line))) for name, item in value.items()}
            value = {name: expand(item, child, f"{key}.{name}", at) for name, (item, child, at) in items.items()}
        elif isinstance(value, list):
            children = node.value if node else [None] * len(value)
            value = [
                expand(item, child, f"{key}.{index}", child.start_mark.line if child else line)
                for index, (item, child) in enumerate(zip(value, children))
            ]
        elif isinstance(value, str):
            value = value.replace(_RECIPE_DIR, str(path.parent))
        located.append((key[1:], value, f"{path}, line {line + 1}"))
        return value

    values, root = _parse(path)
    if not isinstance(values, dict):
        raise InputError(f"{path}: a recipe is a YAML mapping of keys to values.")
    return expand(values, root, "", 0), located


def _parse(path: Path) -> tuple[Any, yaml.Node | None]:
    with open_text(path) as file:
        text = file.read(RECIPE_BYTES + 1)
    if len(text.encode()) > RECIPE_BYTES:
        raise InputError(f"{path} is larger than the limit of {RECIPE_BYTES:,} bytes for a recipe.")
    try:
        return parse_with_nodes(text)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: it has the control character U+{error.character:04X}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        # The parser reports a mistyped colon only on the line after it, so that earlier line is searched too.
        for number, nearby in list(enumerate(text.split("\n")))[max(line - 1, 0) : line + 1]:
            if mistyped := _MISTYPED_COLON.match(nearby):
                what = (
                    "the colon is a full-width '：'"
                    if mistyped[1] == "："
                    else "the space after the colon is not a plain one"
                )
                raise InputError(f"{path}, line {number + 1}: {what}. Type ': '.") from None
        began = error.context_mark.line if error.context_mark else line
        context = f" ({error.context}, from line {began + 1})" if began != line else ""
        raise InputError(f"{path}, line {line + 1}: {error.problem}{context}.") from None


def merge(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        below = merged.get(key)
        both_mappings = isinstance(below, dict) and isinstance(value, dict)
        merged[key] = merge(below, value) if both_mappings else value  # type: ignore[arg-type]
    return merged


def with_fallback_config(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Merge `model_config` over `model.fallback_config`, which replaces config.json if no model is pretrained."""
    model = values.get("model")
    if not isinstance(model, dict) or "fallback_config" not in model:
        return values
    model = {key: value for key, value in model.items() if value is not None}
    fallback = model.pop("fallback_config", {})
    if not isinstance(fallback, dict):
        raise InputError(f"model.fallback_config: should be a mapping, not {without_text(fallback)}.")
    is_pretrained = values.get("pretrained_model_dir") not in (None, "", "None")
    return {**values, "model": model if is_pretrained else merge({"model_config": fallback}, model)}
