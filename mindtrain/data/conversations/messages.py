"""Reading lists of messages, in the formats of OpenAI, ShareGPT, LLaMA-Factory and ms-swift."""

import json
import re
from typing import Any

from mindtrain.data.conversations.conversation import IMAGE, Role, ToolCall, Turn
from mindtrain.data.conversations.record_fields import IGNORE_KEY, Fields, list_of, parsed, switch_of
from mindtrain.data.fields import LABEL, MAYBE_FALSE, WEIGHT, BadRecord, text_of

REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
_PLAIN_KEYS = (("role", "content"), ("from", "value"))
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


class MessageReader:
    """Reads the messages of one record, and gathers the pictures that their parts name."""

    def __init__(self, ignored: frozenset[str], sees_images: bool) -> None:
        self.ignored, self.sees_images = ignored, sees_images
        self.images: list[Any] = []

    def turns(self, messages: Any, field: str) -> list[Turn]:
        turns: list[Turn] = []
        for message in [messages] if isinstance(messages, dict) else list_of(messages, field):
            if not isinstance(message, dict):
                raise BadRecord(f"each of '{field}' should be an object with a role and content")
            if plain := _plain_turn(message):
                turns.append(plain)
                continue
            turn, is_only_calls = self._turn(message, field)
            # A tool call that is a message of its own joins the assistant's turn just before it.
            last = turns[-1] if turns and is_only_calls and not turn.reasoning else None
            if last and last.role == "assistant" and last.is_taught == turn.is_taught:
                last.calls += turn.calls
            else:
                turns.append(turn)
        return turns

    def _turn(self, message: dict[str, Any], field: str) -> tuple[Turn, bool]:
        fields = Fields(message, self.ignored)
        written = fields.take(("role", "from"))[1]
        if (name := str(written).strip().lower()) not in _ROLES:
            raise BadRecord(f"the role {written!r:.60} is not one of {', '.join(_ROLES)}")
        turn, content = Turn(_ROLES[name]), fields.take(("content", "value"))[1]
        turn.reasoning = fields.take_text(REASONING)
        turn.calls = _calls(*fields.take(("tool_calls", "function_call")))
        if turn.role != "assistant" and (turn.reasoning or turn.calls):
            raise BadRecord(f"a {written!r} turn of '{field}' has reasoning or tool calls, as only the assistant may")
        if content is None and not turn.calls:
            raise BadRecord(f"a {written!r} turn of '{field}' has no 'content' or 'value'")
        if name in _CALLING_ROLES and content is not None:
            if isinstance(content, str) and (thought := _LEADING_REASONING.match(content)):
                turn.reasoning, content = turn.reasoning + thought[1].strip("\n"), content[thought.end() :]
            turn.calls += _calls(name, content)
        elif turn.role == "tool" and not _is_text(content):
            turn.content = _as_json(content)
        elif isinstance(content, list):
            turn.content = "".join(self._part(part, turn, field) for part in content)
        elif content is not None:
            turn.content = text_of(content, field)
        turn.is_taught = _is_taught(fields, turn.role)
        turn.details = fields.unused()
        return turn, name in _CALLING_ROLES

    def _part(self, part: Any, turn: Turn, field: str) -> str:
        if isinstance(part, str):
            return text_of(part, field)
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _TEXT_PARTS:
            return text_of(part.get("text"), field)
        if kind in REASONING and turn.role == "assistant":
            turn.reasoning += "" if kind in self.ignored else text_of(part.get(kind) or part.get("text"), kind)
            return ""
        if kind not in _IMAGE_PARTS:
            raise BadRecord(f"each part of a turn's content should be text or an image, not {part!r:.60}")
        if not self.sees_images:
            raise BadRecord(f"a turn of '{field}' has a picture, which the model cannot see")
        path = part.get("image") or part.get("image_url") or part.get("path") or part.get("url")
        self.images += [] if path is None else [path.get("url", path) if isinstance(path, dict) else path]
        return IMAGE


def _plain_turn(message: dict[str, Any]) -> Turn | None:
    """This is the fast path for a message of only a role and a text, as nearly all are.

    It returns None for any other.
    """
    if len(message) == 2:
        for role_key, text_key in _PLAIN_KEYS:
            name, text = message.get(role_key), message.get(text_key)
            if type(text) is str and type(name) is str and name in _ROLES and name not in _CALLING_ROLES:
                return Turn(_ROLES[name], text_of(text, text_key), is_taught=_ROLES[name] == "assistant")
    return None


def _is_text(content: Any) -> bool:
    """Whether a tool's result is text or content parts.

    It may be any JSON, so a list counts only if every item is a known part.
    """
    if isinstance(content, list):
        kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
        return bool(kinds) and all(kind in (*_TEXT_PARTS, *_IMAGE_PARTS) for kind in kinds)
    return not isinstance(content, dict | bool)


def _as_json(value: Any) -> str:
    return text_of(json.dumps(value, ensure_ascii=False, default=str), "content")


def _calls(field: str, value: Any) -> tuple[ToolCall, ...]:
    calls = parsed(value, field)
    return tuple(_call(parsed(call, field), field) for call in (calls if isinstance(calls, list) else [calls]) if call)


def _call(call: Any, field: str) -> ToolCall:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"each call in '{field}' should be an object with a name and arguments, not {call!r:.60}")
    given = {name: value for name, value in function.items() if value is not None}
    name, others = given.pop("name"), given.keys() - {"id", "type", "index"}
    if len(others) > 1 or others - {"arguments", "parameters", "args"}:
        raise BadRecord(f"the call of {name!r:.60} should have its 'arguments' alone, but has {sorted(others)}")
    arguments = parsed(given[others.pop()], "arguments") if others else None
    if not isinstance(arguments, dict | None):
        raise BadRecord(f"the arguments of {name!r:.60} should be an object, not {arguments!r:.60}")
    return ToolCall(name, arguments or {}, None if call.get("id") is None else str(call["id"]))


def _is_taught(fields: Fields, role: Role) -> bool:
    is_taught = role == "assistant"
    labels = {name: str(fields.left[name]).strip().lower() for name in LABEL if is_taught and name in fields.left}
    verdicts = [name for name, label in labels.items() if label in MAYBE_FALSE or switch_of(label) is not None]
    for name in (*WEIGHT, *verdicts):
        if (value := fields.left.pop(name, None)) is None:
            continue
        if (is_on := switch_of(value)) is None:
            raise BadRecord(
                f"a turn's '{name}' should be 0 or 1, not {value!r:.60}; a turn is taught whole or not at all"
            )
        if is_on and role != "assistant":
            raise BadRecord(
                f"a {role} turn has '{name}': {value}, but only the assistant's turns are taught. "
                f"Correct it, or list '{name}' in {IGNORE_KEY}"
            )
        is_taught &= is_on
    return is_taught
