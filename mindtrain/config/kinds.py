"""Whether a value is of the kind that a key takes: a switch, a number, a text, a list or a mapping."""

import re
import typing
from collections.abc import Mapping
from types import UnionType
from typing import Annotated, Any, Literal

from pydantic import BaseModel

_KINDS: dict[str, tuple[type, ...]] = {
    "switch": (bool,),
    "number": (int, float),
    "text": (str, re.Pattern),
    "list": (list, tuple),
    "mapping": (Mapping, BaseModel),
}


def is_of_kind(value: Any, annotation: Any) -> bool:
    """Bounds and choices are not looked at, since a mistyped key may have a wrong value too."""
    return bool(_kinds_of_value(value) & _kinds_taken(annotation))


def without_text(value: Any) -> str:
    """Return a number or a switch as it is, and only the kind of any value that could hold a secret."""
    if value is None or isinstance(value, int | float):
        return repr(value)
    return f"the {next((kind for kind, classes in _KINDS.items() if isinstance(value, classes)), 'value')} given"


def _kinds_of_value(value: Any) -> set[str]:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return {"text", "switch"}
    if isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?", value):
        return {"text", "number"}
    return _kinds_taken(type(value))


def _kinds_taken(annotation: Any) -> set[str]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is type(None):
        return set()
    if origin is Annotated:
        return _kinds_taken(arguments[0])
    if origin in (typing.Union, UnionType):
        return set().union(*map(_kinds_taken, arguments))
    if origin is Literal:
        return set().union(*(_kinds_taken(type(choice)) for choice in arguments))
    if origin is list and arguments == (str,):
        return {"list", "text"}  # Keys that list paths or prompts also take one alone.
    cls = origin or annotation
    kinds = (kind for kind, classes in _KINDS.items() if isinstance(cls, type) and issubclass(cls, classes))
    return {kind} if (kind := next(kinds, None)) else set(_KINDS)
