"""Turning conversations into token ids, with a flag on each token that the model must learn to produce."""

import json
import os
import re
import string
from typing import Any

import jinja2
import numpy as np

from mindtrain.data.conversations import Turn
from mindtrain.data.fields import BadRecord
from mindtrain.data.tokenizers import leading_ids
from mindtrain.errors import InputError

Encoded = tuple[np.ndarray, np.ndarray]

# These three strings are what existing Alpaca fine-tunes were trained on, so they must not change.
_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:"
)
_WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:"
)
_FORMS = {"system": "{} ", "user": "USER: {} ", "assistant": "ASSISTANT: {}"}
# It has no generation prompt, because the model is taught to write "ASSISTANT: " itself.
_ALPACA_IN_JINJA = string.Template("""\
{%- set last = namespace(question=-1) %}
{%- for message in messages %}
    {%- if message.role == "user" %}{% set last.question = loop.index %}{% endif %}
{%- endfor %}
{{- $start }}
{%- if messages[0].role != "system" %}{{ $default_system }}{% endif %}
{%- for message in messages %}
    {%- if message.role not in ["system", "user", "assistant"] or message.content is not string %}
        {{- raise_exception("Only text from the system, the user and the assistant was trained on.") }}
    {%- elif message.role == "system" %}
        {{- $system }}
    {%- elif message.role == "assistant" %}
        {{- $assistant }}{% if not message.content.endswith(eos_token) %}{{ eos_token }}{% endif %}
    {%- elif loop.index == last.question and message.input %}
        {{- $last_with_input }}
    {%- elif loop.index == last.question %}
        {{- $last_without_input }}
    {%- else %}
        {{- $user }}
    {%- endif %}
{%- endfor %}""")
_MARKER = "\ue000answer\ue001"


def in_jinja(form: str, *expressions: str) -> str:
    """Return Jinja that fills a format string's fields with `expressions`, in order. Not every engine has `format`."""
    literals = [json.dumps(literal, ensure_ascii=False) for literal in re.split(r"\{\w*\}", form)]
    return " + ".join([*(part for pair in zip(literals, expressions) for part in pair), literals[-1]])


class AlpacaTemplate:
    """MindFormers' prompt, but each answer ends with the tokenizer's real EOS."""

    def __init__(self, tokenizer: Any, key: str) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError(
                f"{key}.tokenizer.eos_token: the tokenizer has no EOS token to end answers with; name one."
            )
        self.tokenizer = tokenizer
        self.start = leading_ids(tokenizer)

    @staticmethod
    def phrase(instruction: str, extra: str) -> str:
        return (_WITH_INPUT if extra else _WITHOUT_INPUT).format(instruction=instruction, input=extra)

    def as_chat_template(self, words_questions: bool) -> str:
        """Return Jinja that gives the text of `encode`. `words_questions` applies `phrase` to the last question."""
        content, question = "message.content", _FORMS["user"]
        with_input, without_input = (_WITH_INPUT, _WITHOUT_INPUT) if words_questions else ("{}\n\n{}", "{}")
        return _ALPACA_IN_JINJA.substitute(
            {role: in_jinja(form, content) for role, form in _FORMS.items()},
            start="bos_token" if self.start else '""',
            default_system=in_jinja(_FORMS["system"].format(_SYSTEM)),
            last_with_input=in_jinja(question.format(with_input), content, "message.input"),
            last_without_input=in_jinja(question.format(without_input), content),
        )

    def encode(self, turns: list[Turn]) -> Encoded:
        if turns[0]["role"] != "system":
            turns = [{"role": "system", "content": _SYSTEM}, *turns]
        texts = [_FORMS[turn["role"]].format(turn["content"]) for turn in turns]
        ids, learnt = list(self.start), [False] * len(self.start)
        for turn, piece in zip(turns, self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]):
            is_answer = turn["role"] == "assistant"
            if is_answer and piece[-1] != self.tokenizer.eos_token_id:
                piece = [*piece, self.tokenizer.eos_token_id]
            ids += piece
            learnt += [is_answer] * len(piece)
        return np.array(ids), np.array(learnt)


class ChatTemplate:
    """The tokenizer's own template, applied once to the whole conversation.

    Templates may rewrite earlier turns, so a shorter conversation is not always a prefix of a longer one.
    Each answer is therefore found by rendering again with a marker in its place, and seeing what changed.
    """

    def __init__(self, tokenizer: Any, key: str) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"{key}.template: the tokenizer has no chat template. Give tokenizer.chat_template, or use alpaca."
            )
        if not tokenizer.is_fast:
            raise InputError(f"{key}.template: chat needs a tokenizer with a tokenizer.json, which tracks offsets.")
        self.tokenizer = tokenizer
        endings = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self.end_of_turn = re.compile(r"\s*(?:" + "|".join(map(re.escape, endings or ["\0"])) + ")")

    @staticmethod
    def phrase(instruction: str, extra: str) -> str:
        return f"{instruction}\n\n{extra}" if extra else instruction

    def encode(self, turns: list[Turn]) -> Encoded:
        text = self._render(turns)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        learnt = np.zeros(len(starts), bool)
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                first, last = self._answer_span(turns, index, text)
                learnt |= (stops > first) & (starts < last)
        return np.array(encoded["input_ids"]), learnt

    def _answer_span(self, turns: list[Turn], index: int, text: str) -> tuple[int, int]:
        marked = [*turns[:index], {"role": "assistant", "content": _MARKER}, *turns[index + 1 :]]
        before, found, after = self._render(marked).partition(_MARKER)
        if not found:
            return 0, 0
        first = len(os.path.commonprefix([text, before]))
        last = max(first, len(text) - len(os.path.commonprefix([text[::-1], after[::-1]])))
        # Whatever follows the generation prompt, an empty reasoning block say, is the model's to produce.
        if index and text.startswith(prompt := self._render(turns[:index], add_generation_prompt=True)):
            is_real_prompt = len(prompt) > len(self._render(turns[:index]))
            first = min(first, len(prompt)) if is_real_prompt else first
        ending = self.end_of_turn.match(text, last)
        return first, ending.end() if ending else last

    def _render(self, turns: list[Turn], **options: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(turns, tokenize=False, **options)
        except jinja2.TemplateError as error:
            raise BadRecord(f"the chat template refused it: {error}") from None
