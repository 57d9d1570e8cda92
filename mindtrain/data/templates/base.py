"""What every template is: a way to write a conversation as pieces of text, with the parts that are taught."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from mindtrain.data.conversations.conversation import Conversation
from mindtrain.data.conversations.record_fields import IGNORE_KEY
from mindtrain.data.fields import Dropped
from mindtrain.errors import InputError

TAUGHT_WITH = "taught_with"
"""The key in tokenizer_config.json by which a checkpoint or an export remembers its template."""

Span = tuple[int, int]


class Piece(NamedTuple):
    """Each piece is tokenised apart from the others."""

    content: str | int
    """A text, or one token."""
    taught: bool | list[Span] = False
    """All of it, none of it, or these spans of its characters."""


class Written(NamedTuple):
    pieces: list[Piece]
    unused: tuple[str, ...] = ()
    """The options, and the keys of messages, that the template does not read."""
    notes: tuple[str, ...] = ()


class Template:
    name: ClassVar[str]
    own_tokens: ClassVar[tuple[str, ...]] = ()
    """Special tokens that a text is meant to hold."""

    def __init__(self, tokenizer: Any, key: str) -> None:
        self.tokenizer, self.key = tokenizer, key
        self.end_tokens: list[int] = []
        """Those that end a taught turn, at which generation must stop."""

    def write(self, conversation: Conversation, prompts: bool = False) -> Written:
        """With `prompts`, it ends ready for the assistant's turn. Raises `Dropped` rather than leave anything out."""
        turns = conversation.turns
        if conversation.tools or any(turn.calls or turn.role == "tool" for turn in turns):
            raise Dropped(f"the {self.name} template has no place for tools; use template: chat")
        if any(turn.reasoning for turn in turns) or "documents" in conversation.options:
            raise Dropped(
                f"the {self.name} template has no place for reasoning or documents; "
                f"use template: chat, or list the field in {IGNORE_KEY}"
            )
        unused = (*conversation.options, *(name for turn in turns for name in turn.details))
        return Written(list(self.pieces(conversation, prompts)), unused)

    def write_plain(self, conversations: Sequence[Conversation]) -> list[Written | None]:
        """Write many conversations of text alone, if that is quicker. Each one that gets None needs `write`."""
        return [None] * len(conversations)

    def pieces(self, conversation: Conversation, prompts: bool) -> Iterator[Piece]:
        raise NotImplementedError

    def remember(self) -> None:
        """Leave on the tokenizer all that prediction and an export need, to prompt the model as it was taught."""
        self.tokenizer.init_kwargs[TAUGHT_WITH] = {"template": self.name, "end_token_ids": self.end_tokens}

    def _required_eos(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise InputError(
                f"{self.key}.tokenizer.eos_token: the tokenizer has no EOS token to end answers with; name one."
            )
        return self.tokenizer.eos_token_id


def taught_with(tokenizer: Any) -> dict[str, Any]:
    """Return what `Template.remember` left on a tokenizer, which may since have been saved and loaded."""
    remembered = getattr(tokenizer, "init_kwargs", {}).get(TAUGHT_WITH)
    return remembered if isinstance(remembered, dict) else {}


def in_jinja(form: str, *expressions: str) -> str:
    """Return Jinja that fills a format string's fields with `expressions`, in order. Not every engine has `format`."""
    literals = [json.dumps(literal, ensure_ascii=False) for literal in re.split(r"\{\w*\}", form)]
    return " + ".join([*(part for pair in zip(literals, expressions) for part in pair), literals[-1]])
