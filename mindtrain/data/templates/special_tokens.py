"""Handling text that contains a special token, such as `<|im_end|>`.

The author may mean the token or its letters, so `conversations.special_tokens_in_text` says which.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mindtrain.data.conversations.conversation import Conversation
from mindtrain.data.fields import BadRecord

KEY = "conversations.special_tokens_in_text"
BREAK = "QZXJBREAKJXZQ"
"""Inserted into a special token's text, this keeps the tokenizer from matching the token.

The tokenizer's normaliser removes it afterwards.
"""
# Some tokenizers call these special, yet data is meant to hold them.
_TAGS = re.compile(r"</?(think|tool_call|tool_response|tools)>")


def special_tokens(tokenizer: Any) -> list[str]:
    added = [token.content for token in getattr(tokenizer, "added_tokens_decoder", {}).values() if token.special]
    # A tokenizer may use an ordinary character or word as its unknown or padding token.
    return [token for token in dict.fromkeys([*added, *tokenizer.all_special_tokens]) if _is_markup(token)]


def _is_markup(token: str) -> bool:
    return len(token) > 1 and not token.isalnum() and not token.isspace() and not _TAGS.fullmatch(token)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class SpecialTokenGuard:
    def __init__(self, tokenizer: Any, meaning: str, end_tokens: list[int], own_tokens: Iterable[str]) -> None:
        self.meaning = meaning
        self._tokens = any_of(set(special_tokens(tokenizer)) - set(own_tokens))
        ends = [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(end_tokens)]
        self._ends = tuple(token for token in ends if token)

    def applied_to(self, conversation: Conversation) -> Conversation:
        if self.is_plain(conversation):
            return conversation
        if self.meaning == "text":
            return conversation.with_each_text(lambda text: self._tokens.sub(_broken, text))
        # An end token at the end of an answer is removed, because the template writes one there anyway.
        turns = [
            replace(turn, content=self._without_end(turn.content)) if turn.role == "assistant" else turn
            for turn in conversation.turns
        ]
        ended = replace(conversation, turns=turns)
        return ended.with_each_text(self._refuse) if self.meaning == "refuse" else ended

    def is_plain(self, conversation: Conversation) -> bool:
        """Whether the conversation has only turns of text, and no special token in them."""
        if conversation.tools or conversation.options:
            return False
        search = self._tokens.search
        for turn in conversation.turns:
            if turn.calls or turn.details or turn.reasoning or search(turn.text):
                return False
        return True

    def _without_end(self, text: str) -> str:
        while end := next((token for token in self._ends if text.rstrip().endswith(token)), None):
            text = text.rstrip().removesuffix(end)
        return text

    def _refuse(self, text: str) -> str:
        if found := self._tokens.search(text):
            raise BadRecord(
                f"its text holds {found[0]}, which is a special token. Set {KEY} to 'text' if those letters are "
                "meant, or to 'token' if the token is"
            )
        return text


def _broken(token: re.Match[str]) -> str:
    return token[0][:-1] + BREAK + token[0][-1]
