"""The network of the pass before training, which finds each answer's log-probability under the reference weights.

It is the training network's own model, weights and head, so the card holds nothing twice. Only the last cell differs.
A step's results can leave a partitioned graph only as sums over micro-batches and ranks, so each answer is given a
figure of its own, to which every other row adds 0.
"""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.config.parallelism import ZERO_BUBBLE_V
from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.head import Head
from mindtrain.models.base import Figure, Model
from mindtrain.parallel.mesh import EVERY_RANK, ROWS, Mesh, Output
from mindtrain.rows import RowShape
from mindtrain.tasks.base import Task
from mindtrain.tasks.network import TaskNetwork
from mindtrain.tasks.pairs import sequence_sums

REFERENCE_COLUMN = "reference_log_probs"


def needs_reference(task: Task) -> bool:
    return REFERENCE_COLUMN in task.columns


class ReferenceNetwork(Model):
    """It takes the columns of `trained`, with each row's number in the step in place of the reference's column."""

    def __init__(self, trained: TaskNetwork, mesh: Mesh, rows: RowShape, pairs_a_row: int) -> None:
        super().__init__(auto_prefix=False)
        layout, side_figures = mesh.layout, trained.figures[len(trained.task.figures) :]
        self.backbone, self.plan, self.decoded_count = trained.backbone, trained.plan, trained.decoded_count
        self.step_rows, self.places = layout.dp * layout.shard_rows * rows.sequences, 2 * pairs_a_row // rows.sequences
        self.answers = self.step_rows * self.places
        self.figures = (Figure("log_prob", 0.0),) * (self.answers + len(side_figures))
        self.read = tuple(map(trained.columns.index, ("labels", "sequence_numbers", REFERENCE_COLUMN)))
        self.seeds = trained.columns.index("seeds")
        self.log_probs = _LogProbs(mesh, self.backbone.head, self.step_rows, self.places, len(side_figures))
        if layout.pp > 1:
            self.log_probs.pipeline_stage = trained.loss.pipeline_stage
        if layout.pp_schedule == ZERO_BUBBLE_V:
            self.log_probs.pipeline_segment = trained.loss.pipeline_segment

    def numbered(self, columns: tuple[np.ndarray, ...], first_row: int) -> tuple[Any, ...]:
        """Return a rank's columns for this network. Its rows are the step's from `first_row` on."""
        numbers = first_row + np.arange(len(columns[0]), dtype=np.int32).reshape(-1, 1)
        return tuple(numbers if index == self.read[-1] else column for index, column in enumerate(columns))

    def construct(self, *columns: Tensor) -> Tensor:
        hidden, side = self.backbone.decode(*columns[: self.decoded_count])
        return self.log_probs(columns[self.seeds], hidden, *[columns[index] for index in self.read], *side)

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        first, layers, last = self.backbone.sections()
        return first, layers, [self.log_probs if cell is self.backbone.head else cell for cell in last]


class _LogProbs(Layer):
    """The side figures come last. Nothing reads them, but a pipeline that did not use them would wait for ever."""

    def __init__(self, mesh: Mesh, head: Head, step_rows: int, places: int, side_figures: int) -> None:
        super().__init__(auto_prefix=False)
        self.head, self.row, self.step_rows, self.places = head, mesh.row, step_rows, places
        inputs = [mesh.hidden, ROWS, ROWS, ROWS, *[EVERY_RANK] * bool(side_figures)]
        count = step_rows * places + side_figures
        shares = Output(EVERY_RANK, ms.float32, lambda *_: (mesh.layout.stage_ranks, count))
        self.run = self.per_rank(mesh, self.local, inputs, shares, reads=head.weights)

    def construct(self, seeds: Tensor, hidden: Tensor, *others: Tensor) -> Tensor:
        return self.run.with_seeds(seeds, hidden, *others)

    def local(
        self, weights: Weights, hidden: Tensor, labels: Tensor, numbers: Tensor, row_numbers: Tensor, *side: Tensor
    ) -> Tensor:
        per_token = self.row.sum(self.head.per_token(weights, hidden, {"labels": labels}))
        by_place = ops.transpose(sequence_sums(per_token, numbers, self.places), (1, 0))
        of_each = ops.tile(row_numbers.reshape(1, -1), (self.places, 1))
        # Every rank that shares the rows has the same sums, so each counts a part of them.
        shares = sequence_sums(by_place, of_each, self.step_rows).reshape(1, -1) / self.row.size
        return ops.concat((shares,) + side, 1) if side else shares
