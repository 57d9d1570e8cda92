"""What the arguments of flash attention mean, and the rules that they must keep.

Where MindSpore documents narrower limits than CANN checks, the narrower ones apply.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mindtrain.rehearsal.card.device import CardError, require
from mindtrain.rehearsal.card.kernels.registry import Ints
from mindtrain.rehearsal.card.tensors import Array

_LAYOUTS = ("BSND", "BNSD", "BSH", "SBH", "TND")
_BANDED_MASK, _WHOLE_MASK, _TOP_LEFT_CAUSAL, _BOTTOM_RIGHT_CAUSAL, _BAND = range(5)
_TILE = 2048
_STATISTIC_COPIES = 8


@dataclass(frozen=True)
class AttentionCall:
    bias: Array | None
    drop_mask: Array | None
    padding_mask: Array | None
    mask: Array | None
    prefix: Ints | None
    q_ends: Ints
    kv_ends: Ints
    scale: float
    keep_prob: float
    pre_tokens: int
    next_tokens: int
    heads: int
    layout: str
    sparse_mode: int

    def split_heads(self, x: Array, heads: int) -> Array:
        """Return a view that is [B, N, S, D], or in TND, [N, T, D]."""
        if "H" in self.layout:
            require(x.shape[2] % heads == 0, "the number of heads divides H")
            x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
        axes = self.layout.replace("H", "ND")
        return x.transpose([axes.index(axis) for axis in ("NTD" if axes == "TND" else "BNSD")])

    def sequences(self, x: Array, heads: int, ends: Ints) -> list[Array]:
        """Return a view [N, S, D] of each sequence."""
        by_head = self.split_heads(x, heads)
        if self.layout != "TND":
            return list(by_head)
        return [by_head[:, start:stop] for start, stop in zip((0, *ends), ends)]

    def statistic_shape(self, q: Array) -> Ints:
        """Return the shape of the softmax's maximum and sum, in which each value is repeated."""
        rows = q.shape[:2] if self.layout == "TND" else self.split_heads(q, self.heads).shape[:3]
        return (*rows, _STATISTIC_COPIES)

    def statistic_sequences(self, statistic: Array) -> list[Array]:
        return self.sequences(statistic, self.heads, self.q_ends) if self.layout == "TND" else list(statistic)

    def kv_heads(self, q: Array, k: Array) -> int:
        if "N" in self.layout:
            return k.shape[self.layout.index("N")]
        size = self.split_heads(q, self.heads).shape[-1]
        require(k.shape[2] % size == 0, "the head size divides k's H")
        return k.shape[2] // size

    def check(self, q: Array, k: Array, v: Array) -> None:
        require(self.layout in _LAYOUTS, f"the layout is one of {', '.join(_LAYOUTS)}")
        require(q.ndim == k.ndim == v.ndim == len(self.layout), "q, k and v have the layout's axes")
        require(q.size and k.size and v.size, "q, k and v are not empty")
        require(1 <= self.heads <= 256, "there are 1 to 256 heads")
        kv_heads = self.kv_heads(q, k)
        q, k, v = self.split_heads(q, self.heads), self.split_heads(k, kv_heads), self.split_heads(v, kv_heads)
        require(q.shape[-3] == self.heads, f"head_num, {self.heads}, equals q's {q.shape[-3]} heads")
        require(self.heads % kv_heads == 0, "the KV heads divide the heads")
        require(k.shape[:-1] == v.shape[:-1], "k and v differ only in head size")
        require(q.shape[-1] == k.shape[-1] >= v.shape[-1], "q and k share a head size, and v's is no larger")
        for size in (q.shape[-1], v.shape[-1]):
            require(size % 16 == 0 and size <= 512, f"the head size, {size}, is a multiple of 16, up to 512")
        require(0 < self.keep_prob <= 1, "keep_prob is in (0, 1]")
        require((self.drop_mask is None) == (self.keep_prob == 1), "there is a dropout mask just when keep_prob < 1")
        if self.padding_mask is not None or self.prefix or not _BANDED_MASK <= self.sparse_mode <= _BAND:
            raise CardError("the virtual card has no padding mask, no prefix, and only sparse modes 0 to 4")
        if self.mask is None:
            # A real card would ignore the mode, and silently let every query see the future.
            require(self.sparse_mode == _BANDED_MASK, "there is a mask in sparse modes 1 to 4")
        elif self.sparse_mode >= _TOP_LEFT_CAUSAL:
            require(self.mask.shape == (_TILE, _TILE), "the mask is [2048, 2048] in sparse modes 2 to 4")
        if self.sparse_mode in (_BANDED_MASK, _BAND):
            require(self.pre_tokens + self.next_tokens >= 0, "the band from pre_tokens to next_tokens is not empty")
        if self.layout == "TND":
            self._check_packed(q.shape[1], k.shape[1])
        else:
            require(len(q) == len(k), "q and k have one batch size")
            self._check_rows(len(q), q.shape[2], k.shape[2])

    def _check_rows(self, batch: int, queries: int, keys: int) -> None:
        require(not self.q_ends and not self.kv_ends, "lengths are given only in TND")
        require(batch <= 2048 and max(queries, keys) <= 512 * 1024, "B is at most 2K, and S at most 512K")
        heads = self.heads
        if self.mask is not None and self.sparse_mode < _TOP_LEFT_CAUSAL:
            shapes = [(*front, queries, keys) for front in ((), (1, 1), (batch, 1), (batch, heads))]
            require(self.mask.shape in shapes, "the mask is [S1, S2], after nothing, [1, 1], [B, 1] or [B, N]")
        if self.bias is not None:
            shapes = [(batch, heads, queries, keys), (1, heads, queries, keys), (batch, heads, 1, keys)]
            require(self.bias.shape in shapes, "the bias is [B or 1, N, S1, S2] or [B, N, 1, S2]")
        if self.drop_mask is not None:
            has_a_bit_a_score = keys % 8 == 0 and self.drop_mask.shape == (batch, heads, queries, keys // 8)
            require(has_a_bit_a_score, "the dropout mask is [B, N, S1, S2 / 8], and 8 divides S2")

    def _check_packed(self, queries: int, keys: int) -> None:
        require(1 <= len(self.q_ends) == len(self.kv_ends) <= 1024, "both lists of lengths have one size, 1 to 1,024")
        require(self.q_ends[-1] == queries and self.kv_ends[-1] == keys, "the lengths end at T")
        require(max(queries, keys) <= 1024 * 1024, "T is at most 1M")
        q_lengths, kv_lengths = np.diff(self.q_ends, prepend=0), np.diff(self.kv_ends, prepend=0)
        require(min(q_lengths.min(), kv_lengths.min()) >= 0, "lengths are cumulative")
        require((kv_lengths[q_lengths > 0] > 0).all(), "every sequence that has a query has a key")
        # MindSpore's page omits the band here. CANN's has it, and MindFormers uses it for sliding windows.
        require(self.sparse_mode >= _TOP_LEFT_CAUSAL, "the sparse mode is 2, 3 or 4 in TND")
        require(self.next_tokens == 0, "next_tokens is 0 in TND")
        covers = self.sparse_mode == _BAND or self.pre_tokens >= q_lengths.max()
        require(covers, "pre_tokens covers the longest sequence in TND")
        if self.sparse_mode == _BOTTOM_RIGHT_CAUSAL:
            require((q_lengths <= kv_lengths).all(), "no sequence has more queries than keys in sparse mode 3")
        if self.bias is not None or self.drop_mask is not None:
            raise CardError("the virtual card has no bias and no dropout in TND")

    def discarded(self, sequence: int, queries: int, keys: int) -> Array | None:
        """Return which of one sequence's scores the mask discards, as [queries, keys] or [N or 1, queries, keys]."""
        if self.mask is None:
            return None
        ahead = np.arange(1 - queries, keys)  # How far a key is ahead of its query, on each diagonal.
        if self.sparse_mode < _TOP_LEFT_CAUSAL:
            given = (self.mask if self.mask.ndim == 2 else self.mask[sequence % len(self.mask)]) != 0
            if self.sparse_mode == _BANDED_MASK:
                # The kernel skips only whole blocks outside the band, so any other mask has no defined result.
                outside = _from_diagonals((ahead > self.next_tokens) | (-ahead > self.pre_tokens), keys)
                require((given >= outside).all(), "the mask discards all that is beyond pre_tokens and next_tokens")
            return given
        if self.sparse_mode != _TOP_LEFT_CAUSAL:
            ahead -= keys - queries
        if self.sparse_mode == _BAND:
            outside = _read_tile(self.mask, ahead - self.next_tokens) | _read_tile(self.mask, -ahead - self.pre_tokens)
            return _from_diagonals(outside, keys)
        discarded = _from_diagonals(_read_tile(self.mask, ahead), keys)
        require(self.layout != "TND" or not discarded.all(1).any(), "no row of the mask discards everything in TND")
        return discarded


def _read_tile(tile: Array, ahead: Array) -> Array:
    """The kernel reads its fixed mask by distance from the diagonal, whatever the sequence length."""
    ahead = np.clip(ahead, 1 - _TILE, _TILE - 1)
    return tile[np.maximum(-ahead, 0), np.maximum(ahead, 0)] != 0


def _from_diagonals(diagonals: Array, keys: int) -> Array:
    return sliding_window_view(diagonals, keys)[::-1]
