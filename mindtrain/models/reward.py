"""The reward task. Put before a language model among a class's bases, it replaces that model's head and loss."""

from dataclasses import replace
from typing import Any, ClassVar

from mindspore import Tensor, nn

from mindtrain.layers.reward_head import RewardHead
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure
from mindtrain.models.language_model import LanguageModel
from mindtrain.models.weight_table import Export, Part, Stored, WeightTable

_SCORE = "score.weight"
_FIGURES = (Figure("pair_loss", 1.0), Figure("accuracy", 0.0), Figure("margin", 0.0))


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

    def export(self) -> Export:
        plan = self.backbone.export()
        classifier = plan.config["architectures"][0].replace("ForCausalLM", "ForSequenceClassification")
        labels = {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
        return replace(plan, config=plan.config | labels | {"architectures": [classifier]})


class RewardTask(LanguageModel):
    replaced_weights: ClassVar[tuple[str, ...]] = ("head.weight",)
    takes_pairs: ClassVar[bool] = True
    target_name: ClassVar[str] = "pairs"

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        self.figures, self.weight_table = _FIGURES, RewardWeights(self.weight_table)

    def make_head(self, setup: Setup, vocab_size: int, hidden_size: int, tied: bool) -> nn.Cell:
        return RewardHead(setup, hidden_size)

    def construct(  # type: ignore[override]
        self,
        input_ids: Tensor,
        positions: Tensor,
        lengths: Tensor,
        token_weights: Tensor,
        pair_weights: Tensor,
        seeds: Tensor,
    ) -> Tensor:
        hidden, _ = self.decode(input_ids, positions, lengths, pair_weights, seeds)
        return self.head(hidden, lengths, token_weights, pair_weights)

    def evaluation_report(self, figures: list[float]) -> dict[str, float]:
        return dict(zip(("loss", "accuracy", "margin"), figures))
