"""Prompts are read and written by the same code as training data, so a model is asked as it was taught."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindtrain.config.conversations import ConversationKeys
from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.conversations.preferences import is_pair, read_pair
from mindtrain.data.conversations.reading import FORMS_OF_MESSAGES, TEXT, Reader
from mindtrain.data.fields import BadRecord
from mindtrain.data.source import Record
from mindtrain.data.templates.alpaca import AlpacaTemplate, with_last_question
from mindtrain.data.templates.base import Piece, Written, taught_with
from mindtrain.data.templates.choosing import template_named
from mindtrain.data.templates.renderer import Renderer
from mindtrain.data.tokenising import Account
from mindtrain.data.vision.annotations import with_images
from mindtrain.generation.pictures import Pictures
from mindtrain.generation.prompts import Encoded


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        template: str,
        keys: ConversationKeys,
        most_tokens: int,
        pictures: Pictures | None,
        system: str = "",
    ) -> None:
        """`system` opens each conversation that has no system turn of its own."""
        self.tokenizer, self.template, self.keys = tokenizer, template, keys
        self.most_tokens, self.pictures, self.system = most_tokens, pictures, system
        self._reader, self._account = Reader.ignoring(keys.ignore_fields, pictures is not None), Account()
        self._renderer = functools.cache(self._new_renderer)
        self.summary = self._account.summary
        self.end_tokens: list[int] = list(taught_with(tokenizer).get("end_token_ids", ()))
        """The end tokens of each template that is used are added to these."""

    def _new_renderer(self, name: str) -> Renderer:
        if self.pictures:
            template: Any = self.pictures.chat.template
        else:
            template = template_named(name, self.tokenizer, "predict_template", self.keys, ends_answers=False)
        self.end_tokens += template.end_tokens
        meaning = self.keys.special_tokens_in_text
        # A user who chooses no template writes the special tokens in the prompt itself.
        is_raw = name == "none" and not self.pictures and taught_with(self.tokenizer).get("template") != name
        return Renderer(template, "token" if is_raw and meaning == "refuse" else meaning, self.most_tokens)

    def to_continue(self, record: Record, folder: Path) -> Encoded:
        if is_pair(record, self._reader):
            (chosen, _), form, unused = read_pair(record, self._reader)
            conversation = replace(chosen, turns=[turn for turn in chosen.turns if not turn.is_taught])
            conversation = conversation.without_last_answer()
        else:
            conversation, form, unused = self._reader.prompt(record)
        if self.pictures:
            conversation = with_images(conversation)
        first, *later = conversation.turns
        is_bare = not (later or conversation.tools or conversation.options or form.startswith(FORMS_OF_MESSAGES))
        shown: dict[str, Any] = {"prompt": first.text} if is_bare and not self.pictures else _as_messages(conversation)
        if self.pictures:
            shown["images"] = self.pictures.find(conversation.images, folder)
        needs_turns = self.template == "none" and not is_bare
        yield shown, self._ids("chat" if needs_turns else self.template, [conversation], form, unused, True)[0]

    def to_answer(self, conversation: Conversation) -> list[int]:
        """Return the prompt for the assistant's next turn."""
        return self._ids(self.template, [conversation], FORMS_OF_MESSAGES[0], [], True)[0]

    def to_score(self, record: Record, folder: Path) -> Encoded:
        """A pair gives two scores, and a bare text is scored as it stands."""
        sides: tuple[Conversation, ...]
        if is_pair(record, self._reader):
            sides, form, unused = read_pair(record, self._reader)
        elif (asked := self._reader.prompt(record)).form == TEXT:
            text = asked.conversation.turns[-1].text.strip()
            self._note(TEXT, asked.unused, written := [Written([Piece(text)])])
            yield {"text": text}, self._renderer(self.template).tokenise(written)[0].ids
            return
        else:
            conversation, form, unused = self._reader.answered(record)
            sides = (conversation,)
        for side, ids in zip(sides, self._ids(self.template, sides, form, unused, False)):
            if side.turns[-1].role != "assistant":
                raise BadRecord("it ends with no answer to score")
            question = next((turn for turn in reversed(side.turns) if turn.role == "user"), Turn("user"))
            yield {"prompt": question.text.strip(), "response": side.turns[-1].text.strip()}, ids

    def _ids(self, template: str, sides: Any, form: str, unused: list[str], prompts: bool) -> list[list[int]]:
        renderer, is_worded = self._renderer(template), taught_with(self.tokenizer).get("words_questions")
        if self.system and template != "none":
            opening = [Turn("system", self.system)]
            sides = [replace(side, turns=opening * (side.turns[0].role != "system") + side.turns) for side in sides]
        if template == AlpacaTemplate.name and is_worded is not None:
            sides = [with_last_question(side, is_worded) for side in sides]
        self._note(form, unused, written := [renderer.write(side, prompts) for side in sides])
        return [rendered.ids for rendered in renderer.tokenise(written, finds_taught=False)]

    def _note(self, form: str, unused: list[str], written: list[Written]) -> None:
        self.summary.records += 1
        self._account.note(form, unused, written)


def _as_messages(conversation: Conversation) -> dict[str, Any]:
    return {"messages": [turn.as_message() for turn in conversation.turns]}
