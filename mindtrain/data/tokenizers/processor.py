"""The recipe's `processor` section, which names the tokenizer for prompts."""

from typing import Any

from mindtrain.registry import register


@register("processor", "TextProcessor", "BloomProcessor", "LlamaProcessor", "PanguAlphaProcessor")
class TextProcessor:
    """Its tokenizer also serves a dataset of text that names none."""

    def __init__(self, tokenizer: dict[str, Any] | None = None) -> None:
        self.tokenizer_keys = tokenizer
