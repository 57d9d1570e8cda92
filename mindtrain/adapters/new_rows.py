"""Training the rows of new tokens in a frozen table. They are a weight of their own, and the table has zeros there."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain.layers.base import Projection, Weights
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec, stored_name
from mindtrain.models.adaptation import EMBEDDING, HEAD, Adaptation
from mindtrain.models.base import Model
from mindtrain.operators import look_up, take_rows

_NAME = "new_rows"


class _NewRows(Projection):
    def __init__(self, weight: ms.Parameter, ids: tuple[int, ...], words: range) -> None:
        """`words` are the tokens to make rows for."""
        super().__init__()
        numbers = {token: number for number, token in enumerate(ids)}
        sources = np.array([numbers.get(word, -1) for word in words], np.int32)
        self.weight, self.sources = weight, Tensor(np.maximum(sources, 0))
        self.is_new = Tensor(np.float32(sources >= 0).reshape(-1, 1))


class _InEmbedding(_NewRows):
    def construct(self, rows: Tensor, weights: Weights) -> Tensor:
        return take_rows(weights[_NAME], look_up(self.sources, rows)) * look_up(self.is_new, rows)


class _InHead(_NewRows):
    """A rank that has none of the new tokens still takes one row, so that all sum the same gradients."""

    def __init__(self, weight: ms.Parameter, ids: tuple[int, ...], words: range) -> None:
        own = [token for token in ids if token in words] or [words.start]
        super().__init__(weight, ids, range(min(own), max(own) + 1))
        self.before, self.after = min(own) - words.start, words.stop - max(own) - 1

    def construct(self, x: Tensor, weights: Weights) -> Tensor:
        table = ops.cast(take_rows(weights[_NAME], self.sources) * self.is_new, x.dtype)
        logits = ops.MatMul(transpose_b=True)(x, table)
        if self.before > 0:
            logits = ops.concat((ops.zeros((x.shape[0], self.before), x.dtype), logits), 1)
        return ops.concat((logits, ops.zeros((x.shape[0], self.after), x.dtype)), 1) if self.after > 0 else logits


def add_new_rows(backbone: Model, setup: Setup, plan: Adaptation) -> None:
    ids, table, rank = plan.vocabulary.new_ids, backbone.embedding.weight, setup.mesh.tensor.index

    def rows(role: Role) -> ms.Parameter:
        spec = WeightSpec((len(ids), table.spec.shape[1]), (None, None), 0.0, 0.0, role, _NAME, is_added=True)
        return setup.weight(spec, ms.float32)

    if EMBEDDING in plan.new_rows:
        of_embedding, held = rows(Role.EMBEDDING), table.spec.shape[0] // setup.mesh.pieces(table.spec.split)
        first = rank * held if backbone.embedding.split_rows else 0
        backbone.embedding.add_term(_InEmbedding(of_embedding, ids, range(first, first + held)))
    if HEAD in plan.new_rows:
        head = backbone.head.projection
        of_head = setup.shared(of_embedding) if stored_name(head.weight) == table.name else rows(Role.HEAD)
        head.add_term(_InHead(of_head, ids, range(rank * head.own_words, (rank + 1) * head.own_words)))
