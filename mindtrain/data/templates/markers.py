"""Finding where a chat template puts each part of a conversation.

A template is a program, which may rewrite earlier turns, move the system turn, or leave things out. So it is run a
second time, with a numbered marker at the end of every text. If that output is the real one plus the markers, they give
the offsets, and a missing marker shows that a text was left out.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from mindtrain.data.conversations.conversation import Turn
from mindtrain.data.fields import BadRecord

Message = dict[str, Any]
END_OF_REASONING = "</think>"
# Capital letters and digits pass unchanged through JSON, repr and changes of case.
_OPENS, _CLOSES = "QZXJVK", "KVJXZQ"
_MARKER = re.compile(rf"{_OPENS}(\d+){_CLOSES}")


class Part(NamedTuple):
    turn: int
    kind: Literal["text", "reasoning", "inline reasoning", "call"]
    call: int = 0


def marker(number: int) -> str:
    return f"{_OPENS}{number}{_CLOSES}"


def parts_of(turns: list[Turn]) -> list[Part]:
    parts = []
    for index, turn in enumerate(turns):
        text = turn.text
        if turn.role == "assistant":
            if turn.reasoning.strip():
                parts.append(Part(index, "reasoning"))
            thought, _, text = text.rpartition(END_OF_REASONING)
            if thought.replace("<think>", "").strip():
                parts.append(Part(index, "inline reasoning"))
            needs_place = not turn.calls
        else:
            needs_place = index + 1 < len(turns) and turns[index + 1].role == "assistant"
        # A marker in an empty text may change what the template writes, so it goes only where a place is needed.
        if needs_place or text.strip():
            parts.append(Part(index, "text"))
        if turn.calls:
            parts += [Part(index, "call", number) for number in range(len(turn.calls))]
    return parts


def with_markers(turns: list[Turn], parts: Sequence[Part]) -> list[Turn]:
    marked = [Turn(turn.role, turn.text, None, turn.reasoning, turn.calls, False, turn.details) for turn in turns]
    for number, (index, kind, call) in enumerate(parts):
        turn, mark = marked[index], marker(number)
        if kind == "text":
            turn.content = _before_last_spaces(turn.content, mark)
        elif kind == "reasoning":
            turn.reasoning = _before_last_spaces(turn.reasoning, mark)
        elif kind == "inline reasoning":
            thought, end, after = turn.content.rpartition(END_OF_REASONING)
            turn.content = _before_last_spaces(thought, mark) + end + after
        else:
            renamed = turn.calls[call]._replace(name=turn.calls[call].name + mark)
            turn.calls = (*turn.calls[:call], renamed, *turn.calls[call + 1 :])
    return marked


def _before_last_spaces(text: str, mark: str) -> str:
    """Insert the marker before any trailing white space, so that a template which trims the text still does."""
    core = text.rstrip()
    return core + mark + text[len(core) :]


def places_in(marked_text: str) -> tuple[str, dict[int, int]]:
    """Return the text without its markers, and where each first stood in that."""
    pieces = _MARKER.split(marked_text)
    places: dict[int, int] = {}
    at = 0
    for index in range(1, len(pieces), 2):
        at += len(pieces[index - 1])
        places.setdefault(int(pieces[index]), at)
    return "".join(pieces[::2]), places


def find_parts(
    text: str, marked_text: str, parts: Sequence[Part], render_marked: Callable[[Sequence[Part]], str]
) -> dict[Part, int]:
    """Return where each part ends in `text`. `marked_text` is what `render_marked` gives for all of `parts`."""
    unmarked, places = places_in(marked_text)
    if unmarked == text:
        return {part: places[number] for number, part in enumerate(parts) if number in places}
    # A marker changed the output, as happens when a template tests how a text ends. Bisection finds which one.
    if len(parts) > 1:
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        first, second = (find_parts(text, render_marked(half), half, render_marked) for half in halves)
        return first | second
    if not places:
        return {}
    before, after = unmarked[: places[0]], unmarked[places[0] :]
    if text.endswith(after):
        return {parts[0]: len(text) - len(after)}
    if text.startswith(before):
        return {parts[0]: len(before)}
    raise BadRecord(f"it cannot be told where the chat template puts turn {parts[0].turn + 1}. Is that turn empty?")
