"""MindFormers' Alpaca prompt, but with each answer ending in the tokenizer's real EOS."""

import string
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.templates.base import TAUGHT_WITH, Piece, Template, in_jinja
from mindtrain.data.tokenizers.classes import leading_ids, leading_in_jinja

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
ANSWER_OPENS = "ASSISTANT: "
_FORMS = {"system": "{} ", "user": "USER: {} ", "assistant": ANSWER_OPENS + "{}"}
# This template has no generation prompt, because the model is trained to write "ASSISTANT: " itself.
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


class AlpacaTemplate(Template):
    name = "alpaca"

    def __init__(self, tokenizer: Any, key: str) -> None:
        super().__init__(tokenizer, key)
        self.end_tokens, self._start = [self._required_eos()], leading_ids(tokenizer)

    def pieces(self, conversation: Conversation, prompts: bool) -> Iterator[Piece]:
        yield from map(Piece, self._start)
        if conversation.turns[0].role != "system":
            yield Piece(_FORMS["system"].format(_SYSTEM))
        for turn in conversation.turns:
            yield Piece(_FORMS[turn.role].format(_worded(turn)), turn.is_taught)
            if turn.role == "assistant":
                yield Piece(self.end_tokens[0], turn.is_taught)

    def remember(self, words_questions: bool = True, keeps_chat_template: bool = False) -> None:
        """Record the template on the tokenizer.

        `words_questions` says whether a plain question gets Alpaca's instruction prompt.
        """
        super().remember()
        self.tokenizer.init_kwargs[TAUGHT_WITH]["words_questions"] = words_questions
        if not keeps_chat_template:
            self.tokenizer.chat_template = self._in_jinja(words_questions)

    def _in_jinja(self, words_questions: bool) -> str:
        content, question = "message.content", _FORMS["user"]
        with_input, without_input = (_WITH_INPUT, _WITHOUT_INPUT) if words_questions else ("{}\n\n{}", "{}")
        return _ALPACA_IN_JINJA.substitute(
            {role: in_jinja(form, content) for role, form in _FORMS.items()},
            start=leading_in_jinja(self.tokenizer),
            default_system=in_jinja(_FORMS["system"].format(_SYSTEM)),
            last_with_input=in_jinja(question.format(with_input), content, "message.input"),
            last_without_input=in_jinja(question.format(without_input), content),
        )


def with_last_question(conversation: Conversation, is_worded: bool) -> Conversation:
    """Make the last question an instruction or a plain message, as the saved chat template does."""
    turns = list(conversation.turns)
    for index in [index for index, turn in enumerate(turns) if turn.role == "user"][-1:]:
        asked = turns[index]
        turns[index] = replace(asked, context=asked.context or "") if is_worded else Turn("user", asked.text)
    return replace(conversation, turns=turns)


def _worded(turn: Turn) -> str:
    if turn.context is None:
        return turn.content
    return (_WITH_INPUT if turn.context else _WITHOUT_INPUT).format(instruction=turn.content, input=turn.context)
