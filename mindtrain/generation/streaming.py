"""Showing answers as they grow. A batch is shown in order, so a later answer waits for those before it."""

from typing import Any, TextIO

from mindtrain.generation.decoding import Answer
from mindtrain.generation.prompts import Prompt
from mindtrain.terminal import printable


def text_of(answer: Answer, tokenizer: Any) -> str:
    return decoded(answer.tokens[:-1] if answer.finish_reason == "stop" else answer.tokens, tokenizer)


def decoded(tokens: list[int], tokenizer: Any, keeps_special: bool = False) -> str:
    # A model's vocabulary is often padded beyond its tokenizer's.
    size = len(tokenizer)
    known = [token for token in tokens if token < size]
    return tokenizer.decode(known, skip_special_tokens=not keeps_special, clean_up_tokenization_spaces=False)


class Stream:
    def __init__(self, prompts: list[Prompt], answers: list[Answer], tokenizer: Any, output: TextIO) -> None:
        self.waiting, self.tokenizer, self.output = list(zip(prompts, answers)), tokenizer, output
        self.shown: str | None = None

    def update(self) -> None:
        while self.waiting:
            prompt, answer = self.waiting[0]
            if self.shown is None:
                asked = prompt.shown.get("prompt") or prompt.shown["messages"][-1]["content"]
                self._write(f"> {asked}\n")
                self.shown = ""
            text = text_of(answer, self.tokenizer)
            if not answer.finish_reason:
                text = text.rstrip("\ufffd")  # The last bytes of this character are still to come.
            self._write(text[len(self.shown) :])
            self.shown = max(text, self.shown, key=len)
            if not answer.finish_reason:
                return
            self._write("\n\n")
            self.waiting, self.shown = self.waiting[1:], None

    def _write(self, text: str) -> None:
        self.output.write(printable(text))
        self.output.flush()
