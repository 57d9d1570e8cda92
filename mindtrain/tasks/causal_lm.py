"""Next-token prediction, for pretraining and for instruction tuning."""

import math

from mindspore import Tensor

from mindtrain.models.language_model import LM_LOSS
from mindtrain.operators import total
from mindtrain.registry import register
from mindtrain.tasks.base import Task


@register("task", "causal_lm")
class CausalLanguageModelling(Task):
    figures = (LM_LOSS,)
    is_linear = True

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (total(outputs * -batch["target_weights"]),)

    def evaluation_report(self, figures: dict[str, float]) -> dict[str, float]:
        loss = figures[LM_LOSS.name]
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}
