"""From the columns of MindFormers' datasets to our batch, inside the graph, and from our figures to its one loss."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.parallel.mesh import EVERY_RANK, ROWS, Mesh, Output
from mindtrain.rows import IGNORED


class TheirColumns(nn.Cell):
    """Rows of S + 1 are shifted here. Rows of S come with labels that are already shifted."""

    def __init__(self, mesh: Mesh, seq_length: int, ignore_token_id: int, figure_weights: list[float]) -> None:
        super().__init__()
        layout = mesh.layout
        self.length, self.ignored, self.rows = seq_length, ignore_token_id, layout.dp * layout.micro_rows
        self.places = Tensor(np.arange(seq_length, dtype=np.int32).reshape(1, -1))
        self.figure_weights = Tensor(np.array([figure_weights], np.float32))

        def row_of(width: int, dtype: ms.dtype.Type = ms.int32) -> Output:
            return Output(ROWS, dtype, lambda first, *_: (first[0], width))

        self.inputs = mesh.per_rank(self._inputs, [ROWS], row_of(seq_length))
        self.targets = mesh.per_rank(self._targets, [ROWS], row_of(seq_length))
        self.masked = mesh.per_rank(self._masked, [ROWS, ROWS], row_of(seq_length))
        self.counting_up = mesh.per_rank(self._counting_up, [ROWS], row_of(seq_length))
        self.lengths = mesh.per_rank(self._lengths, [ROWS], row_of(1))
        self.seeds = mesh.per_rank(self._seeds, [ROWS], row_of(1))
        self.no_seeds = mesh.per_rank(self._zeros, [ROWS], row_of(1))
        self.row_weights = mesh.per_rank(self._row_weights, [ROWS], row_of(1, ms.float32))
        self.target_weights = mesh.per_rank(self._target_weights, [ROWS], row_of(1, ms.float32))
        self.data_shards = mesh.group(layout.dp, stride=layout.cp * layout.mp)
        self.weighted = mesh.per_rank(self._weighted, [EVERY_RANK], Output(EVERY_RANK, ms.float32))

    def construct(
        self, input_ids: Tensor, labels: Tensor | None, loss_mask: Tensor | None, position_ids: Tensor | None
    ) -> dict[str, Tensor]:
        if input_ids.shape[1] != self.length + 1 and (labels is None or input_ids.shape[1] != self.length):
            raise ValueError("Rows must have seq_length + 1 tokens, or seq_length tokens and shifted labels.")
        ids = self.inputs(input_ids)
        targets = self.targets(input_ids if labels is None else labels)
        if loss_mask is not None:
            targets = self.masked(targets, loss_mask)
        positions = self.counting_up(ids) if position_ids is None else self.inputs(position_ids)
        seeds = self.seeds(ids) if self.training else self.no_seeds(ids)
        return {
            "input_ids": ids,
            "labels": targets,
            "position_ids": positions,
            "lengths": self.lengths(ids),
            "target_weights": self.target_weights(targets),
            "row_weights": self.row_weights(ids),
            "seeds": seeds,
        }

    def loss(self, figures: Tensor) -> Tensor:
        return ops.ReduceSum()(self.weighted(figures))

    def _inputs(self, column: Tensor) -> Tensor:
        return ops.cast(ops.narrow(column, 1, 0, self.length), ms.int32)

    def _last(self, column: Tensor) -> Tensor:
        return ops.cast(ops.narrow(column, 1, column.shape[1] - self.length, self.length), ms.int32)

    def _targets(self, labels: Tensor) -> Tensor:
        return self._masked(self._last(labels), self._last(labels) != self.ignored)

    def _masked(self, targets: Tensor, mask: Tensor) -> Tensor:
        kept = ops.cast(self._last(mask) != 0, ms.int32)
        return targets * kept + IGNORED * (1 - kept)

    def _counting_up(self, ids: Tensor) -> Tensor:
        return ids * 0 + self.places

    def _zeros(self, ids: Tensor) -> Tensor:
        return ops.narrow(ids, 1, 0, 1) * 0

    def _lengths(self, ids: Tensor) -> Tensor:
        return self._zeros(ids) + self.length

    def _seeds(self, ids: Tensor) -> Tensor:
        """Their loop passes no step number, so a row's dropout masks come from its tokens."""
        return ops.cast(((ids + 1) * (self.places + 1) % 8191).sum(1, keepdims=True), ms.int32) * 2 + 1

    def _row_weights(self, ids: Tensor) -> Tensor:
        return ops.cast(self._zeros(ids), ms.float32) + 1 / self.rows

    def _target_weights(self, targets: Tensor) -> Tensor:
        count = self.data_shards.sum(ops.cast(targets != IGNORED, ms.float32).sum().reshape(1, 1))
        return ops.stop_gradient(ops.cast(self._zeros(targets), ms.float32) + 1 / ops.maximum(count, 1.0))

    def _weighted(self, figures: Tensor) -> Tensor:
        return figures * self.figure_weights
