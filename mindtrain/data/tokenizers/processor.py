"""The recipe's `processor` section, which names the tokenizer for prompts."""

from typing import Annotated, Any

from mindtrain import registry
from mindtrain.config.schema import Component, default_type

TEMPLATE_KEY = "processor.model_transform_template"


@registry.register(
    "processor",
    "TextProcessor",
    "BloomProcessor",
    "GLMProcessor",
    "LlamaProcessor",
    "PanguAlphaProcessor",
    "Qwen2Processor",
)
class TextProcessor:
    """Names the tokenizer for prompts.

    Args:
        tokenizer: The [tokenizer](#tokenizers) for prompts, and for a dataset that names none.
    """

    def __init__(self, tokenizer: dict[str, Any] | None = None) -> None:
        self.tokenizer_keys = tokenizer


@registry.register("processor")
class BaseXModalToTextProcessor(TextProcessor):
    """Also says how the pictures of prompts are prepared.

    Args:
        model_transform_template: The [template](#templates) that prepares the images of prompts. Unset, it is that of
            the training data.
    """

    def __init__(
        self,
        tokenizer: dict[str, Any] | None = None,
        model_transform_template: Annotated[Component, default_type("MllamaProcessor")] | None = None,
    ) -> None:
        super().__init__(tokenizer)
        if model_transform_template:
            provided = ("source", "model", "found_at", "pretrained_model_dir")
            registry.options("template", model_transform_template, TEMPLATE_KEY, provided)
        self.template = model_transform_template
