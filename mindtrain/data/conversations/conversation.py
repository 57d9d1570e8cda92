"""The typed form of a conversation, which is the same whatever format its record had."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]
IMAGE = "<|image|>"
"""This marks the place of each image in a turn's text."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(slots=True)
class Turn:
    role: Role
    content: str = ""
    context: str | None = None
    """An instruction's input, as in Alpaca's `input` field, which may be empty.

    It is None if the turn is not an instruction.
    """
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    is_taught: bool = False
    details: dict[str, Any] = field(default_factory=dict)
    """The message's other keys, such as `name`, which a chat template may read."""

    @property
    def text(self) -> str:
        return f"{self.content}\n\n{self.context}" if self.context else self.content

    def as_message(self, reasoning_key: str = "reasoning_content") -> dict[str, Any]:
        """Return the turn as transformers' chat templates take it."""
        message = {**self.details, "role": self.role, "content": self.text}
        if self.reasoning:
            message[reasoning_key] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                ({} if call.id is None else {"id": call.id})
                | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message


@dataclass(slots=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """Options for the chat template, such as `enable_thinking`."""
    images: list[Any] = field(default_factory=list)

    def without_last_answer(self) -> "Conversation":
        turns = list(self.turns)
        while turns and turns[-1].role == "assistant":
            turns.pop()
        return replace(self, turns=turns)

    def with_each_text(self, change: Callable[[str], str]) -> "Conversation":
        """Return a copy in which `change` has been applied to every text that came from the record."""
        turns = [
            replace(
                turn,
                content=change(turn.content),
                context=_changed(turn.context, change),
                reasoning=change(turn.reasoning),
                calls=tuple(ToolCall(*_changed(list(call), change)) for call in turn.calls),
                details=_changed(turn.details, change),
            )
            for turn in self.turns
        ]
        return Conversation(turns, _changed(self.tools, change), _changed(self.options, change), self.images)


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_changed(name, change): _changed(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_changed(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
