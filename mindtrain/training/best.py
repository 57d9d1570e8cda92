"""Ranking a run's evaluations, to keep its best checkpoint and to stop once it no longer improves.

Every rank sees the same figures, and so comes to the same view. Each checkpoint stores the ranking so far.
"""

import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from mindtrain.checkpoint.manifest import Ranking
from mindtrain.checkpoint.outcome import Best
from mindtrain.config.best import PREFIX, KeepBest
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, suggestion
from mindtrain.training.recipe_metrics import answer_metrics

if TYPE_CHECKING:
    from mindtrain.training.job import Job

logger = logging.getLogger(__name__)

_LOWER_IS_BETTER = re.compile(r".*_(loss|perplexity)")
_HIGHER_IS_BETTER = re.compile(r".*_(accuracy|margin|em|f1|rouge.*|bleu.*)")


def keep_best_of(recipe: Recipe) -> KeepBest | None:
    """A run that stops early has gone past its best weights, so it always keeps them."""
    if not recipe.trains:
        return None
    return recipe.keep_best or (KeepBest() if recipe.early_stopping else None)


def _greater_is_better(settings: KeepBest) -> bool | None:
    if settings.greater_is_better is not None:
        return settings.greater_is_better
    if _LOWER_IS_BETTER.fullmatch(settings.figure):
        return False
    return True if _HIGHER_IS_BETTER.fullmatch(settings.figure) else None


def _unknown_figure(name: str, known: Collection[str]) -> str:
    return f"keep_best.figure: this run's evaluation has no {name}. {suggestion(name, known)}".strip()


def ranking_problems(job: "Job") -> Iterator[str]:
    """Call this once the job has its meta model."""
    recipe, model = job.recipe, job.meta_model
    if not (settings := keep_best_of(recipe)):
        return
    names = [PREFIX + name for name in model.evaluation_report([1.0] * len(model.figures))]
    # A metric of answers, or a trainer of the user's, shows its figures' names only at the first evaluation.
    are_all_known = not answer_metrics(job.metrics) and recipe.trainer.type == Recipe().trainer.type
    if not recipe.evaluates:
        yield (
            f"{'keep_best' if recipe.keep_best else 'early_stopping'}: it goes by evaluations, and this run has none. "
            "Set train_dataset.validation_split or give an eval_dataset, and do not turn do_eval off."
        )
    elif are_all_known and settings.figure not in names:
        yield _unknown_figure(settings.figure, names)
    elif _greater_is_better(settings) is None:
        yield f"keep_best.greater_is_better: say whether a higher {settings.figure} is better, with True or False."


class BestWatch:
    """With neither `keep_best` nor `early_stopping`, it has no ranking and does nothing."""

    def __init__(self, recipe: Recipe, data: str = "", step: int = 0, saved: Ranking | None = None) -> None:
        """`data` is the fingerprint of the evaluation data, and `saved` is what a run had found by `step`."""
        self.stopping = recipe.early_stopping
        self.ranking: Ranking | None = None
        if not (settings := keep_best_of(recipe)):
            return
        self.ranking = Ranking(
            figure=settings.figure, greater_is_better=bool(_greater_is_better(settings)), data=data, since=step
        )
        if saved and saved.measure == self.ranking.measure:
            self.ranking = saved.model_copy()
        elif saved:
            logger.info("keep_best: its figure or the evaluation data has changed, so only later evaluations compete.")

    @property
    def best(self) -> Best | None:
        return self.ranking.best if self.ranking else None

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.stopping and self.ranking and self.ranking.evaluations_waited >= self.stopping.patience)

    def is_best_at(self, step: int) -> bool:
        return self.best is not None and self.best.step == step

    def see_first(self, figures: Mapping[str, float]) -> None:
        if self.ranking and math.isfinite(value := self._figure_in(figures)):
            self.ranking.first = value

    def _figure_in(self, figures: Mapping[str, float]) -> float:
        assert self.ranking
        if self.ranking.figure not in figures:
            raise InputError(_unknown_figure(self.ranking.figure, figures))
        return figures[self.ranking.figure]

    def see(self, step: int, figures: Mapping[str, float]) -> None:
        """Rank the evaluation after `step`. Of two that are equal, the earlier stays the best."""
        if not (ranking := self.ranking):
            return
        value = self._figure_in(figures)
        if self._beats(value, self.best.value if self.best else None):
            ranking.best = Best(figure=ranking.figure, value=value, step=step)
            logger.info(f"{ranking.figure} {value:.6g} is the best so far.")
        if self._beats(value, ranking.mark, self.stopping.min_delta if self.stopping else 0):
            ranking.mark, ranking.evaluations_waited = value, 0
        else:
            ranking.evaluations_waited += 1

    def why_stopped(self) -> str:
        assert self.ranking
        return f"{self.ranking.figure} did not improve in {self.ranking.evaluations_waited} evaluation(s) in a row."

    def warn_if_no_gain(self) -> None:
        """The starting weights are not a checkpoint, so they cannot win. But a user should hear if they would have."""
        first = self.ranking.first if self.ranking else None
        if self.best and first is not None and not self._beats(self.best.value, first):
            logger.warning(
                f"Training did not help: {self.best.figure} was {first:.6g} before it, and {self.best.value:.6g} at "
                "best. Try a lower learning rate, or more data."
            )

    def _beats(self, value: float, other: float | None, by: float = 0) -> bool:
        assert self.ranking
        sign = 1 if self.ranking.greater_is_better else -1
        return math.isfinite(value) and (other is None or sign * (value - other) > by)
