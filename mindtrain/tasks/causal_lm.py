"""Next-token prediction, for pretraining and for instruction tuning."""

import math

from mindspore import Tensor

from mindtrain.config.schema import NonNegative
from mindtrain.models.base import Figure
from mindtrain.models.language_model import LM_LOSS
from mindtrain.operators import total
from mindtrain.registry import register
from mindtrain.tasks.base import Task


@register("task", "causal_lm")
class CausalLanguageModelling(Task):
    """The mean cross-entropy of the supervised tokens.

    Args:
        z_loss: The weight of the mean square of those tokens' log-sum-exp of logits, which keeps the logits from
            drifting; 0 turns it off.
    """

    figures: tuple[Figure, ...] = (LM_LOSS,)
    is_linear = True

    def __init__(self, z_loss: NonNegative = 0.0) -> None:
        if z_loss:
            # A mixture of experts already has a figure called z_loss, for its routers.
            self.figures, self.reads_normalisers = (*self.figures, Figure("lm_z_loss", z_loss)), True

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        losses = (total(outputs * -batch["target_weights"]),)
        if not self.reads_normalisers:
            return losses
        return losses + (total(batch["normalisers"] * batch["normalisers"] * batch["target_weights"]),)

    def evaluation_report(self, figures: dict[str, float]) -> dict[str, float]:
        loss = figures[LM_LOSS.name]
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}
