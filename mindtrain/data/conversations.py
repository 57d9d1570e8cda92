"""Reading an instruction record, in any of its usual forms, as a list of turns."""

from collections.abc import Callable
from typing import Any

from mindtrain.data.fields import BadRecord, text_of
from mindtrain.data.source import Record

Turn = dict[str, str]
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


def turns_of(record: Record, phrase: Callable[[str, str], str]) -> list[Turn]:
    """Return the record's turns. `phrase` words an instruction and its input as what the user says."""
    # A header such as "Input" would otherwise be passed over in silence.
    given = {name: value for name, value in record.items() if value is not None}
    record = {name.strip().lower(): value for name, value in given.items()} | given
    turns = [_turn("system", record["system"], "system")] if record.get("system") else []
    name = next((name for name in ("messages", "conversations") if record.get(name) is not None), None)
    if name:
        turns += [_listed_turn(item, name) for item in _items(record, name)]
        if not any(turn["role"] == "assistant" for turn in turns):
            raise BadRecord(f"'{name}' has no assistant turn")
        return turns
    for field in ("instruction", "output"):
        if record.get(field) is None:
            raise BadRecord(f"it needs 'instruction' and 'output', or 'messages', but has {sorted(given)}")
    for pair in _items(record, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("'history' should be a list of [question, answer] pairs")
        turns += [_turn("user", pair[0], "history"), _turn("assistant", pair[1], "history")]
    extra = "" if record.get("input") is None else text_of(record["input"], "input")
    question = phrase(text_of(record["instruction"], "instruction"), extra)
    return [*turns, _turn("user", question, "instruction"), _turn("assistant", record["output"], "output")]


def _items(record: Record, name: str) -> list[Any]:
    items = record.get(name) or []
    if not isinstance(items, list):
        raise BadRecord(f"'{name}' should be a list")
    return items


def _listed_turn(item: Any, field: str) -> Turn:
    if not isinstance(item, dict):
        raise BadRecord(f"each of '{field}' should be an object with a role and content")
    role = item.get("role") or item.get("from")
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise BadRecord(f"the role {role!r} is not one of {', '.join(_ROLES)}")
    if item.get("content") is None and item.get("value") is None:
        raise BadRecord(f"a {role!r} turn of '{field}' has no 'content' or 'value'")
    return _turn(
        _ROLES[role.strip().lower()], item.get("value") if item.get("content") is None else item["content"], field
    )


def _turn(role: str, content: Any, field: str) -> Turn:
    return {"role": role, "content": text_of(content, field)}
