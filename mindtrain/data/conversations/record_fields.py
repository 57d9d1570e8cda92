"""Consuming the fields of a record or a message, so that those which are never read can be reported as unused."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mindtrain.data.fields import BadRecord, text_of

IGNORE_KEY = "conversations.ignore_fields"
_SWITCHES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


class Fields:
    """The fields that have not yet been read.

    Letter case and stray spaces in a name are ignored, and a null counts as missing.
    """

    def __init__(self, record: Mapping[str, Any], ignored: frozenset[str]) -> None:
        self.left: dict[str, Any] = {}
        for name, value in record.items():
            if value is not None and (tidy := name.strip(" \t\ufeff").lower()) not in ignored:
                is_taken = name != tidy and (tidy in self.left or record.get(tidy) is not None)
                self.left[name if is_taken else tidy] = value

    def first(self, names: Sequence[str]) -> str | None:
        for name in names:
            if name in self.left and self.left[name] != []:
                return name
        return None

    def take(self, names: Sequence[str]) -> tuple[str, Any]:
        """Remove the first of these fields that exists, and return its name and value.

        If none does, return the first name and None.
        """
        name = self.first(names)
        return (name, self.left.pop(name)) if name else (names[0], None)

    def take_text(self, names: Sequence[str]) -> str:
        """Remove these fields and return their text, which is empty if they have none.

        Two different texts are an error.
        """
        found = ""
        for name in names:
            if name in self.left and (text := text_of(self.left.pop(name), name)):
                if found and text != found:
                    raise BadRecord(
                        f"it has different texts in {' and '.join(map(repr, names))}. List one in {IGNORE_KEY}"
                    )
                found = text
        return found

    def unused(self) -> dict[str, Any]:
        """Return the fields that were never read. Empty ones are left out, because nothing is lost with them."""
        return {name: value for name, value in self.left.items() if not is_empty(value)}


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def parsed(value: Any, field: str) -> Any:
    """Return a list or an object, which may have been written as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadRecord(f"'{field}' should be JSON, not {value[:60]!r}") from None


def list_of(value: Any, field: str) -> list[Any]:
    items = parsed(value, field)
    if not isinstance(items, list | None):
        raise BadRecord(f"'{field}' should be a list")
    return items or []


def switch_of(value: Any) -> bool | None:
    """Read true or 1, and false or 0, also as a table's cell spells them. Anything else gives None."""
    return _SWITCHES.get(str(value).strip().lower())
