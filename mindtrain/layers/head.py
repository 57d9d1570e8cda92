"""Heads turn hidden states into a number for each token. The language model's is split over the vocabulary."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain.kernels.logits import HIDDEN_LOGIT, LogitSummary
from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.embedding import own_rows
from mindtrain.layers.linear import Linear
from mindtrain.layers.packing import padded
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec
from mindtrain.operators import narrow, take_rows, total
from mindtrain.parallel.mesh import ROWS, Output


def last_tokens(x: Tensor, lengths: Tensor) -> Tensor:
    """From x [rows x S, width], return [rows, width] at each row's last real token."""
    rows = lengths.shape[0]
    starts = ops.arange(0, x.shape[0], x.shape[0] // rows, dtype=ms.int32)
    return take_rows(x, ops.stop_gradient(starts + ops.maximum(lengths.reshape(-1) - 1, 0)))


class Head(Layer):
    """For predicting, a head is called with hidden states and lengths, and gives its outputs at each row's end."""

    def per_token(self, weights: Weights, x: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """Per-rank code. Return float32 [rows, S], as a partial sum over the ranks that share these rows."""
        raise NotImplementedError

    def construct(self, x: Tensor, lengths: Tensor) -> Tensor:
        return self.run_at_ends(x, lengths)


class _VocabularyLinear(Linear):
    """A tied table is float32, and may be whole on every rank."""

    def __init__(self, setup: Setup, hidden_size: int, vocab_size: int, tied_to: ms.Parameter | None) -> None:
        super().__init__(setup, "", hidden_size, vocab_size, "column", role=Role.HEAD, tied_to=tied_to)
        self.tensor, self.is_whole = setup.mesh.tensor, self.split[0] is None
        self.own_words = self.weight.spec.shape[0] // self.tensor.size
        is_padding = np.arange(self.own_words) + self.tensor.index * self.own_words >= vocab_size
        self.has_padding = bool(is_padding.any())
        if self.has_padding:
            self.hides_padding = Tensor(np.float32(is_padding * HIDDEN_LOGIT), setup.precision.compute)

    def as_held(self, setup: Setup, stored: WeightSpec) -> WeightSpec:
        return padded(stored, setup.mesh.layout.mp)

    def product(self, x: Tensor, weights: Weights) -> Tensor:
        table = self.tensor.own_part(weights["weight"]) if self.is_whole else weights["weight"]
        logits = ops.MatMul(transpose_b=True)(x, ops.cast(table, x.dtype))
        return logits + self.hides_padding if self.has_padding else logits


class LanguageModelHead(Head):
    """Gives the log-probability of each token's label, and 0 where that is IGNORED. No rank holds all the logits."""

    kept_kind = "logits"

    def __init__(self, setup: Setup, vocab_size: int, hidden_size: int, tied_to: ms.Parameter | None) -> None:
        super().__init__()
        mesh = setup.mesh
        self.tensor, self.context, self.tokens = mesh.tensor, mesh.context, mesh.tokens
        self.projection = _VocabularyLinear(setup, hidden_size, vocab_size, tied_to)
        self.summary, self.vocab_size = LogitSummary(), vocab_size
        self.kept_bytes = setup.activation_bytes(hidden_size + self.projection.own_words)
        self.passing_bytes = setup.activation_bytes(self.projection.own_words)
        logits = Output(ROWS, ms.float32, lambda x, lengths: (lengths[0], vocab_size))
        self.run_at_ends = self.per_rank(mesh, self.logits_at_ends, [mesh.hidden, ROWS], logits)

    def logits_at_ends(self, weights: Weights, x: Tensor, lengths: Tensor) -> Tensor:
        logits = self.projection(last_tokens(x, lengths), weights)
        if self.tensor.size > 1:
            logits = ops.transpose(self.tensor.gather(ops.transpose(logits, (1, 0))), (1, 0))
        return ops.cast(narrow(logits, 1, 0, self.vocab_size), ms.float32)

    def per_token(self, weights: Weights, x: Tensor, batch: dict[str, Tensor]) -> Tensor:
        picked, normaliser, held = self.summarised(weights, x, batch)
        return self.where_held(picked - normaliser, held, batch)

    def per_token_with_normalisers(
        self, weights: Weights, x: Tensor, batch: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Also return each token's log-sum-exp of logits. One rank gives it, so its square is a partial sum too."""
        picked, normaliser, held = self.summarised(weights, x, batch)
        return self.where_held(picked - normaliser, held, batch), self.where_held(normaliser, held, batch)

    def summarised(self, weights: Weights, x: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the label's logit, the log-sum-exp of all logits, and whether this rank holds the label's word."""
        logits = self.projection(self.tokens.gather(x), weights)
        labels = self.context.own_part(batch["labels"].reshape(-1, 1))
        columns, held = own_rows(labels, logits.shape[1], self.tensor.index)
        summary = self.summary(logits, columns)[0]
        of_all_ranks = self.tensor.gather(summary.reshape(1, -1, 2))
        peak = ops.stop_gradient(ops.ReduceMax(True)(of_all_ranks, (0, 2)))
        normaliser = (ops.log(total(ops.exp(of_all_ranks - peak), (0, 2), True)) + peak).reshape(-1, 1)
        return narrow(summary, 1, 0, 1), normaliser, ops.cast(held, ms.float32)

    def where_held(self, values: Tensor, held: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """The rank that holds a label's word gives its token's value. No rank holds IGNORED."""
        return self.context.in_place_among_zeros(values * held).reshape(batch["labels"].shape)


class ScoreHead(Head):
    """Gives each token a score, in float32. Pretrained language models do not have one."""

    def __init__(self, setup: Setup, hidden_size: int) -> None:
        super().__init__()
        mesh = setup.mesh
        self.holders, self.copies = mesh.token_holders, mesh.row.size // mesh.token_holders.size
        self.score = Linear(setup, "score", hidden_size, 1, dtype=ms.float32, role=Role.HEAD, is_new=True)
        self.length = setup.rows.seq_length
        self.kept_bytes = setup.activation_bytes(hidden_size * mesh.layout.cp / self.holders.size, ms.float32)
        scores = Output(ROWS, ms.float32, lambda x, lengths: lengths)
        self.run_at_ends = self.per_rank(mesh, self.scores_at_ends, [mesh.hidden, ROWS], scores)

    def scores_at_ends(self, weights: Weights, x: Tensor, lengths: Tensor) -> Tensor:
        return last_tokens(self.holders.gather(self.score(ops.cast(x, ms.float32), weights)), lengths)

    def per_token(self, weights: Weights, x: Tensor, batch: dict[str, Tensor]) -> Tensor:
        own = self.score(ops.cast(x, ms.float32), weights) / self.copies
        return self.holders.in_place_among_zeros(own).reshape(-1, self.length)
