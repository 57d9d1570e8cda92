"""The token embedding: whole on every rank, or with its rows split over the tensor-parallel group."""

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.packing import padded
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec
from mindtrain.operators import take_rows
from mindtrain.parallel.mesh import ROWS, Output


class Embedding(Layer):
    """The table is float32 by default: a frequent token's gradient is a sum too long for a 16-bit dtype."""

    def __init__(
        self,
        setup: Setup,
        vocab_size: int,
        hidden_size: int,
        shared_with_head: bool = False,
        always_whole: bool = False,
        table: ms.Parameter | None = None,
    ) -> None:
        """With `table`, it looks tokens up in a weight that another layer has too."""
        super().__init__()
        mesh = setup.mesh
        self.tensor, self.context, self.tokens = mesh.tensor, mesh.context, mesh.tokens
        if table is None:
            is_whole = always_whole or (mesh.layout.whole_embedding and not shared_with_head) or mesh.layout.mp == 1
            shape, split = (vocab_size, hidden_size), (None if is_whole else "mp", None)
            spec = WeightSpec(shape, split, 0.0, setup.init_std, Role.EMBEDDING, "weight")
            # Even of a whole table, a tied head takes one part on each rank.
            table = setup.weight(padded(spec, mesh.layout.mp), setup.precision.embedding)
        self.weight, self.split_rows = table, table.spec.split[0] is not None
        self.result_dtype = setup.precision.residual
        hidden = Output(mesh.hidden, self.result_dtype, lambda ids: (ids[0] * ids[1], hidden_size))
        self.run = self.per_rank(mesh, self.local, [ROWS], hidden)

    def construct(self, input_ids: Tensor) -> Tensor:
        return self.run(input_ids)

    def local(self, weights: Weights, input_ids: Tensor) -> Tensor:
        ids = self.context.own_part(input_ids.reshape(-1))
        if not self.split_rows:
            return self.look_up(weights, self.tokens.own_part(ids))
        rows, held = own_rows(ids, weights["weight"].shape[0], self.tensor.index)
        return self.tokens.reduce(self.look_up(weights, rows) * ops.cast(held, self.result_dtype).reshape(-1, 1))

    def look_up(self, weights: Weights, rows: Tensor) -> Tensor:
        found = ops.cast(take_rows(weights["weight"], rows), self.result_dtype)
        for term in self.terms:
            found = found + ops.cast(term(rows, weights), self.result_dtype)
        return found


def own_rows(ids: Tensor, rows_held: int, part: int) -> tuple[Tensor, Tensor]:
    """Return each id's row in one part of a split table, clamped to that part, and whether it is really there."""
    wanted = ids - part * rows_held
    rows = ops.minimum(ops.maximum(wanted, 0), rows_held - 1)
    return ops.stop_gradient(rows), rows == wanted
