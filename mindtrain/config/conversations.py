"""The `conversations` section. It holds for training, evaluation and prediction alike, so that they cannot differ."""

import datetime
from typing import Any, Literal

from pydantic import field_validator

from mindtrain.config.schema import Section

# transformers reads these itself, so as a template's option they would replace the template or the conversation.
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
    special_tokens_in_text: Literal["refuse", "token", "text"] = "refuse"
    chat_template_kwargs: dict[str, Any] = {}
    template_date: datetime.date = datetime.date(2024, 7, 26)
    """Today, to a template that asks. The real date would change the rows between ranks, and after a resume."""

    @field_validator("ignore_fields", mode="before")
    @classmethod
    def _as_list(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @field_validator("chat_template_kwargs")
    @classmethod
    def _as_json_would_hold(cls, options: dict[str, Any]) -> dict[str, Any]:
        """YAML reads `date_string: 2025-01-02` as a date."""
        return {
            name: str(value) if isinstance(value, datetime.date) else value
            for name, value in checked_options(options).items()
        }
