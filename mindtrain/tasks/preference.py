"""Aligning a language model on preference pairs: DPO, and its relatives that need no reference model.

Each method turns the two answers' log-probabilities into a reward for each, and the rewards into a pair's loss. Every
figure is a mean over the step's pairs.
"""

from typing import Annotated, ClassVar, Literal

import numpy as np
from mindspore import Tensor, ops
from pydantic import Field

from mindtrain.config.schema import NonNegative, Positive
from mindtrain.errors import InputError
from mindtrain.models.base import Figure
from mindtrain.registry import register
from mindtrain.tasks.base import Task
from mindtrain.tasks.pairs import indicator, means_over_pairs, sequence_sums, sides, softplus

Smoothing = Annotated[NonNegative, Field(lt=0.5)]

_LOGGED = (
    "chosen_reward", "rejected_reward", "margin", "accuracy",
    "chosen_log_prob", "rejected_log_prob", "likelihood_accuracy",
)  # fmt: skip
_ROUNDING = 1e-6
"""Log-probabilities that differ by a smaller share than this are the same, as far as float32 can tell."""


class PreferenceTask(Task):
    """A subclass writes `rewards` and `pair_losses`. Both are graph code.

    Args:
        sft_weight: The weight of a plain language-modelling loss on the chosen answer, which is added to the pair's
            loss.
        disable_dropout: Turns off all dropout, LoRA's included, which would put noise in the rewards.
    """

    columns: ClassVar[tuple[str, ...]] = ("labels", "sequence_numbers", "answer_lengths", "pair_weights")
    dataset = "PreferenceDataset"
    target_name = "pairs"

    def __init__(self, loss: Figure, sft_weight: float, disable_dropout: bool) -> None:
        self.figures = (loss, Figure("sft_loss", sft_weight), *(Figure(name, 0.0) for name in _LOGGED))
        self.disable_dropout = disable_dropout

    def rewards(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """From each answer's summed log-probability, return its reward. Both are [rows, K]."""
        raise NotImplementedError

    def pair_losses(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """Return [pairs, 1]. It must be finite for an empty place too, where the log-probabilities are 0."""
        raise NotImplementedError

    def least_margins(self, log_probs: Tensor) -> Tensor | float:
        """Return the margin up to which each pair is a tie."""
        return 0.0

    def make_columns(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"seeds": np.zeros_like(batch["seeds"])} if self.disable_dropout else {}

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        log_probs = sequence_sums(outputs, batch["sequence_numbers"], batch["pair_weights"].shape[1])
        trained = (self.pair_losses(log_probs, batch), sides(-log_probs / batch["answer_lengths"])[0])
        known = ops.stop_gradient(log_probs)
        (better, worse), (chosen, rejected) = sides(self.rewards(known, batch)), sides(known)
        wins = indicator(better - worse > self.least_margins(known))
        logged = (better, worse, better - worse, wins, chosen, rejected, indicator(chosen > rejected))
        return means_over_pairs(trained + logged, batch["pair_weights"])

    def evaluation_report(self, figures: dict[str, float]) -> dict[str, float]:
        return super().evaluation_report(figures) | figures


def _margins(per_sequence: Tensor) -> Tensor:
    chosen, rejected = sides(per_sequence)
    return chosen - rejected


def _logistic_loss(margins: Tensor, label_smoothing: float) -> Tensor:
    """The cross-entropy against a label that is wrong with the probability `label_smoothing`."""
    return softplus(-margins) + label_smoothing * margins


@register("task", "dpo")
class DirectPreference(PreferenceTask):
    """Rafailov et al., 2023. `ipo` is from Azar et al., 2023, and `hinge` from Liu et al., 2023.

    Args:
        beta: Scales the log-ratios to the reference model. A higher value keeps the model closer to that.
        loss_type: The loss on a pair's margin: DPO's own `sigmoid`, IPO's squared loss, or a `hinge`.
        label_smoothing: The probability that a pair's label is wrong. Only the `sigmoid` loss takes it.
        reference_model: The reference's weights, in any form that `load_checkpoint` takes. Unset, they are those that
            training starts from.
    """

    columns = (*PreferenceTask.columns, "reference_log_probs")

    def __init__(
        self,
        beta: Positive = 0.1,
        loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid",
        label_smoothing: Smoothing = 0.0,
        sft_weight: NonNegative = 0.0,
        reference_model: str | None = None,
        disable_dropout: bool = True,
    ) -> None:
        if label_smoothing and loss_type != "sigmoid":
            raise InputError(f"task.label_smoothing: only the sigmoid loss has labels to smooth, and not {loss_type}.")
        super().__init__(Figure("dpo_loss", 1.0), sft_weight, disable_dropout)
        self.beta, self.loss_type, self.label_smoothing = beta, loss_type, label_smoothing
        self.reference_model = reference_model

    def rewards(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        log_ratios = log_probs - batch["reference_log_probs"]
        return self.beta * (log_ratios / batch["answer_lengths"] if self.loss_type == "ipo" else log_ratios)

    def pair_losses(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        margins = _margins(self.rewards(log_probs, batch))
        if self.loss_type == "ipo":
            return ops.square((margins - 0.5) / self.beta)
        if self.loss_type == "hinge":
            return (1 - margins) * indicator(margins < 1)
        return _logistic_loss(margins, self.label_smoothing)

    def least_margins(self, log_probs: Tensor) -> Tensor:
        """While the model is still its reference, rounding alone would decide each pair, and by the layout."""
        chosen, rejected = sides(log_probs)
        return -_ROUNDING * self.beta * (chosen + rejected)


@register("task", "simpo")
class SimplePreference(PreferenceTask):
    """Meng et al., 2024. It needs no reference model.

    Args:
        beta: Multiplies an answer's mean log-probability, to give its reward.
        gamma: The margin by which the chosen answer's reward should win.
        label_smoothing: The probability that a pair's label is wrong.
    """

    def __init__(
        self,
        beta: Positive = 2.0,
        gamma: NonNegative = 0.5,
        label_smoothing: Smoothing = 0.0,
        sft_weight: NonNegative = 0.0,
        disable_dropout: bool = True,
    ) -> None:
        super().__init__(Figure("simpo_loss", 1.0), sft_weight, disable_dropout)
        self.beta, self.gamma, self.label_smoothing = beta, gamma, label_smoothing

    def rewards(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return self.beta * log_probs / batch["answer_lengths"]

    def pair_losses(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return _logistic_loss(_margins(self.rewards(log_probs, batch)) - self.gamma, self.label_smoothing)


@register("task", "orpo")
class OddsRatioPreference(PreferenceTask):
    """Hong et al., 2024: instruction tuning on the chosen answer, plus a loss on the ratio of the odds.

    Args:
        beta: The weight of the odds-ratio loss, beside the language-modelling loss on the chosen answer.
    """

    def __init__(self, beta: Positive = 0.1, disable_dropout: bool = True) -> None:
        super().__init__(Figure("odds_ratio_loss", beta), 1.0, disable_dropout)
        self.beta = beta

    def rewards(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return self.beta * log_probs / batch["answer_lengths"]

    def pair_losses(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        means = log_probs / batch["answer_lengths"]
        return softplus(-_margins(means - _log_of_complement(means)))


def _log_of_complement(log_p: Tensor) -> Tensor:
    """Return log(1 - p). Near p = 1 the subtraction would round to 0, so a series takes its place."""
    gap = -log_p * indicator(log_p < 0)
    is_near = indicator(gap < 0.01)
    series = gap * (1 - gap / 2 + gap * gap / 6) + 1e-9
    return is_near * ops.log(series) + (1 - is_near) * ops.log1p(-ops.exp(-gap - is_near))
