"""Tokenising only the start of a text that is far longer than a row.

A tokenizer needs hundreds of bytes of memory for each character. The part that is kept always reaches well past the end
of the row, so the row is the same as from the whole text, and is still counted as cut.
"""

from collections.abc import Callable

SHORT_CHARACTERS = 2**16
"""A text of up to this many characters is tokenised whole."""
SPARE_TOKENS = 256
"""This many more tokens are kept, because cutting a text can change its last few."""


def enough_of_text(text: str, count_tokens: Callable[[str], int], tokens: int | None) -> str:
    """Return a start of `text` that has more than `tokens` tokens; or all of it, if it is short."""
    if tokens is None:
        return text
    size = max(SHORT_CHARACTERS, tokens)
    while size < len(text) and count_tokens(text[:size]) < tokens + SPARE_TOKENS:
        size *= 2
    return text[:size]
