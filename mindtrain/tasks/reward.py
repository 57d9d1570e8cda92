"""Reward modelling: at each compared position, a pair's chosen answer should score above its rejected one."""

import re
from collections.abc import Collection
from dataclasses import replace

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.layers.head import LanguageModelHead, ScoreHead, last_tokens
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure
from mindtrain.models.weight_table import Export, Part, Stored, WeightTable
from mindtrain.operators import narrow, split_evenly
from mindtrain.registry import register
from mindtrain.tasks.base import Task

_SCORE = "score.weight"


@register("task", "reward")
class RewardModelling(Task):
    figures = (Figure("pair_loss", 1.0), Figure("accuracy", 0.0), Figure("margin", 0.0))
    columns = ("lengths", "token_weights", "row_weights")
    dataset = "RewardModelDataset"
    target_name = "pairs"
    scores_texts = True

    def make_head(self, setup: Setup, language_head: LanguageModelHead) -> ScoreHead:
        return ScoreHead(setup, language_head.projection.inputs)

    def weight_table(self, of_model: WeightTable) -> WeightTable:
        return RewardWeights(of_model)

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        losses = _softplus(-_margins(outputs)) * _of_pairs(batch["token_weights"])
        margins = _margins(last_tokens(ops.stop_gradient(outputs).reshape(-1, 1), batch["lengths"]))
        pair_weights = 2 * _of_pairs(batch["row_weights"])
        return losses.sum(), (ops.cast(margins > 0, ms.float32) * pair_weights).sum(), (margins * pair_weights).sum()


def _softplus(x: Tensor) -> Tensor:
    """Return log(1 + exp(x)), with neither it nor its gradient overflowing."""
    peak = ops.stop_gradient(ops.maximum(x, 0.0))
    return ops.log(ops.exp(x - peak) + ops.exp(-peak)) + peak


def _margins(per_row: Tensor) -> Tensor:
    chosen, rejected = split_evenly(per_row.reshape(per_row.shape[0] // 2, -1), 2, 1)
    return chosen - rejected


def _of_pairs(per_row: Tensor) -> Tensor:
    """Return the first row of each pair, for a column that is the same in both."""
    return narrow(per_row.reshape(per_row.shape[0] // 2, -1), 1, 0, per_row.shape[1])


class RewardWeights(WeightTable):
    """The backbone's table, and the head under the name that transformers' sequence classifiers give it."""

    def __init__(self, backbone: WeightTable) -> None:
        self.backbone, self.head_names = backbone, backbone.head_names

    def stored_as(self, name: str) -> Stored:
        return Stored([_SCORE]) if name == "head.score" else self.backbone.stored_as(name)

    def upstream_parts(self, hugging_face_name: str) -> list[Part]:
        if hugging_face_name != _SCORE:
            return self.backbone.upstream_parts(hugging_face_name)
        return [
            Part(prefix + name) for prefix in ("", "transformer.") for name in ("vhead.weight", "vhead.vhead.weight")
        ]

    def dispensable(self, spare: Collection[str]) -> set[str]:
        return self.backbone.dispensable(spare)

    def export(self) -> Export:
        plan = self.backbone.export()
        classifier = re.sub("(ForCausalLM|LMHeadModel)$", "ForSequenceClassification", plan.config["architectures"][0])
        labels = {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
        return replace(plan, config=plan.config | labels | {"architectures": [classifier]})
