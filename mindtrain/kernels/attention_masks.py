"""Which keys each query may see, and the bias on its scores. An attention kernel is built around one of these masks.

A mask is worked out on the device, from a tuple of tensors that the kernel hands on to it.
"""

import functools

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.operators import narrow, running_total
from mindtrain.rows import RowShape


def alibi_slopes(heads: int) -> np.ndarray:
    """The largest power of two of heads get a geometric series; the rest get the steps between its terms."""
    first = 2 ** int(np.log2(heads))
    exponents = np.concatenate([np.arange(1, first + 1), np.arange(heads - first) + 0.5])
    return 2.0 ** (-8 * exponents / first)


@functools.cache
def causal_tile() -> Tensor:
    """The fused kernels' causal modes read this fixed tile, whatever the sequence length. 1 discards."""
    return Tensor(np.triu(np.ones((2048, 2048), np.uint8), 1))


def sample_numbers(positions: Tensor) -> Tensor:
    """Number the samples along the last axis from 1. Each row must start at position 0."""
    return running_total(ops.cast(positions == 0, ms.int32), positions.ndim - 1)


def _of_queries(per_token: Tensor) -> Tensor:
    return per_token.reshape(per_token.shape[0], 1, -1, 1)


def _of_keys(per_token: Tensor) -> Tensor:
    return per_token.reshape(per_token.shape[0], 1, 1, -1)


def _alibi(keys: Tensor, queries: Tensor, slopes: Tensor, dtype: ms.dtype.Type) -> Tensor:
    """Return [rows or 1, heads, queries, keys]. It is 0 at the query, so 16 bits resolve the keys that matter."""
    distances = ops.cast(_of_keys(keys) - _of_queries(queries), ms.float32)
    return ops.stop_gradient(ops.cast(distances * slopes, dtype))


def _out_of_reach(keys: Tensor, queries: Tensor, window: int | None) -> Tensor:
    later = _of_keys(keys) > _of_queries(queries)
    return later if window is None else ops.logical_or(later, _of_keys(keys + window) <= _of_queries(queries))


class Mask(nn.Cell):
    is_only_causal = False
    """Whether the fused kernel's own causal mode says it all, so that no mask need be built."""
    is_triangular = False
    """Whether every key after its query is blocked, so that the fused kernel may skip those."""
    has_bias = False
    most_samples = 1
    """The most samples that one row holds."""
    window: int | None = None
    """How many keys a query sees at most, its own included."""

    def blocked(self, *inputs: Tensor) -> Tensor:
        """Return bool [rows or 1, 1, queries, keys]. Every query must be left at least one key."""
        raise NotImplementedError


class GivenMask(Mask):
    """For attention with no order, as among an image's patches. Its one input is the mask itself."""

    def blocked(self, blocked: Tensor) -> Tensor:  # type: ignore[override]
        return blocked


class CausalMask(Mask):
    """Its inputs are `positions`, [rows, S], in which a 0 starts a sample; and `lengths`, if padding is masked.

    `slopes` are ALiBi's, one for each head.
    """

    def __init__(self, rows: RowShape, slopes: tuple[float, ...] = (), window: int | None = None) -> None:
        super().__init__()
        self.window = window if window and window < rows.seq_length else None
        self.most_samples, self.packed, self.masks_padding = (
            rows.max_documents,
            rows.max_documents > 1,
            rows.masks_padding,
        )
        self.has_bias, self.is_triangular = len(slopes) > 0, True
        self.is_only_causal = not (self.packed or self.masks_padding)
        self.columns = Tensor(np.arange(rows.seq_length, dtype=np.int32).reshape(1, -1))
        if self.has_bias:
            self.slopes = Tensor(np.reshape(slopes, (1, -1, 1, 1)), ms.float32)

    def blocked(self, positions: Tensor, lengths: Tensor | None = None) -> Tensor:  # type: ignore[override]
        # Padding looks back from the last real token, so that a window always leaves it a key.
        queries = self.columns
        if self.window is not None and lengths is not None:
            queries = ops.minimum(queries, ops.maximum(lengths - 1, 0))
        blocked = _out_of_reach(self.columns, queries, self.window)
        if self.packed:
            samples = sample_numbers(positions)
            blocked = ops.logical_or(blocked, _of_keys(samples) != _of_queries(samples))
        if self.masks_padding:
            blocked = ops.logical_or(blocked, _of_keys(self.columns >= lengths))
        return blocked

    def bias(self, dtype: ms.dtype.Type, positions: Tensor, lengths: Tensor = None) -> Tensor:
        if self.masks_padding:
            # Padding counts from the last key that it can see.
            keys, queries = positions, ops.minimum(positions, lengths - 1)
        else:
            keys = queries = positions if self.packed else narrow(positions, 0, 0, 1)
        return _alibi(keys, queries, self.slopes, dtype)


class CachedMask(Mask):
    """A causal mask over a cache, in which slot i holds position i. Its input is the queries' `positions`."""

    def __init__(self, slots: int, slopes: tuple[float, ...] = (), window: int | None = None) -> None:
        super().__init__()
        self.window = window if window and window < slots else None
        self.head_slopes, self.has_bias = slopes, len(slopes) > 0
        self.columns = Tensor(np.arange(slots, dtype=np.int32).reshape(1, -1))
        if self.has_bias:
            self.slopes = Tensor(np.reshape(slopes, (1, -1, 1, 1)), ms.float32)

    def blocked(self, positions: Tensor) -> Tensor:  # type: ignore[override]
        return _out_of_reach(self.columns, positions, self.window)

    def bias(self, dtype: ms.dtype.Type, positions: Tensor) -> Tensor:
        return _alibi(self.columns, positions, self.slopes, dtype)
