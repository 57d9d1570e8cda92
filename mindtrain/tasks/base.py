"""The base of every task."""

from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor

from mindtrain.layers.head import Head, LanguageModelHead
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure, Model
from mindtrain.models.weight_table import WeightTable


@ms.jit_class
class Task:
    """A subclass states `figures` and writes `loss`. Its constructor takes the keys of the recipe's `task`."""

    figures: tuple[Figure, ...]
    """What `loss` returns, in order. The loss is the sum of each times its weight, and all of them are logged."""
    columns: ClassVar[tuple[str, ...]] = ("labels", "target_weights")
    """The columns of a batch that the head and the loss read. Each has two axes, of which the first counts rows."""
    dataset: ClassVar[str] = "CausalLanguageModelDataset"
    """The type of dataset that makes its batches, unless the recipe names another."""
    target_name: ClassVar[str] = "targets"
    """What the figures are means over."""
    is_linear: ClassVar[bool] = False
    """Whether every figure is linear in the head's outputs. The ranks then need not sum those before `loss`."""
    reads_normalisers: bool = False
    """Whether the batch that `loss` gets also has `normalisers`: the log-sum-exp of each labelled token's logits."""
    scores_texts: ClassVar[bool] = False
    """Whether `run_mode: predict` gives each text the head's score, instead of continuing it."""
    template: ClassVar[str] = "none"
    """How prediction words a text, if neither the recipe nor the checkpoint says."""

    def for_model(self, model_class: type[Model]) -> "Task":
        """Return the task that this one stands for with such a model."""
        return self

    def make_head(self, setup: Setup, language_head: LanguageModelHead) -> Head:
        """Return the head to train. The model's own gives the log-probability of each token's label."""
        return language_head

    def weight_table(self, of_model: WeightTable) -> WeightTable:
        """Return where the weights are in other people's files. A task with a head of its own adds that head."""
        return of_model

    def exported_settings(self, special_ids: dict[str, int | None]) -> dict[str, Any]:
        """Return the keys of an export's config.json that the task decides, given the tokenizer's special ids."""
        return {}

    def make_columns(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """On the host, return the columns that the dataset does not give."""
        return {}

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Return what one data shard's micro-batch adds to each figure, as float32 scalars. This is graph code.

        `outputs` is the head's, as float32 [rows, S]. The step sums the results over micro-batches and ranks, so a
        mean takes its weights from the batch.
        """
        raise NotImplementedError

    def evaluation_report(self, figures: dict[str, float]) -> dict[str, float]:
        """Return what an evaluation reports, given the mean of each of this task's figures over the data."""
        loss = sum(figure.weight * figures[figure.name] for figure in self.figures if figure.weight)
        return {"loss": loss} | {figure.name: figures[figure.name] for figure in self.figures if not figure.weight}
