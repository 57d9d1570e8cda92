"""A fast way to find where a chat template puts each turn, for the text-only conversations that most data consists of.

A frame is the text that the template writes around the turns, for a given sequence of roles. If a conversation renders
as that frame with its texts filled in, their offsets are known without rendering it again with markers.
"""

import functools
import itertools
import re

from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.fields import BadRecord
from mindtrain.data.templates.chat_program import ChatProgram
from mindtrain.data.templates.markers import END_OF_REASONING, Part, marker

_CACHE_SIZE = 1000


class Frames:
    def __init__(self, program: ChatProgram) -> None:
        self._program = program
        self._frame_of = functools.lru_cache(_CACHE_SIZE)(self._learn)

    def places(self, turns: list[Turn], text: str) -> dict[Part, int] | None:
        """Return where each turn's text ends in `text`, or None if the template did more than fill a frame."""
        if (frame := self._frame_of(tuple([turn.role for turn in turns]))) is None:
            return None
        filled, places = frame[0], {}
        for index, turn in enumerate(turns):
            if not (length := len(turn.text.rstrip())) or END_OF_REASONING in turn.text:
                return None
            places[Part(index, "text")] = len(filled) + length
            filled += turn.text + frame[index + 1]
        return places if filled == text else None

    def _learn(self, roles: tuple[str, ...]) -> list[str] | None:
        marks = list(map(marker, range(len(roles))))
        turns = list(itertools.starmap(Turn, zip(roles, marks)))
        try:
            (text,) = self._program.run([self._program.messages(turns)], Conversation([]))
        except BadRecord:
            return None
        pieces = re.split(f"({'|'.join(marks)})", text)
        return pieces[::2] if pieces[1::2] == marks else None
