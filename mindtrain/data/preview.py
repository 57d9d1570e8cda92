"""Showing a row as text, so that a user can check which tokens are supervised."""

import itertools
from typing import Any

import numpy as np

from mindtrain.data.samples import Sample
from mindtrain.rows import IGNORED

_SAMPLES_SHOWN = 3
_TOKENS_SHOWN = 600


def show_sample(row: Sample, tokenizer: Any | None) -> str:
    """Each packed sample goes on a line of its own, with the tokens that are targets in [[ ]]."""
    starts = [*np.flatnonzero(row.positions == 0), len(row.positions)]
    lines = [_show(row.cut(start, stop), tokenizer) for start, stop in zip(starts, starts[1 : _SAMPLES_SHOWN + 1])]
    if (more := len(starts) - 1 - len(lines)) > 0:
        lines.append(f"... and {more} more")
    return "\n".join(f"  {line}" for line in lines)


def _show(sample: Sample, tokenizer: Any | None) -> str:
    # A target is shown in the place of the token that it predicts, so a wrong shift shows as wrong text.
    following = [*sample.input_ids[1:], None]
    tokens = [(sample.input_ids[0], False)]
    tokens += [
        (token, False) if target == IGNORED else (target, True) for token, target in zip(following, sample.targets)
    ]
    tokens = [(int(token), is_target) for token, is_target in tokens if token is not None]
    text = ""
    for is_target, run in itertools.groupby(tokens[:_TOKENS_SHOWN], key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        words = tokenizer.decode(ids) if tokenizer else f" {' '.join(map(str, ids))} "
        text += f"[[{words}]]" if is_target else words
    return printable(text) + " ..." * (len(tokens) > _TOKENS_SHOWN)


def printable(text: str) -> str:
    """Escape control characters, so that those in the data do not reach the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
