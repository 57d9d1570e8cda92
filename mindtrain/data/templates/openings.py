"""Finding where an answer starts under a chat template.

It starts after the generation prompt, which is not supervised.
"""

import json
import os
from collections.abc import Callable

from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.fields import BadRecord
from mindtrain.data.templates.chat_program import ANSWER, HERE, QUESTION, THERE, ChatProgram, calling, result

_ENDING_IN = {"user": [Turn("user", HERE)], "tool": [QUESTION, calling(), result(HERE)]}
_CACHE_SIZE = 1000


class Openings:
    """Measures openings. An opening is all the text between the end of the previous turn's content and an answer."""

    def __init__(self, program: ChatProgram) -> None:
        self._program = program
        self._usual: dict[tuple[str, str, bool], list[str]] = {}

    def length(self, conversation: Conversation, index: int, window: str, asked: Callable[[], list[Turn]]) -> int:
        """Return the length of the opening of turn `index`, with which `window` starts.

        `asked` returns the turns before it, with `HERE` at the end of the last.
        """
        for opening in self._usual_after(conversation.turns[index - 1].role if index else "", conversation):
            if window.startswith(opening):
                return len(opening)
        if index:
            openings = self._after(asked(), conversation)
        else:
            messages = self._program.messages([Turn("assistant", THERE), QUESTION])
            openings = [self._program.run([messages], conversation)[0].partition(THERE)[0]]
        if not openings:
            raise BadRecord(f"it cannot be told where the chat template starts turn {index + 1}")
        whole = [len(opening) for opening in openings if window.startswith(opening)]
        return whole[0] if whole else max(len(os.path.commonprefix([window, opening])) for opening in openings)

    def _usual_after(self, role: str, like: Conversation) -> list[str]:
        """Return the usual openings after a turn of this role.

        They seldom depend on more than the options and tools, so they are cached, and a long conversation is not
        rendered again for each answer.
        """
        key = (role, json.dumps(like.options, default=str) if like.options else "", bool(like.tools))
        if (openings := self._usual.get(key)) is None:
            openings = self._after(_ENDING_IN[role], like) if role in _ENDING_IN else []
            if len(self._usual) < _CACHE_SIZE:
                self._usual[key] = openings
        return openings

    def _after(self, asked: list[Turn], like: Conversation) -> list[str]:
        """Return the generation prompt, and then the header of an answer that is not the last, which may be shorter."""
        prompt = self._program.probe(asked, like, prompts=True)
        later = self._program.probe([*asked, Turn("assistant", THERE), QUESTION, ANSWER], like) or ""
        return [*([] if prompt is None else [prompt]), *later.split(THERE)[:-1][:1]]
