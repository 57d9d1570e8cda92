"""Keys that are accepted only while they ask for nothing that this release lacks."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Pending(NamedTuple):
    asks: Callable[[Any], bool]
    """Whether a value asks for the feature."""
    feature: str


def each(reason: str, owner: str, *keys: str) -> dict[str, str]:
    """Return the entries of a table of keys without effect, for several keys of one section or class."""
    return {f"{owner}.{key}".lstrip("."): reason for key in keys}


def when_set(feature: str) -> Pending:
    return Pending(lambda value: bool(value) and str(value).lower() not in ("false", "none"), feature)


def unless(*usual: Any, feature: str) -> Pending:
    """For a key that asks for the feature with any value but these. No value at all asks for nothing."""
    texts = {str(value).lower() for value in (*usual, None)}
    return Pending(lambda value: value not in usual and str(value).lower() not in texts, feature)
