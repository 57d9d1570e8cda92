"""The sections that judge a run by its evaluations: `keep_best` and `early_stopping`."""

from typing import Annotated

from pydantic import Field, field_validator

from mindtrain.config.schema import Count, NonNegative, Section

PREFIX = "eval_"


class KeepBest(Section):
    figure: Annotated[str, Field(min_length=1)] = "eval_loss"
    """The evaluation's figure that ranks the checkpoints, as metrics.jsonl names it. `eval_` may be left off."""
    greater_is_better: bool | None = None
    """Whether a higher figure is better. Unset, it follows from the name, for all but your own figures."""

    @field_validator("figure")
    @classmethod
    def _with_prefix(cls, name: str) -> str:
        return PREFIX + name.removeprefix(PREFIX)


class EarlyStopping(Section):
    patience: Count = 3
    """The run ends after this many evaluations in a row that do not improve on the figure of `keep_best`."""
    min_delta: NonNegative = 0
    """The figure must improve by more than this for the count to start again."""
