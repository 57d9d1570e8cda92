"""Checking the keys that override a tokenizer's special tokens and chat template. transformers accepts any text."""

import json
from collections.abc import Mapping
from pathlib import Path

from mindtrain.errors import InputError, MissingInput, suggestion
from mindtrain.limits import RECIPE_BYTES
from mindtrain.text_files import open_text

_TEMPLATE_KEY = "tokenizer.chat_template"


def nearest_marker(token: str, vocabulary: Mapping[str, int]) -> str:
    """Suggest a similar token among those in brackets.

    Searching the whole vocabulary is slow, and would suggest ordinary words.
    """
    return suggestion(token, (name for name in vocabulary if len(name) > 2 and name[0] + name[-1] in ("<>", "[]")))


def require_tokens(tokens: Mapping[str, str], vocabulary: Mapping[str, int]) -> None:
    """Refuse a special token that the vocabulary lacks. transformers would add it, with an untrained embedding."""
    problems = [
        f"tokenizer.{role}: '{token}' is not in the vocabulary. {nearest_marker(token, vocabulary)}".strip()
        for role, token in tokens.items()
        if token not in vocabulary
    ]
    if problems:
        raise InputError(*problems)


def chat_template_from(written: str) -> str:
    """Return the Jinja that a recipe gives, or that the file it names holds."""
    if _has_jinja(written):
        return written
    try:
        is_file = (path := Path(written).expanduser()).is_file()
    except (OSError, RuntimeError, ValueError):
        is_file = False
    if not is_file:
        raise MissingInput(
            f"{_TEMPLATE_KEY}: there is no file '{written[:200]}', and that is not a Jinja template either."
        )
    with open_text(path) as file:
        text = file.read(RECIPE_BYTES + 1)
    if len(text) > RECIPE_BYTES:
        raise InputError(f"{_TEMPLATE_KEY}: {path} is longer than the limit of {RECIPE_BYTES:,} characters.")
    try:
        # tokenizer_config.json and chat_template.json hold a template, but are not one.
        template = json.loads(text).get("chat_template")
    except (ValueError, AttributeError, RecursionError):
        template = text
    if not isinstance(template, str) or not _has_jinja(template):
        raise InputError(f"{_TEMPLATE_KEY}: {path} does not hold one Jinja template.")
    return template


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
