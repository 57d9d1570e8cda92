"""The tokenizer's own chat template, applied to the whole conversation by transformers, in Jinja's sandbox.

An answer is taught from the end of its generation prompt to the token that ends its turn.
"""

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jinja2

from mindtrain.config.conversations import ConversationKeys
from mindtrain.data.conversations.conversation import Conversation, ToolCall, Turn
from mindtrain.data.conversations.messages import REASONING
from mindtrain.data.conversations.record_fields import IGNORE_KEY
from mindtrain.data.fields import BadRecord, Dropped
from mindtrain.data.templates.base import Piece, Span, Template, Written
from mindtrain.data.templates.markers import Message, Part, find_parts, marker, parts_of, with_markers
from mindtrain.data.templates.special_tokens import any_of, special_tokens
from mindtrain.errors import InputError

_HERE, _THERE = marker(0), marker(1)
_CALL_ID = "call12345"  # Mistral's templates insist on nine letters and digits.
_QUESTION, _ANSWER = Turn("user", "Why?").as_message(), Turn("assistant", "Because.").as_message()
_CALL = Turn("assistant", calls=(ToolCall("find", {"what": "x"}, _CALL_ID),)).as_message()
_ASKING = {
    "user": [Turn("user", _HERE).as_message()],
    "tool": [_QUESTION, _CALL, Turn("tool", _HERE, details={"tool_call_id": _CALL_ID, "name": "find"}).as_message()],
}
"""The shortest conversations that end in each role."""
_ENDS_EACH_ANSWER = (
    "{% set ended = namespace(turns=[]) %}{% for turn in messages %}{% set ended.turns = ended.turns + "
    "[dict(turn, content=turn.content ~ eos_token) if turn.role == 'assistant' else turn] %}{% endfor %}"
    "{% set messages = ended.turns %}\n"
)
_EARLIER_REASONING = "the chat template leaves out the reasoning of earlier answers"
_ANOTHER = "give tokenizer.chat_template one that writes them"


class ChatTemplate(Template):
    name = "chat"

    def __init__(self, tokenizer: Any, key: str, keys: ConversationKeys, must_end_answers: bool = True) -> None:
        super().__init__(tokenizer, key)
        if not tokenizer.chat_template:
            raise InputError(f"{key}: the tokenizer has no chat template. Give tokenizer.chat_template, or use alpaca.")
        named = tokenizer.chat_template
        self._sources: dict[str, str] = dict(named) if isinstance(named, dict) else {"default": named}
        self._today = datetime.datetime.combine(keys.template_date, datetime.time()).strftime
        self._words = set(re.findall(r"\w+", " ".join(self._sources.values())))
        self._reasoning_key = next((name for name in REASONING if self._reads_key(name)), REASONING[0])
        self._specials = any_of(special_tokens(tokenizer))
        self._guesses: dict[tuple[str, str, bool], list[str]] = {}
        if "default" not in self._sources:
            raise InputError(f"{key}: of the tokenizer's chat templates, none is named 'default'. Give one.")
        for name, value in keys.chat_template_kwargs.items():
            if name not in self._words:
                raise InputError(f"conversations.chat_template_kwargs.{name}: the chat template has no such option.")
            # Written into the template, a default also holds wherever an export is used.
            self._put_first(f"{{% set {name} = {name} | default({value!r}) %}}\n")
        endings = self._endings_of_last_turns()
        if must_end_answers and not endings:
            self._required_eos()
            self._put_first(_ENDS_EACH_ANSWER)
            if not (endings := self._endings_of_last_turns()):
                raise InputError(
                    f"{key}: the chat template ends no answer with a token, so the model would never stop."
                )
        self.end_tokens = tokenizer.convert_tokens_to_ids(endings)
        self._ending = any_of([*endings, *self._ending_after([_QUESTION, _answer(_HERE), _QUESTION, _ANSWER])])

    def _reads_key(self, name: str) -> bool:
        return any(re.search(rf"""(\.|['"]){name}\b""", source) for source in self._sources.values())

    def _put_first(self, jinja: str) -> None:
        self._sources = {name: jinja + source for name, source in self._sources.items()}

    def remember(self) -> None:
        super().remember()
        self.tokenizer.chat_template = self._sources if len(self._sources) > 1 else self._sources["default"]

    def _render(self, versions: list[list[Message]], conversation: Conversation, prompts: bool = False) -> list[str]:
        source = (conversation.tools and self._sources.get("tool_use")) or self._sources["default"]
        try:
            return self.tokenizer.apply_chat_template(
                versions,
                tools=conversation.tools or None,
                chat_template=source,
                add_generation_prompt=prompts,
                tokenize=False,
                strftime_now=self._today,
                **conversation.options,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{self.key}: the chat template is not valid Jinja: {error}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise BadRecord(f"the chat template refused it: {str(error).rstrip('.')}") from None

    def _probe(self, messages: list[Message], like: Conversation | None = None, prompts: bool = False) -> str | None:
        """Return what follows the marker in a made-up conversation; or None, if the template will not write it."""
        for opening in ([], [Turn("system", "Help.").as_message()]):
            with contextlib.suppress(BadRecord):
                _, found, after = self._render([opening + messages], like or Conversation([]), prompts)[0].partition(
                    _HERE
                )
                return after if found else None
        return None

    def _ending_after(self, messages: list[Message]) -> list[str]:
        after = (self._probe(messages) or "").partition(_QUESTION["content"])[0]
        found = self._specials.search(after) or any_of(self.tokenizer.get_added_vocab()).search(after)
        return [found[0]] if found else []

    def _endings_of_last_turns(self) -> list[str]:
        """A turn that calls a tool may end with a token of its own."""
        endings = self._ending_after([_QUESTION, _answer(_HERE)])
        after_call = self._probe(with_markers([_QUESTION, _CALL], [Part(1, "call")], self._reasoning_key)) or ""
        tokens = self._specials.findall(after_call)
        return endings + tokens[-1:] if endings and endings[0] not in tokens else endings

    def write(self, conversation: Conversation, prompts: bool = False) -> Written:
        reasoning_key = self._reasoning_key
        messages = [turn.as_message(reasoning_key) for turn in conversation.turns]
        parts = parts_of(messages, reasoning_key)

        def render_marked(some: Sequence[Part]) -> str:
            return self._render([with_markers(messages, some, reasoning_key)], conversation, prompts)[0]

        text, marked = self._render([messages, with_markers(messages, parts, reasoning_key)], conversation, prompts)
        places = find_parts(text, marked, parts, render_marked)
        notes = self._judge_left_out(parts, places, conversation, prompts) if len(places) < len(parts) else ()
        if conversation.tools and self._render([messages], replace(conversation, tools=[]), prompts)[0] == text:
            raise Dropped(f"the chat template leaves out tools; {_ANOTHER}, or list 'tools' in {IGNORE_KEY}")
        names = (*conversation.options, *(name for turn in conversation.turns for name in turn.details))
        unused = tuple(name for name in names if name not in self._words)
        if "documents" in unused:
            raise Dropped(f"the chat template leaves out documents; {_ANOTHER}, or list 'documents' in {IGNORE_KEY}")
        spans = [] if prompts else self._answers(conversation, messages, text, places)
        return Written([Piece(text, spans)], unused, notes)

    def _judge_left_out(
        self, parts: list[Part], places: dict[Part, int], conversation: Conversation, prompts: bool
    ) -> tuple[str, ...]:
        """A template that writes reasoning may still drop it from earlier answers, as the model will see them later."""
        notes: tuple[str, ...] = ()
        for part in parts:
            if part in places:
                continue
            turn = conversation.turns[part.turn]
            if part.kind == "call":
                raise Dropped(f"the chat template leaves out tool calls; {_ANOTHER}")
            if part.kind == "text":
                what = "text beside tool calls" if turn.calls else f"{turn.role} turns"
                raise Dropped(f"the chat template leaves out {what}; {_ANOTHER}")
            is_earlier = prompts or part.turn < len(conversation.turns) - 1
            if not (is_earlier and (prompts or part.kind in self._reasoning_written)):
                way_out = f", or list the field in {IGNORE_KEY}" * (part.kind == "reasoning")
                raise Dropped(f"the chat template leaves out reasoning; give tokenizer.chat_template another{way_out}")
            notes = (_EARLIER_REASONING,)
        return notes

    @functools.cached_property
    def _reasoning_written(self) -> list[str]:
        answers = {
            "reasoning": _ANSWER | {self._reasoning_key: _HERE},
            "inline reasoning": _answer(f"<think>{_HERE}</think>Because."),
        }
        return [kind for kind, answer in answers.items() if self._probe([_QUESTION, answer]) is not None]

    def _answers(
        self, conversation: Conversation, messages: list[Message], text: str, places: dict[Part, int]
    ) -> list[Span]:
        last_parts = {part.turn: part for part in places}
        ends: dict[int, int] = {}
        for part, place in places.items():
            if place >= ends.get(part.turn, 0):
                ends[part.turn], last_parts[part.turn] = place, part
        spans = []
        for index, turn in enumerate(conversation.turns):
            if not turn.is_taught:
                continue
            following = ends.get(index + 1, 0)
            ending = self._ending.search(text, ends[index], following if following > ends[index] else len(text))
            if not ending:
                raise Dropped("the chat template does not end one of their answers, so the model would not stop there")
            asked = ends.get(index - 1, 0)
            for opening in self._guessed_openings(conversation, index):
                if text.startswith(opening, asked, ends[index]):
                    break
            else:
                marked = with_markers(messages[:index], [last_parts[index - 1]], self._reasoning_key) if index else []
                opening = self._own_opening(marked, conversation, text[asked : ends[index]])
            spans.append((asked + len(opening), ending.end()))
        return spans

    def _guessed_openings(self, conversation: Conversation, index: int) -> list[str]:
        """What stands before an answer seldom depends on more than the role before it, so it is worked out once."""
        role = conversation.turns[index - 1].role if index else ""
        key = (role, json.dumps(conversation.options) if conversation.options else "", bool(conversation.tools))
        if key not in self._guesses and role in _ASKING:
            self._guesses = {} if len(self._guesses) > 1000 else self._guesses
            self._guesses[key] = self._openings(_ASKING[role], conversation)
        return self._guesses.get(key, [])

    def _openings(self, asked: list[Message], like: Conversation) -> list[str]:
        """Return the generation prompt; and then the header of an earlier answer, which may be shorter."""
        header, found, _ = (self._probe([*asked, _answer(_THERE), _QUESTION, _ANSWER], like) or "").partition(_THERE)
        prompt = self._probe(asked, like, prompts=True)
        return [opening for opening in (prompt, header if found else None) if opening is not None]

    def _own_opening(self, asked: list[Message], conversation: Conversation, window: str) -> str:
        if asked:
            openings = self._openings(asked, conversation)
        else:
            openings = [self._render([[_answer(_THERE), _QUESTION]], conversation)[0].partition(_THERE)[0]]
        whole = [opening for opening in openings if window.startswith(opening)]
        if not openings:
            raise BadRecord("it cannot be told where the chat template starts one of its answers")
        return whole[0] if whole else max((os.path.commonprefix([window, each]) for each in openings), key=len)


def _answer(text: str) -> Message:
    return {"role": "assistant", "content": text}
