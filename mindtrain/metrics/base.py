"""The two kinds of metric: one that a task computes on the device, and one that scores generated text on the host."""

from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar


class TaskMetric:
    """Names a figure that a task's evaluation reports anyway. A run that would not report it is refused."""

    figure: ClassVar[str]
    task: ClassVar[str]
    """The type of a task that reports it."""


class AnswerMetric:
    """Compares each generated answer with the data's own. A subclass writes `score`."""

    def score(self, answer: str, reference: str) -> dict[str, float]:
        """Return one answer's scores by name. The answer may be empty, but the reference never is."""
        raise NotImplementedError

    def summarise(self, scores: Sequence[dict[str, float]]) -> dict[str, float]:
        """Return the evaluation's figures, given the scores of every answer. By default they are the means."""
        return {name: fmean(each[name] for each in scores) for name in scores[0]}


Metric = TaskMetric | AnswerMetric
