"""Running a tokenizer's chat template, which transformers does in Jinja's sandbox.

A template's behaviour is found by probing: it is run on short made-up conversations, in which the markers `HERE` and
`THERE` show where each text ends up.
"""

import contextlib
import datetime
import json
import re
from typing import Any

import jinja2

from mindtrain.config.conversations import ConversationKeys
from mindtrain.data.conversations.conversation import Conversation, ToolCall, Turn
from mindtrain.data.conversations.messages import REASONING
from mindtrain.data.fields import BadRecord
from mindtrain.data.templates.markers import Message, marker
from mindtrain.errors import InputError

HERE, THERE = marker(0), marker(1)
QUESTION, ANSWER = Turn("user", "Why?"), Turn("assistant", "Because.")
_CALL_ID = "call12345"  # Mistral's templates insist on nine letters and digits.


def calling(name: str = "find") -> Turn:
    return Turn("assistant", calls=(ToolCall(name, {"what": "x"}, _CALL_ID),))


def result(text: str) -> Turn:
    return Turn("tool", text, details={"tool_call_id": _CALL_ID, "name": "find"})


class ChatProgram:
    def __init__(self, tokenizer: Any, key: str, keys: ConversationKeys) -> None:
        self.tokenizer, self.key = tokenizer, key
        if not (named := tokenizer.chat_template):
            raise InputError(f"{key}: the tokenizer has no chat template. Give tokenizer.chat_template, or use alpaca.")
        self._sources: dict[str, str] = dict(named) if isinstance(named, dict) else {"default": named}
        if "default" not in self._sources:
            raise InputError(f"{key}: of the tokenizer's chat templates, none is named 'default'. Give one.")
        self._today = datetime.datetime.combine(keys.template_date, datetime.time()).strftime
        source = " ".join(self._sources.values())
        self.words = set(re.findall(r"\w+", source))
        """Every word in the template's source. An option or a message's key that is not among them is never read."""
        keys_read = set(re.findall(r"""[.'"](\w+)""", source))
        self.reasoning_key = next((name for name in REASONING if name in keys_read), REASONING[0])
        for name, value in keys.chat_template_kwargs.items():
            if name not in self.words:
                raise InputError(f"conversations.chat_template_kwargs.{name}: the chat template has no such option.")
            # The default is written into the template, so that it also holds wherever an export is used.
            self.put_first(f"{{% set {name} = {name} | default({value!r}) %}}\n")
        # DeepSeek's templates join a call's arguments to other text, and so fail on an object.
        self._arguments_are_text = False
        if self.probe([QUESTION, calling(HERE), result("x")]) is None:
            self._arguments_are_text = True
            self._arguments_are_text = self.probe([QUESTION, calling(HERE), result("x")]) is not None

    @property
    def source(self) -> str | dict[str, str]:
        return self._sources if len(self._sources) > 1 else self._sources["default"]

    def put_first(self, jinja: str) -> None:
        self._sources = {name: jinja + source for name, source in self._sources.items()}

    def messages(self, turns: list[Turn]) -> list[Message]:
        messages = [turn.as_message(self.reasoning_key) for turn in turns]
        for message in messages if self._arguments_are_text else ():
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return messages

    def run(self, versions: list[list[Message]], like: Conversation, prompts: bool = False) -> list[str]:
        """Return the text of each list of messages, with the tools and options of `like`."""
        try:
            return self.tokenizer.apply_chat_template(
                versions,
                tools=like.tools or None,
                chat_template=(like.tools and self._sources.get("tool_use")) or self._sources["default"],
                add_generation_prompt=prompts,
                tokenize=False,
                strftime_now=self._today,
                **like.options,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{self.key}: the chat template is not valid Jinja: {error}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise BadRecord(f"the chat template refused it: {str(error).rstrip('.')}") from None

    def probe(self, turns: list[Turn], like: Conversation | None = None, prompts: bool = False) -> str | None:
        """Render these turns, and return the text after `HERE`.

        Return None if the template refuses them, or leaves `HERE` out.
        """
        # A few templates insist on a system turn.
        for start in ([], [Turn("system", "Help.")]):
            with contextlib.suppress(BadRecord):
                (text,) = self.run([self.messages(start + turns)], like or Conversation([]), prompts)
                return text.partition(HERE)[2] if HERE in text else None
        return None
