"""The base class of templates, which write a conversation as pieces of text and mark what is supervised in each.

In this package, a turn or a token that is "taught" is one that the loss is computed on.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from mindtrain.data.conversations.conversation import Conversation
from mindtrain.data.conversations.record_fields import IGNORE_KEY
from mindtrain.data.fields import Dropped
from mindtrain.errors import InputError

TAUGHT_WITH = "taught_with"
"""The key of tokenizer_config.json under which a checkpoint or an export records its template."""

Span = tuple[int, int]


class Piece(NamedTuple):
    """A part of a rendered conversation. Each piece is tokenised separately."""

    content: str | int
    """A text, or one token."""
    taught: bool | list[Span] = False
    """Whether all of it is supervised, or else the spans of its characters that are."""


class Written(NamedTuple):
    pieces: list[Piece]
    unused: tuple[str, ...] = ()
    """The options, and the keys of messages, that the template does not read."""
    notes: tuple[str, ...] = ()


class Template:
    name: ClassVar[str]
    own_tokens: ClassVar[tuple[str, ...]] = ()
    """The special tokens that a record's text may contain under this template."""

    def __init__(self, tokenizer: Any, key: str) -> None:
        self.tokenizer, self.key = tokenizer, key
        self.end_tokens: list[int] = []
        """The tokens that end a supervised turn. Generation must stop at them."""

    def write(self, conversation: Conversation, prompts: bool = False) -> Written:
        """Write a conversation as pieces. With `prompts`, it ends with the generation prompt.

        If the template would leave out any part of the conversation, `Dropped` is raised.
        """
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
        """Write many text-only conversations at once, if the template has a faster way.

        Those that get None need `write`.
        """
        return [None] * len(conversations)

    def pieces(self, conversation: Conversation, prompts: bool) -> Iterator[Piece]:
        raise NotImplementedError

    def remember(self) -> None:
        """Record on the tokenizer all that prediction and an export need to prompt the model as it was trained."""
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
