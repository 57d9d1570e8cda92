"""Exact match and F1 for question answering, by the rules of CMRC 2018 or of SQuAD. Both are percentages."""

import re
import string
from collections import Counter
from difflib import SequenceMatcher
from typing import Literal

from mindtrain.metrics.base import AnswerMetric
from mindtrain.registry import register

_CMRC_PUNCTUATION = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
_SQUAD_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LETTERS = r"[^\W\u4e00-\u9fa5]+"
_CMRC_TOKEN = re.compile(rf"{_LETTERS}(?:[.']{_LETTERS})*|\S")
"""A word or a number, or else one Chinese character or one sign."""


@register("metric")
class EmF1Metric(AnswerMetric):
    """The exact match and the F1 of each answer against its references.

    Args:
        rules: The benchmark whose way of comparing answers is used: CMRC 2018 for Chinese, or SQuAD for English.
        first_line_only: Scores only an answer's first line, since a base model goes on to invent questions.
    """

    def __init__(self, rules: Literal["cmrc", "squad"] = "cmrc", first_line_only: bool = True) -> None:
        self.compare = _by_cmrc if rules == "cmrc" else _by_squad
        self.first_line_only = first_line_only

    def score(self, answer: str, reference: str) -> dict[str, float]:
        answer = answer.strip().partition("\n")[0] if self.first_line_only else answer
        is_exact, shared, tokens = self.compare(answer.lower().strip(), reference.lower().strip())
        # The harmonic mean of shared / answer and shared / reference is 2 x shared / their sum.
        return {"em": 100.0 * is_exact, "f1": 200 * shared / tokens if tokens else 100.0 * is_exact}


def _by_cmrc(*texts: str) -> tuple[bool, int, int]:
    """Return whether two texts match, their longest shared run of tokens, and how many tokens they have in all."""
    answer, reference = (text.translate(_CMRC_PUNCTUATION) for text in texts)
    first, second = _CMRC_TOKEN.findall(answer), _CMRC_TOKEN.findall(reference)
    run = SequenceMatcher(None, first, second, autojunk=False).find_longest_match()
    return answer == reference, run.size, len(first) + len(second)


def _by_squad(*texts: str) -> tuple[bool, int, int]:
    """The same, but articles are left out and shared words count in any order."""
    first, second = (re.sub(r"\b(a|an|the)\b", " ", text.translate(_SQUAD_PUNCTUATION)).split() for text in texts)
    return first == second, (Counter(first) & Counter(second)).total(), len(first) + len(second)
