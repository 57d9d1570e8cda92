"""Writing a recipe for a person to read and edit: only the keys that were set, with a reason beside each choice."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from mindtrain.config.yaml_text import parse_yaml

_INDENT = "  "


def commented_yaml(values: Mapping[str, Any], comments: Mapping[str, str]) -> str:
    """`comments` has one line for any dotted key. Each top-level section is set off by blank lines."""
    lines: list[str] = []
    follows_section = False
    for key, value in values.items():
        own = list(_lines(key, value, key, comments))
        lines += [""] * (bool(lines) and (follows_section or len(own) > 1)) + own
        follows_section = len(own) > 1
    return "\n".join(lines) + "\n"


def _lines(name: Any, value: Any, key: str, comments: Mapping[str, str]) -> Iterator[str]:
    comment = f"  # {comments[key]}" if key in comments else ""
    if isinstance(value, dict) and value:
        yield f"{_inline(name)}:{comment}"
        for inner, item in value.items():
            yield from (_INDENT + line for line in _lines(inner, item, f"{key}.{inner}", comments))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield f"{_inline(name)}:{comment}"
        for index, item in enumerate(value):
            own = comments.get(f"{key}.{index}")
            yield f"{_INDENT}- {_inline(item)}" + f"  # {own}" * bool(own)
    else:
        yield f"{_inline(name)}: {_inline(value)}{comment}"


def _inline(value: Any) -> str:
    """PyYAML would leave a text such as 1e5 or None bare, and our loader does not read those as text."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_inline(key)}: {_inline(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, str) and not (re.fullmatch(r"[\w/][\w./-]*", value) and parse_yaml(value) == value):
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")
    return str(value)
