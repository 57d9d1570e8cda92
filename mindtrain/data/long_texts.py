"""Texts far longer than a row. A tokenizer needs hundreds of bytes for each character, so it is given only their start.

What is kept always reaches well past the row's end. The row is therefore what the whole text would have given,
and is still counted as cut.
"""

from collections.abc import Callable

SHORT_CHARACTERS = 2**16
"""Anything up to this is tokenised whole."""
SPARE_TOKENS = 256
"""Cutting a text can change its last few tokens."""


def enough_of_text(text: str, count_tokens: Callable[[str], int], tokens: int | None) -> str:
    """Return a start of `text` that has more than `tokens` tokens; or all of it, if it is short."""
    if tokens is None:
        return text
    size = max(SHORT_CHARACTERS, tokens)
    while size < len(text) and count_tokens(text[:size]) < tokens + SPARE_TOKENS:
        size *= 2
    return text[:size]
