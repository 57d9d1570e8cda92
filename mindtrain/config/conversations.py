"""The `conversations` section. Training, evaluation and prediction share it, so that they format a prompt alike."""

import datetime
from typing import Any, Literal

from pydantic import field_validator

from mindtrain.config.schema import Section

# These are arguments of `apply_chat_template` itself, so as options they would replace the template or the messages.
_NOT_OPTIONS = {
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations", "max_length",
    "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors", "self", "strftime_now",
    "tokenize", "tokenizer_kwargs", "tools", "truncation",
}  # fmt: skip


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name in _NOT_OPTIONS or not name.isidentifier():
            raise ValueError(f"{name[:60]!r} cannot be an option of a chat template")
    return options


class ConversationKeys(Section):
    ignore_fields: list[str] = []
    """The fields of records or of messages that are not read."""
    special_tokens_in_text: Literal["refuse", "token", "text"] = "refuse"
    """Whether a special token in the data is refused, read as that `token`, or read as plain `text`."""
    chat_template_kwargs: dict[str, Any] = {}
    """Options for the chat template, such as `enable_thinking`. A record's own options win."""
    template_date: datetime.date = datetime.date(2024, 7, 26)
    """The date that a chat template gets as today's.

    The real date would make the rows differ between ranks, and after a resume.
    """

    @field_validator("ignore_fields", mode="before")
    @classmethod
    def _as_list(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @field_validator("chat_template_kwargs")
    @classmethod
    def _as_json_would_hold(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Turn dates back into text, because YAML may read `date_string: 2025-01-02` as a date."""
        return {
            name: str(value) if isinstance(value, datetime.date) else value
            for name, value in checked_options(options).items()
        }
