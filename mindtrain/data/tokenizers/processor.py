"""The recipe's `processor` section, which names the tokenizer for prompts."""

from typing import Any

from mindtrain.registry import register


@register("processor", "TextProcessor", "BloomProcessor", "LlamaProcessor", "PanguAlphaProcessor")
class TextProcessor:
    """Names the tokenizer for prompts. A dataset of text that names no tokenizer uses this one too."""

    def __init__(self, tokenizer: dict[str, Any] | None = None) -> None:
        self.tokenizer_keys = tokenizer
