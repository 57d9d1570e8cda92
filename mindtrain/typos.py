"""Telling a slip of the keyboard from the name of something else.

Keys that look alike often mean different things, as `min_new_tokens` and `max_new_tokens` do. A wrong suggestion is
worse than none, because a user who follows it gets a run that starts.
"""

import re
from collections.abc import Iterable

_CONTRASTS = (
    "start stop end", "train eval test valid", "min max", "load save", "first last", "input output", "in out",
    "pre post", "low high", "src dst", "bos eos eod pad unk", "q k v o kv qk qkv p", "dp mp pp cp ep tp",
    "enable disable", "encode decode", "encoder decoder", "norm num", "mode model moe", "rate ratio", "mlp mtp mla",
)  # fmt: skip
"""Words that are near in spelling or that fill the same place in a name. One is never a slip for another."""
_LETTERS_FOR_TWO_SLIPS = 8


def likely_meant(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that is a slip or two away; or else the only one that has just one more word."""
    written, candidates = _words(name), {each: _words(each) for each in known}
    letters = "".join(written)
    most = 2 if len(letters) >= _LETTERS_FOR_TWO_SLIPS else 1 if len(letters) > 2 else 0
    slips = {
        each: _slips(letters, "".join(words))
        for each, words in candidates.items()
        if abs(len("".join(words)) - len(letters)) <= most and not _contrast(written, words)
    }
    if slips and min(slips.values()) <= most:
        return min(slips, key=slips.__getitem__)
    # A name with a word too many is not offered the shorter one, because that word asks for something more specific.
    longer = [
        each
        for each, words in candidates.items()
        if len(written) > 1 and any(words[:at] + words[at + 1 :] == written for at in range(len(words)))
    ]
    return longer[0] if len(longer) == 1 else None


def _words(name: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _contrast(written: list[str], known: list[str]) -> bool:
    """Whether the two differ in a number, or in words that each have a meaning of their own."""
    own, other = set(written) - set(known), set(known) - set(written)
    if any(map(str.isdecimal, own)) and any(map(str.isdecimal, other)):
        return True
    return any(own & group and other & group for group in (set(words.split()) for words in _CONTRASTS))


def _slips(typed: str, meant: str) -> int:
    """Count the letters that were added, left out, replaced, or swapped with their neighbour."""
    table = [[row + column for column in range(len(meant) + 1)] for row in range(len(typed) + 1)]
    for row, letter in enumerate(typed, 1):
        for column, wanted in enumerate(meant, 1):
            costs = [table[row - 1][column] + 1, table[row][column - 1] + 1]
            costs.append(table[row - 1][column - 1] + (letter != wanted))
            if row > 1 and column > 1 and (typed[row - 2], letter) == (wanted, meant[column - 2]):
                costs.append(table[row - 2][column - 2] + 1)
            table[row][column] = min(costs)
    return table[-1][-1]
