"""The tokenizer's own chat template, applied to the whole conversation.

An answer is supervised from the end of its generation prompt to the token that ends its turn.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mindtrain.config.conversations import ConversationKeys
from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.conversations.record_fields import IGNORE_KEY
from mindtrain.data.fields import BadRecord, Dropped
from mindtrain.data.templates.base import Piece, Template, Written
from mindtrain.data.templates.chat_program import HERE, QUESTION, ChatProgram
from mindtrain.data.templates.endings import ENDS_EACH_ANSWER, endings_of
from mindtrain.data.templates.frames import Frames
from mindtrain.data.templates.markers import Part, find_parts, parts_of, with_markers
from mindtrain.data.templates.openings import Openings
from mindtrain.errors import InputError

_EARLIER_REASONING = "the chat template leaves out the reasoning of earlier answers"


def _left_out(what: str, field: str = "") -> Dropped:
    ignoring = f", or list {field} in {IGNORE_KEY}" * bool(field)
    return Dropped(f"the chat template leaves out {what}; give another as tokenizer.chat_template{ignoring}")


class ChatTemplate(Template):
    name = "chat"

    def __init__(self, tokenizer: Any, key: str, keys: ConversationKeys, must_end_answers: bool = True) -> None:
        super().__init__(tokenizer, key)
        self._program = ChatProgram(tokenizer, key, keys)
        self._openings, self._endings = Openings(self._program), endings_of(self._program)
        self._frames, self._teaches = Frames(self._program), must_end_answers
        if must_end_answers and not self._endings.stops:
            self._required_eos()
            self._program.put_first(ENDS_EACH_ANSWER)
            self._endings = endings_of(self._program)
            if not self._endings.stops:
                raise InputError(f"{key}: the chat template ends no answer, so the model would never stop.")
        self.end_tokens = tokenizer.convert_tokens_to_ids(self._endings.stops)

    def remember(self) -> None:
        super().remember()
        self.tokenizer.chat_template = self._program.source

    def write(self, conversation: Conversation, prompts: bool = False) -> Written:
        program, turns = self._program, conversation.turns

        def marked_text(some: Sequence[Part]) -> str:
            return program.run([program.messages(with_markers(turns, some))], conversation, prompts)[0]

        parts, messages = parts_of(turns), program.messages(turns)
        text, marked = program.run([messages, program.messages(with_markers(turns, parts))], conversation, prompts)
        places = find_parts(text, marked, parts, marked_text)
        notes = self._judge_left_out(turns, parts, places, prompts) if len(places) < len(parts) else ()
        if conversation.tools and program.run([messages], replace(conversation, tools=[]), prompts)[0] == text:
            raise _left_out("tools", "'tools'")
        names = (*conversation.options, *(name for turn in turns for name in turn.details))
        unused = tuple([name for name in names if name not in program.words])
        if "documents" in unused:
            raise _left_out("documents", "'documents'")
        return Written([Piece(text)] if prompts else self._with_answers(conversation, text, places), unused, notes)

    def write_plain(self, conversations: Sequence[Conversation]) -> list[Written | None]:
        program, written = self._program, super().write_plain(conversations)
        # `write` will say which conversation is at fault, and why.
        with contextlib.suppress(BadRecord, RecursionError):
            texts = program.run([program.messages(each.turns) for each in conversations], Conversation([]))
            for index, (conversation, text) in enumerate(zip(conversations, texts)):
                if places := self._frames.places(conversation.turns, text):
                    written[index] = Written(self._with_answers(conversation, text, places))
        return written

    def _judge_left_out(
        self, turns: list[Turn], parts: list[Part], places: dict[Part, int], prompts: bool
    ) -> tuple[str, ...]:
        """Raise `Dropped` for a part that the template left out.

        The reasoning of earlier answers is the exception, because the model does not see that at inference either.
        """
        for part in (part for part in parts if part not in places):
            turn = turns[part.turn]
            if part.kind == "call":
                raise _left_out("tool calls")
            if part.kind == "text":
                raise _left_out("text beside tool calls" if turn.calls else f"{turn.role} turns")
            if not prompts and (part.turn == len(turns) - 1 or part.kind not in self._reasoning_written):
                raise _left_out("reasoning", "its field" * (part.kind == "reasoning"))
        return (_EARLIER_REASONING,)

    @functools.cached_property
    def _reasoning_written(self) -> list[str]:
        answers = {
            "reasoning": Turn("assistant", "Because.", reasoning=HERE),
            "inline reasoning": Turn("assistant", f"<think>{HERE}</think>Because."),
        }
        return [kind for kind, answer in answers.items() if self._program.probe([QUESTION, answer]) is not None]

    def _with_answers(self, conversation: Conversation, text: str, places: dict[Part, int]) -> list[Piece]:
        if not self._teaches:
            return [Piece(text)]  # A text that is scored must be just what transformers makes of the template.
        turns, spans, closing = conversation.turns, [], []
        last_parts = {part.turn: part for part in sorted(places, key=places.__getitem__)}
        ends = {turn: places[part] for turn, part in last_parts.items()}

        def asked(index: int) -> list[Turn]:
            return with_markers(turns[:index], [last_parts[index - 1]])

        for index, turn in enumerate(turns):
            if not turn.is_taught:
                continue
            before, end, following = ends.get(index - 1, 0), ends[index], ends.get(index + 1, 0)
            if ending := self._endings.pattern.search(text, end, following if following > end else len(text)):
                stop = ending.end()
            elif self._endings.next_speakers and index == len(turns) - 1:
                token = self.tokenizer.convert_tokens_to_ids(self._endings.next_speakers[bool(turn.calls)])
                stop, closing = len(text), [Piece(token, True)]
            else:
                raise Dropped("the chat template does not end one of their answers, so the model would not stop there")
            opening = self._openings.length(conversation, index, text[before:end], functools.partial(asked, index))
            spans.append((before + opening, stop))
        return [Piece(text, spans), *closing]
