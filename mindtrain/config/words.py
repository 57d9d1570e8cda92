"""Pointing at a word of a command line without repeating its value, which may be a secret."""

import re
from collections.abc import Sequence

_OPTION = re.compile(r"--[\w.-]*")
# Base64 ends in `=`, so a word is taken for key=value only if something else follows that sign.
_ASSIGNMENT = re.compile(r"[a-z_][\w.]*=(?=[^=])")


def name_in(word: str) -> str:
    """Return the `--option` or `key=` that a word starts with, or nothing. Dots stand for the rest."""
    found = _OPTION.match(word) or _ASSIGNMENT.match(word)
    if not found:
        return ""
    return found[0] if found[0] in (word, word.partition("=")[0]) else f"{found[0]}..."


def describe(word: str, words: Sequence[str]) -> str:
    """Name one of `words` by its option or key, or else by its distance from the option before it."""
    if name := name_in(word):
        return f"'{name}'"
    index = len(words) - 1 - words[::-1].index(word)  # Of equal words, the first is more likely a rightful value.
    options = [place for place in range(index) if words[place].startswith("--")]
    if not options:
        return f"word {index + 1} after the command"
    return f"word {index - options[-1]} after {name_in(words[options[-1]])}"
