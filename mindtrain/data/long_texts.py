"""Texts far longer than a row. A tokenizer needs hundreds of bytes for each character, so it is given only their start.

What is kept always reaches well past the row's end. The row is therefore what the whole text would have given,
and is still counted as cut.
"""

from typing import Any

from mindtrain.data.conversations import Turn

SHORT_CHARACTERS = 2**16
"""Anything up to this is tokenised whole."""
SPARE_TOKENS = 256
"""Cutting a text can change its last few tokens."""
_END_OF_REASONING = "</think>"


def enough_of_text(text: str, tokenizer: Any, tokens: int | None) -> str:
    """Return a start of `text` that has more than `tokens` tokens; or all of it, if it is short."""
    if tokens is None:
        return text
    size = max(SHORT_CHARACTERS, tokens)
    while size < len(text) and _count(text[:size], tokenizer) < tokens + SPARE_TOKENS:
        size *= 2
    return text[:size]


def enough_of_turns(turns: list[Turn], tokenizer: Any, tokens: int | None) -> list[Turn]:
    """Return a conversation whose first `tokens` tokens are those of `turns`."""
    if tokens is None or sum(len(turn["content"]) + 1 for turn in turns) <= SHORT_CHARACTERS:
        return turns
    kept: list[Turn] = []
    room = tokens + SPARE_TOKENS
    for number, turn in enumerate(turns):
        # Templates treat the last turns apart, and some insist that the roles alternate, so turns go in pairs.
        if room < 0 and (len(turns) - number) % 2 == 0:
            return kept + [_enough_of_turn(last, tokenizer, tokens) for last in turns[-2:]]
        kept.append(_enough_of_turn(turn, tokenizer, tokens))
        room -= 1 + _count(kept[-1]["content"].rpartition(_END_OF_REASONING)[2], tokenizer)
    return kept


def _enough_of_turn(turn: Turn, tokenizer: Any, tokens: int) -> Turn:
    """Some templates leave out the reasoning, so what follows it must be enough by itself."""
    parts = turn["content"].rpartition(_END_OF_REASONING)
    return turn | {"content": "".join(enough_of_text(part, tokenizer, tokens) for part in parts)}


def _count(text: str, tokenizer: Any) -> int:
    return len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
