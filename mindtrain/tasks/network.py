"""What a step trains: a model under its task's head and loss, with each cell where the pipeline plan puts it."""

import re
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.errors import InputError, suggestion
from mindtrain.layers.base import Layer, Weights, name_weights, stated
from mindtrain.layers.head import Head
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import stored_name
from mindtrain.models.base import Figure, Model
from mindtrain.models.language_model import LM_LOSS, LanguageModel
from mindtrain.parallel.mesh import EVERY_RANK, ROWS, Output
from mindtrain.parallel.pipeline import PipelinePlan, Place
from mindtrain.tasks.base import Task

_DECODED_COLUMNS = ("input_ids", "position_ids", "lengths", "row_weights", "seeds")
_SEEDS = _DECODED_COLUMNS.index("seeds")


class Network(Model):
    """This class runs a model that computes its own loss. `TaskNetwork` runs any other."""

    def __init__(
        self, backbone: Model, task: Task, plan: PipelinePlan, ignored_tensors: Sequence[re.Pattern[str]]
    ) -> None:
        super().__init__(auto_prefix=False)
        name_weights(backbone)
        self.backbone, self.task, self.plan, self.ignored_tensors = backbone, task, plan, tuple(ignored_tensors)
        self.figures, self.weight_table = backbone.figures, backbone.weight_table

    def inputs(self, batch: Any) -> tuple[np.ndarray, ...]:
        """Return the columns of a dataset's batch that `construct` takes, in its order."""
        return tuple(batch)

    def construct(self, *columns: Tensor) -> Tensor:
        return self.backbone(*columns)

    def predict(self, *columns: Tensor) -> Tensor:
        return self.backbone.predict(*columns)

    def evaluation_report(self, means: Sequence[float]) -> dict[str, float]:
        """Return what an evaluation reports, given each figure's mean over the data."""
        if hasattr(self.backbone, "evaluation_report"):
            return self.backbone.evaluation_report(means)
        return self.task.evaluation_report({figure.name: mean for figure, mean in zip(self.task.figures, means)})

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        return self.backbone.sections()

    def beside_layers(self) -> list[nn.Cell]:
        return self.backbone.beside_layers()

    def places(self) -> list[tuple[nn.Cell, Place]]:
        """Return each cell of `sections` with its place."""
        first, layers, last = self.sections()
        encoder = [stated(cell, "is_encoder_block") and bool(cell.trainable_params()) for cell in first]
        return list(zip((*first, *layers, *last), self.plan.places(encoder, len(last))))

    def weights_of(self, stage: int) -> list[ms.Parameter]:
        held = {id(weight) for cell, place in self.places() if place.stage == stage for weight in cell.get_parameters()}
        return [weight for weight in self.get_parameters() if id(weight) in held]

    def tied_across_stages(self) -> set[str]:
        """Return the stored names of the weights that both ends of the pipeline hold."""
        return {stored_name(weight) for weight in self.get_parameters() if weight.spec.copy_of is not None}


class TaskNetwork(Network):
    def __init__(
        self,
        backbone: LanguageModel,
        task: Task,
        setup: Setup,
        plan: PipelinePlan,
        ignored_tensors: Sequence[re.Pattern[str]],
    ) -> None:
        language_head = backbone.head
        backbone.head = task.make_head(setup, language_head)
        super().__init__(backbone, task, plan, ignored_tensors)
        lm_loss, side_figures = backbone.figures[0], tuple(backbone.figures[1:])
        self.figures = (*(lm_loss if figure == LM_LOSS else figure for figure in task.figures), *side_figures)
        self.weight_table = task.weight_table(backbone.weight_table)
        kept = backbone.head.weights()
        self.replaced_weights = tuple(f"head.{name}" for name in language_head.weights() if name not in kept)
        self.loss = _Loss(setup, task, backbone.head, side_figures)

        decoded = _DECODED_COLUMNS + backbone.extra_columns
        self.columns = decoded + tuple(name for name in task.columns if name not in decoded)
        self.decoded_count, self.task_columns = len(decoded), tuple(map(self.columns.index, task.columns))

    def inputs(self, batch: Any) -> tuple[np.ndarray, ...]:
        named = batch._asdict()
        named |= self.task.make_columns(dict(named))
        for name in (name for name in self.columns if name not in named):
            raise InputError(
                f"task.type: {type(self.task).__name__} with {type(self.backbone).__name__} reads the column '{name}', "
                f"which neither the dataset nor `make_columns` gives. {suggestion(name, named)}"
            )
        return tuple(named[name] for name in self.columns)

    def construct(self, *columns: Tensor) -> Tensor:
        hidden, side = self.backbone.decode(*columns[: self.decoded_count])
        return self.loss(columns[_SEEDS], hidden, *[columns[index] for index in self.task_columns], *side)

    def predict(self, input_ids: Tensor, positions: Tensor, lengths: Tensor, *others: Tensor) -> Tensor:  # type: ignore[override]
        hidden, side = self.backbone.decode(input_ids, positions, lengths, *others)
        # A pipeline is cut before unused work is removed, so an ignored figure would be sent and never received.
        return ops.depend(self.backbone.head(hidden, lengths), side)

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        first, layers, last = self.backbone.sections()
        return first, layers, [self.loss if cell is self.backbone.head else cell for cell in last]


class _Loss(Layer):
    """Returns each rank's share of the task's figures and then of the side figures, as [ranks in a stage, figures]."""

    def __init__(self, setup: Setup, task: Task, head: Head, side_figures: tuple[Figure, ...]) -> None:
        super().__init__(auto_prefix=False)
        mesh, count = setup.mesh, len(task.figures) + len(side_figures)
        self.task, self.head, self.columns = task, head, task.columns
        self.count, self.task_count = count, len(task.figures)
        self.row, self.sums_outputs = mesh.row, mesh.row.size > 1 and not task.is_linear
        inputs = [mesh.hidden, *[ROWS] * len(task.columns), *[EVERY_RANK] * bool(side_figures)]
        shares = Output(EVERY_RANK, ms.float32, lambda *_: (mesh.layout.stage_ranks, count))
        self.run = self.per_rank(mesh, self.local, inputs, shares, reads=head.weights)

    def construct(self, seeds: Tensor, hidden: Tensor, *others: Tensor) -> Tensor:
        return self.run.with_seeds(seeds, hidden, *others)

    def local(self, weights: Weights, hidden: Tensor, *others: Tensor) -> Tensor:
        batch = {name: others[index] for index, name in enumerate(self.columns)}
        if self.task.reads_normalisers:
            outputs, normalisers = self.head.per_token_with_normalisers(weights, hidden, batch)
            batch["normalisers"] = self.row.sum(normalisers) if self.sums_outputs else normalisers
        else:
            outputs = self.head.per_token(weights, hidden, batch)
        figures = self.task.loss(self.row.sum(outputs) if self.sums_outputs else outputs, batch)
        if not isinstance(figures, tuple) or len(figures) != self.task_count:
            raise ValueError("A task's `loss` must return a tuple, with one scalar for each of its `figures`.")
        shares = [figure.reshape(1, 1) for figure in figures]
        if self.sums_outputs:
            # Every rank that shares the rows works out the same figures, so each counts a part of them.
            shares = [share / self.row.size for share in shares]
        shares += list(others[len(self.columns) :])
        joined = ops.concat(shares, 1) if len(shares) > 1 else shares[0]
        if joined.shape[1] != self.count:
            raise ValueError("A model's `decode` must return one column of side figures for each that it states.")
        return joined
