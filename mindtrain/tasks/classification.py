"""Prompt classification: a language model picks, among a question's choices, the one that it finds likeliest."""

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.models.base import Figure
from mindtrain.operators import narrow, total
from mindtrain.registry import register
from mindtrain.tasks.base import Task


@register("task", "prompt_classification")
class PromptClassification(Task):
    """A choice's score is the mean log-probability of its scored tokens. The loss is that of the right choice."""

    figures = (Figure("choice_loss", 1.0), Figure("prompt_accuracy", 0.0))
    columns = ("labels", "target_shares", "right_choice", "earlier_choices", "row_weights")
    dataset = "PromptClassificationDataset"
    target_name = "questions"

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        choices = batch["right_choice"].shape[1]
        scores = total(outputs * batch["target_shares"], (1,), True).reshape(-1, choices)
        right = total(scores * _of_questions(batch["right_choice"]), (1,), True)
        # Of equal scores the first wins, so the right choice must beat those before it and equal the rest.
        earlier = _of_questions(batch["earlier_choices"])
        passed = ops.cast(right > scores, ms.float32) * earlier + ops.cast(right >= scores, ms.float32) * (1 - earlier)
        is_right = ops.cast(total(passed, (1,), True) > choices - 0.5, ms.float32)
        weights = total(batch["row_weights"].reshape(-1, choices), (1,), True)
        return total(-right * weights), total(is_right * weights)


def _of_questions(per_row: Tensor) -> Tensor:
    """Return each question's first row, for a column with an entry for each choice that is the same in all its rows."""
    choices = per_row.shape[1]
    return narrow(per_row.reshape(-1, choices * choices), 1, 0, choices)
