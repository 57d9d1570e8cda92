"""`template: none`, which writes the prompt unchanged, followed by its completion and EOS."""

from collections.abc import Iterator
from typing import Any

from mindtrain.data.conversations.conversation import Conversation
from mindtrain.data.fields import Dropped
from mindtrain.data.templates.base import Piece, Template
from mindtrain.data.tokenizers.classes import leading_ids, leading_in_jinja, leading_text

_IN_JINJA = (
    '{% if messages | map(attribute="role") | list not in [["user"], ["user", "assistant"]] %}'
    '{{ raise_exception("Only one prompt with one completion was trained on.") }}{% endif %}'
    "{{ START + messages[0].content }}{% if messages | length > 1 %}{{ messages[1].content + eos_token }}{% endif %}"
)


class PlainTemplate(Template):
    name = "none"

    def __init__(self, tokenizer: Any, key: str) -> None:
        super().__init__(tokenizer, key)
        self._start, self._start_text = leading_ids(tokenizer), leading_text(tokenizer)
        self.end_tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def pieces(self, conversation: Conversation, prompts: bool) -> Iterator[Piece]:
        if [turn.role for turn in conversation.turns] != ["user", "assistant"][: 1 if prompts else 2]:
            raise Dropped("with template: none, a record must be one prompt and its completion; use template: chat")
        prompt = conversation.turns[0].text
        if self._start and not prompt.startswith(self._start_text):
            yield from map(Piece, self._start)
        if prompts:
            yield Piece(prompt)
            return
        # The two are tokenised as one text, or a SentencePiece tokenizer would put a space between them.
        text = prompt + conversation.turns[1].text
        yield Piece(text, [(len(prompt), len(text))])
        yield Piece(self._required_eos(), True)

    def remember(self) -> None:
        super().remember()
        self.tokenizer.chat_template = _IN_JINJA.replace("START", leading_in_jinja(self.tokenizer))
