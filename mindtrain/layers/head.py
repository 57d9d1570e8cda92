"""Heads turn hidden states into a number for each token. The language model's is split over the vocabulary."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.embedding import own_rows
from mindtrain.layers.linear import Linear
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role
from mindtrain.parallel.mesh import ROWS, Output

_CHUNKS, _CHUNKED_ABOVE_BYTES = 4, 2**28


def _log_sum_exp(x: Tensor, axis: int) -> Tensor:
    peak = ops.stop_gradient(ops.ReduceMax(True)(x, axis))
    return ops.log(ops.ReduceSum(True)(ops.exp(x - peak), axis)) + peak


def last_tokens(x: Tensor, lengths: Tensor) -> Tensor:
    """From x [rows x S, width], return [rows, width] at each row's last real token."""
    rows = lengths.shape[0]
    starts = ops.arange(0, x.shape[0], x.shape[0] // rows, dtype=ms.int32)
    return ops.gather(x, ops.stop_gradient(starts + ops.maximum(lengths.reshape(-1) - 1, 0)), 0)


def _spread(logits: Tensor, normaliser: Tensor, weight: Tensor) -> Tensor:
    return ops.cast(ops.exp(ops.cast(logits, ms.float32) - normaliser) * weight, logits.dtype)


def _with_targets(spread: Tensor, columns: Tensor, out: Any, dout: Any) -> tuple[Tensor, Tensor]:
    """Write each label's gradient into `spread`. Its two terms nearly cancel, so they are added in float32."""
    at_targets = ops.cast(ops.exp(out[1] - out[0]) * dout[0] + dout[1], spread.dtype)
    return ops.TensorScatterElements(1)(spread, columns, at_targets), columns


class _LogitSummary(nn.Cell):
    """Returns each row's log-sum-exp and its logit at `columns`, in float32.

    The gradient is written out so that only the logits are kept for it, and no one-hot is built.
    """

    def construct(self, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        picked = ops.gather_elements(logits, 1, columns)
        return _log_sum_exp(ops.cast(logits, ms.float32), 1), ops.cast(picked, ms.float32)

    def bprop(self, logits: Tensor, columns: Tensor, out: Any, dout: Any) -> tuple[Tensor, Tensor]:
        return _with_targets(_spread(logits, out[0], dout[0]), columns, out, dout)


class _ChunkedLogitSummary(nn.Cell):
    """Like `_LogitSummary`, a chunk of rows at a time. Each waits for the last, so that only one is in float32."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.rows = tokens // _CHUNKS
        self.starts = tuple(range(0, tokens, self.rows))

    def construct(self, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        parts: tuple[Tensor, ...] = (ops.cast(ops.gather_elements(logits, 1, columns), ms.float32),)
        for start in self.starts:
            chunk = ops.narrow(ops.depend(logits, parts[-1]), 0, start, self.rows)
            parts += (_log_sum_exp(ops.cast(chunk, ms.float32), 1),)
        return ops.concat(parts[1:]), parts[0]

    def bprop(self, logits: Tensor, columns: Tensor, out: Any, dout: Any) -> tuple[Tensor, Tensor]:
        split = ops.Split(0, _CHUNKS)
        parts: tuple[Tensor, ...] = (dout[0],)
        for start, normaliser, weight in zip(self.starts, split(out[0]), split(dout[0])):
            chunk = ops.Slice()(ops.depend(logits, parts[-1]), (start, 0), (self.rows, logits.shape[1]))
            parts += (_spread(chunk, normaliser, weight),)
        return _with_targets(ops.Concat()(parts[1:]), columns, out, dout)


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

    def product(self, x: Tensor, weights: Weights) -> Tensor:
        table = self.tensor.own_part(weights["weight"]) if self.is_whole else weights["weight"]
        return ops.MatMul(transpose_b=True)(x, ops.cast(table, x.dtype))


class LanguageModelHead(Head):
    """Gives the log-probability of each token's label, and 0 where that is IGNORED. No rank holds all the logits."""

    kept_kind = "logits"

    def __init__(self, setup: Setup, vocab_size: int, hidden_size: int, tied_to: ms.Parameter | None) -> None:
        super().__init__()
        mesh = setup.mesh
        self.tensor, self.context, self.tokens = mesh.tensor, mesh.context, mesh.tokens
        self.projection = _VocabularyLinear(setup, hidden_size, vocab_size, tied_to)
        wide_logits = setup.activation_bytes(vocab_size / mesh.layout.mp, ms.float32)
        # A verified job is small, but takes the path of a large one, so that this is checked too.
        is_large = wide_logits > _CHUNKED_ABOVE_BYTES or (setup.kernels.verifies and setup.kernels.chip is not None)
        is_chunked = is_large and setup.tokens % _CHUNKS == 0
        self.summary = _ChunkedLogitSummary(setup.tokens) if is_chunked else _LogitSummary()
        self.kept_bytes = setup.activation_bytes(hidden_size + vocab_size / mesh.layout.mp)
        self.passing_bytes = int(wide_logits * (0.75 if is_chunked else 2))
        logits = Output(ROWS, ms.float32, lambda x, lengths: (lengths[0], vocab_size))
        self.run_at_ends = self.per_rank(mesh, self.logits_at_ends, [mesh.hidden, ROWS], logits)

    def logits_at_ends(self, weights: Weights, x: Tensor, lengths: Tensor) -> Tensor:
        logits = self.projection(last_tokens(x, lengths), weights)
        if self.tensor.size > 1:
            logits = ops.transpose(self.tensor.gather(ops.transpose(logits, (1, 0))), (1, 0))
        return ops.cast(logits, ms.float32)

    def per_token(self, weights: Weights, x: Tensor, batch: dict[str, Tensor]) -> Tensor:
        logits = self.projection(self.tokens.gather(x), weights)
        labels = self.context.own_part(batch["labels"].reshape(-1, 1))
        columns, held = own_rows(labels, logits.shape[1], self.tensor.index)
        normaliser, picked = self.summary(logits, columns)
        if self.tensor.size > 1:
            normaliser = _log_sum_exp(self.tensor.gather(normaliser.reshape(1, -1)), 0).reshape(-1, 1)
        # The rank that holds a label's word gives its log-probability. No rank holds IGNORED.
        own = (picked - normaliser) * ops.cast(held, ms.float32)
        return self.context.in_place_among_zeros(own).reshape(batch["labels"].shape)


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
