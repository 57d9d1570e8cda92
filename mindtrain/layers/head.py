"""The output head with its cross-entropy. Both are split over the vocabulary, so no rank holds all logits."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain.layers.embedding import own_rows
from mindtrain.layers.setup import Setup
from mindtrain.parallel.mesh import EVERY_RANK, ROWS, Output
from mindtrain.rows import IGNORED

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
    """A target's two terms nearly cancel, so they are added in float32."""
    at_targets = ops.cast(ops.exp(out[1] - out[0]) * dout[0] + dout[1], spread.dtype)
    return ops.TensorScatterElements(1)(spread, columns, at_targets), columns


class _LogitSummary(nn.Cell):
    """Each row's log-sum-exp and its logit at `columns`, in float32.

    The gradient is written out so that only the logits are kept for it, and no one-hot is built.
    """

    def construct(self, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        picked = ops.gather_elements(logits, 1, columns)
        return _log_sum_exp(ops.cast(logits, ms.float32), 1), ops.cast(picked, ms.float32)

    def bprop(self, logits: Tensor, columns: Tensor, out: Any, dout: Any) -> tuple[Tensor, Tensor]:
        return _with_targets(_spread(logits, out[0], dout[0]), columns, out, dout)


class _ChunkedLogitSummary(nn.Cell):
    """The same, with one run of rows in float32 at a time. Each waits for the last, or all would be widened at once."""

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


class LanguageModelHead(nn.Cell):
    """Returns each rank's share of the weighted loss, as [ranks, 1], followed by the columns of any `figures`."""

    def __init__(
        self, setup: Setup, vocab_size: int, hidden_size: int, tied_to: ms.Parameter | None, figures: int = 0
    ) -> None:
        super().__init__()
        mesh = setup.mesh
        self.tensor, self.context, self.tokens = mesh.tensor, mesh.context, mesh.tokens
        self.weight = (
            setup.matrix((vocab_size, hidden_size), ("mp", None)) if tied_to is None else setup.shared(tied_to)
        )
        self.table_is_whole = self.weight.spec.split[0] is None
        wide_logits = setup.activation_bytes(vocab_size / mesh.layout.mp, ms.float32)
        # A verified job is small, but takes the path of a large one, so that this is checked too.
        is_large = wide_logits > _CHUNKED_ABOVE_BYTES or (setup.kernels.verifies and setup.kernels.chip is not None)
        is_chunked = is_large and setup.tokens % _CHUNKS == 0
        self.summary = _ChunkedLogitSummary(setup.tokens) if is_chunked else _LogitSummary()
        self.kept_bytes = setup.activation_bytes(hidden_size + vocab_size / mesh.layout.mp)
        self.passing_bytes = int(wide_logits * (0.75 if is_chunked else 2))
        inputs = [mesh.hidden, ROWS, ROWS, self.weight.spec.split, *[EVERY_RANK] * bool(figures)]
        shares = Output(EVERY_RANK, ms.float32, lambda *_: (mesh.layout.stage_ranks, 1 + figures))
        self.run = mesh.per_rank(self.local, inputs, shares)
        logits = Output(ROWS, ms.float32, lambda x, lengths, weight: (lengths[0], vocab_size))
        self.run_at_ends = mesh.per_rank(self.local_at_ends, [mesh.hidden, ROWS, self.weight.spec.split], logits)

    def construct(self, x: Tensor, labels: Tensor, target_weights: Tensor, *figures: Tensor) -> Tensor:
        return self.run(x, labels, target_weights, self.weight, *figures)

    def at_ends(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Return the logits that follow each row's last token, as [rows, vocabulary]."""
        return self.run_at_ends(x, lengths, self.weight)

    def local_at_ends(self, x: Tensor, lengths: Tensor, weight: Tensor) -> Tensor:
        by_word = ops.MatMul(transpose_b=True)(ops.cast(self.own_words(weight), x.dtype), last_tokens(x, lengths))
        return ops.transpose(ops.cast(self.tensor.gather(by_word), ms.float32), (1, 0))

    def own_words(self, weight: Tensor) -> Tensor:
        return self.tensor.own_part(weight) if self.table_is_whole else weight

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        return ops.MatMul(transpose_b=True)(self.tokens.gather(x), ops.cast(weight, x.dtype))

    def local(self, x: Tensor, labels: Tensor, target_weights: Tensor, weight: Tensor, *figures: Tensor) -> Tensor:
        weight = self.own_words(weight)
        weights = self.context.own_part((ops.cast(labels != IGNORED, ms.float32) * target_weights).reshape(-1, 1))
        columns, held = own_rows(self.context.own_part(labels.reshape(-1, 1)), weight.shape[0], self.tensor.index)
        normaliser, picked = self.summary(self.logits(x, weight), columns)
        if self.tensor.size > 1:
            # Every rank of the group gets the same normaliser, so each counts a part of it.
            parts = self.tensor.gather(normaliser.reshape(1, -1))
            normaliser = _log_sum_exp(parts, 0).reshape(-1, 1) / self.tensor.size
        loss = ops.ReduceSum(True)((normaliser - picked * ops.cast(held, ms.float32)) * weights, 0)
        return ops.concat((loss,) + figures, 1) if len(figures) > 0 else loss
