"""Showing answers as they grow. A batch is shown in order, so a later answer waits for those before it."""

from typing import Any, TextIO

from mindtrain.data.templates.alpaca import ANSWER_OPENS, AlpacaTemplate
from mindtrain.generation.decoding import Answer
from mindtrain.generation.prompts import Prompt
from mindtrain.terminal import printable


def text_of(answer: Answer, tokenizer: Any) -> str:
    return decoded(answer.tokens[:-1] if answer.finish_reason == "stop" else answer.tokens, tokenizer)


def decoded(tokens: list[int], tokenizer: Any, keeps_special: bool = False) -> str:
    # A model's vocabulary is often padded beyond its tokenizer's.
    # A fast tokenizer skips such ids itself, and would copy its whole vocabulary to say how large that is.
    if not getattr(tokenizer, "is_fast", False):
        size = len(tokenizer)
        tokens = [token for token in tokens if token < size]
    return tokenizer.decode(tokens, skip_special_tokens=not keeps_special, clean_up_tokenization_spaces=False)


def opening_of(template: str) -> str:
    """Return the role that a template teaches a model to write at the start of its answer."""
    return ANSWER_OPENS * (template == AlpacaTemplate.name)


class GrowingText:
    """An answer's text, in pieces that later tokens will not change. If it starts with `opening`, that is left out."""

    def __init__(self, answer: Answer, tokenizer: Any, opening: str = "") -> None:
        self.answer, self.tokenizer, self.opening = answer, tokenizer, opening
        self.shown = ""

    def more(self) -> str:
        text = text_of(self.answer, self.tokenizer)
        if not self.answer.finish_reason:
            text = text.rstrip("\ufffd")  # The last bytes of this character are still to come.
        if self.opening:
            text = text.lstrip(" ")
            is_undecided = self.opening.startswith(text) and not self.answer.finish_reason
            text = "" if is_undecided else text.removeprefix(self.opening.strip()).removeprefix(" ")
        piece = text[len(self.shown) :]
        self.shown = max(text, self.shown, key=len)
        return piece


class Stream:
    def __init__(self, prompts: list[Prompt], answers: list[Answer], tokenizer: Any, output: TextIO) -> None:
        self.waiting = [(prompt, GrowingText(answer, tokenizer)) for prompt, answer in zip(prompts, answers)]
        self.output, self._has_begun = output, False

    def update(self) -> None:
        while self.waiting:
            prompt, text = self.waiting[0]
            if not self._has_begun:
                self._write(f"> {prompt.question}\n")
                self._has_begun = True
            self._write(text.more())
            if not text.answer.finish_reason:
                return
            self._write("\n\n")
            self.waiting, self._has_begun = self.waiting[1:], False

    def _write(self, text: str) -> None:
        self.output.write(printable(text))
        self.output.flush()
