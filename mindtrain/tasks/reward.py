"""Reward modelling: a pair's chosen answer should score above its rejected one."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from mindtrain.config.schema import NonNegative
from mindtrain.errors import InputError
from mindtrain.layers.head import LanguageModelHead, ScoreHead, last_tokens
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure, Model
from mindtrain.models.weight_table import Export, Part, Stored, WeightTable
from mindtrain.operators import narrow, split_evenly
from mindtrain.registry import register
from mindtrain.tasks.base import Task
from mindtrain.tasks.pairs import indicator, means_over_pairs, sequence_sums, sides, softplus

_SCORE = "score.weight"


class Scoring(Task):
    """What the two kinds of reward model share: a head that gives each token a score."""

    target_name = "pairs"
    scores_texts = True

    def make_head(self, setup: Setup, language_head: LanguageModelHead) -> ScoreHead:
        return ScoreHead(setup, language_head.projection.inputs)

    def weight_table(self, of_model: WeightTable) -> WeightTable:
        return RewardWeights(of_model)


@register("task", "reward")
class RewardModelling(Scoring):
    """The Bradley-Terry loss, on the score at each side's last token.

    Args:
        center_rewards_coefficient: The weight of a loss on the square of a pair's summed scores, which keeps them near
            0.
        disable_dropout: Turns off all dropout, LoRA's included. For a `*RewardModel` class the default is False.
    """

    columns = ("last_token_numbers", "pair_weights")
    dataset = "ScoredPairDataset"
    template = "chat"

    def __init__(self, center_rewards_coefficient: NonNegative = 0.0, disable_dropout: bool = True) -> None:
        self.centres, self.disable_dropout = center_rewards_coefficient > 0, disable_dropout
        logged = (Figure(name, 0.0) for name in ("accuracy", "margin", "chosen_reward", "rejected_reward"))
        centring = [Figure("centring_loss", center_rewards_coefficient)] * self.centres
        self.figures = (Figure("pair_loss", 1.0), *logged, *centring)

    def for_model(self, model_class: type[Model]) -> Task:
        if model_class.fixed_task != "reward":
            return self
        if self.centres:
            raise InputError(
                f"task.center_rewards_coefficient: {model_class.__name__} has MindRLHF's loss, which has no such term. "
                "Remove model.arch to use the plain model."
            )
        return PerTokenRewardModelling(self.disable_dropout)

    def exported_settings(self, special_ids: dict[str, int | None]) -> dict[str, Any]:
        """transformers finds a text's last token by the config's pad id, so that must be the saved tokenizer's."""
        return {"pad_token_id": special_ids["pad_token_id"]} if special_ids else {}

    def make_columns(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        numbers = batch["sequence_numbers"]
        is_last = np.diff(numbers, axis=1, append=-1) != 0
        seeds = batch["seeds"] * (not self.disable_dropout)
        return {"last_token_numbers": np.where(is_last, numbers, -1), "seeds": seeds}

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        weights = batch["pair_weights"]
        chosen, rejected = sides(sequence_sums(outputs, batch["last_token_numbers"], weights.shape[1]))
        margins = chosen - rejected
        centring = (ops.square(chosen + rejected),) if self.centres else ()
        return means_over_pairs(
            (softplus(-margins), indicator(margins > 0), margins, chosen, rejected) + centring, weights
        )


@register("task", "mindrlhf_reward")
class PerTokenRewardModelling(Scoring):
    """MindRLHF's loss, at each position from where the answers part. It is the task of the `*RewardModel` types.

    Args:
        disable_dropout: Turns off all dropout, LoRA's included. MindRLHF trains with it on.
    """

    figures = (Figure("pair_loss", 1.0), Figure("accuracy", 0.0), Figure("margin", 0.0))
    columns = ("lengths", "token_weights", "row_weights")
    dataset = "RewardModelDataset"
    template = "reward"

    def __init__(self, disable_dropout: bool = False) -> None:
        self.disable_dropout = disable_dropout

    def make_columns(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"seeds": np.zeros_like(batch["seeds"])} if self.disable_dropout else {}

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        losses = softplus(-_margins(outputs)) * _of_pairs(batch["token_weights"])
        margins = _margins(last_tokens(ops.stop_gradient(outputs).reshape(-1, 1), batch["lengths"]))
        pair_weights = 2 * _of_pairs(batch["row_weights"])
        return losses.sum(), (indicator(margins > 0) * pair_weights).sum(), (margins * pair_weights).sum()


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
