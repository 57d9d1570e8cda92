"""The parts of multi-token prediction, in which a position also learns the tokens after its next one.

A module that looks `depth` tokens further is given the token that far on, and predicts that token's label. Nothing is
read from beyond the end of a sample.
"""

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.layers.base import Flops, Layer, Weights
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.head import LanguageModelHead
from mindtrain.layers.linear import Linear
from mindtrain.layers.setup import Setup
from mindtrain.operators import narrow, total
from mindtrain.parallel.mesh import EVERY_RANK, ROWS, Output
from mindtrain.rows import IGNORED


def _shifted(column: Tensor, depth: int) -> Tensor:
    rows, length = column.shape
    return ops.concat((narrow(column, 1, depth, length - depth), ops.zeros((rows, depth), column.dtype)), 1)


def _further_on(column: Tensor, positions: Tensor, depth: int, past_the_end: int) -> Tensor:
    """Return the value of [rows, S] that is `depth` tokens on, where that is in the same sample."""
    is_within = ops.cast(_shifted(positions, depth) == positions + depth, column.dtype)
    return ops.stop_gradient((_shifted(column, depth) - past_the_end) * is_within + past_the_end)


class LookaheadEmbedding(Layer):
    def __init__(self, setup: Setup, table: ms.Parameter, depth: int) -> None:
        super().__init__()
        words, hidden_size = table.spec.shape
        self.depth, self.embedding = depth, Embedding(setup, words, hidden_size, table=table)
        self.later_tokens = setup.mesh.per_rank(self.local, [ROWS, ROWS], Output(ROWS, ms.int32))

    def construct(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.embedding(self.later_tokens(input_ids, positions))

    def local(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return _further_on(input_ids, positions, self.depth, 0)


class Join(Layer):
    """Projects a later token's embedding and a hidden state, side by side in that order, to one hidden state."""

    def __init__(self, setup: Setup, hidden_size: int) -> None:
        super().__init__()
        mesh, self.result_dtype = setup.mesh, setup.precision.residual
        self.projection = Linear(setup, "", 2 * hidden_size, hidden_size)
        held = hidden_size / (mesh.layout.mp if mesh.layout.sequence_parallel else 1)
        self.kept_bytes = setup.activation_bytes(2 * held)
        self.run = self.per_rank(mesh, self.local, [mesh.hidden] * 2, Output(mesh.hidden, self.result_dtype))

    def construct(self, embedded: Tensor, hidden: Tensor, seeds: Tensor) -> Tensor:
        return self.run.with_seeds(seeds, embedded, hidden)

    def local(self, weights: Weights, embedded: Tensor, hidden: Tensor) -> Tensor:
        return ops.cast(self.projection(ops.concat((embedded, hidden), 1), weights), self.result_dtype)


class LookaheadLoss(Layer):
    """Appends each rank's share of one module's loss to the side figures. The head is the model's own."""

    kept_kind = "logits"

    def __init__(self, setup: Setup, head: LanguageModelHead, depth: int) -> None:
        super().__init__()
        mesh = setup.mesh
        # The head is not a child of this layer, so that its weight has one place in the model.
        self.depth, self.log_probabilities, self.head_flops = depth, head.per_token, head.flops
        self.kept_bytes, self.passing_bytes = head.kept_bytes, head.passing_bytes
        inputs = [EVERY_RANK, mesh.hidden, ROWS, ROWS, ROWS]
        shares = Output(EVERY_RANK, ms.float32, lambda side, *_: (side[0], side[1] + 1))
        self.run = self.per_rank(mesh, self.local, inputs, shares, reads=head.weights)

    def flops(self) -> Flops:
        return self.head_flops()

    def construct(
        self, side: Tensor, hidden: Tensor, labels: Tensor, positions: Tensor, shares: Tensor, seeds: Tensor
    ) -> Tensor:
        return self.run.with_seeds(seeds, side, hidden, labels, positions, shares)

    def local(
        self, weights: Weights, side: Tensor, hidden: Tensor, labels: Tensor, positions: Tensor, shares: Tensor
    ) -> Tensor:
        batch = {"labels": _further_on(labels, positions, self.depth, IGNORED)}
        return ops.concat((side, total(self.log_probabilities(weights, hidden, batch) * -shares, (0, 1), True)), 1)
