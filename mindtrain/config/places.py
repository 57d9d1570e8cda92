"""The file and line of each value that this process has read from a recipe, for error messages.

They are kept here because a registered class's keys are validated long after the file is read. A location is reported
only while the key still has the value that was written there, so an overridden key has none.
"""

from typing import Any

_written: dict[str, tuple[Any, str]] = {}


def remember(key: str, value: Any, place: str) -> None:
    _written[key] = (value, place)


def forget_all() -> None:
    _written.clear()


def place_of(key: str, value: Any) -> str:
    written, place = _written.get(key, (None, ""))
    return place if written == value else ""
