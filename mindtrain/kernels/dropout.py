"""Dropout whose mask is a hash of each row's seed and each element's place.

It has no generator to save or restore, a recomputed layer gets the same mask again, and the mask does not
depend on how the work is split. One hash picks the pattern of eight neighbours from a table, which holds
each pattern in proportion to its probability. A pattern is also the byte that flash attention takes.
"""

import functools
import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.operators import look_up, narrow, on_ascend
from mindtrain.parallel.group import Group

_MULTIPLIER = 73244475
_PATTERNS = 2**14


def _bits(patterns: np.ndarray) -> np.ndarray:
    return np.unpackbits(patterns.reshape(-1, 1), axis=1, bitorder="little")


def _patterns(rate: float) -> np.ndarray:
    """Return a table of bytes, each a mask of eight elements in which a set bit keeps its element."""
    kept = _bits(np.arange(256, dtype=np.uint8)).sum(1, np.int64)
    up_to = np.cumsum((1 - rate) ** kept * rate ** (8 - kept))
    return np.searchsorted(up_to, (np.arange(_PATTERNS) + 0.5) / _PATTERNS).astype(np.uint8)


# The first half of either table drops nothing; rows whose seed is 0 read that.
@functools.cache
def _byte_table(rate: float) -> Tensor:
    return Tensor(np.concatenate([np.full(_PATTERNS, 255, np.uint8), _patterns(rate)]))


@functools.cache
def _factor_table(rate: float, dtype: str) -> Tensor:
    factors = np.concatenate([np.ones((_PATTERNS, 8)), _bits(_patterns(rate)) / (1 - rate)])
    return Tensor(factors.astype(np.float32), getattr(ms, dtype.lower()))


@functools.lru_cache(maxsize=16)  # layers with seeds of their own all ask for the same few
def _noise(salt: int, axis: int, count: int) -> np.ndarray:
    return np.random.RandomState([salt, axis]).randint(-(2**31), 2**31, count, np.int32)


def _and(a: Tensor, b: Tensor) -> Tensor:
    return internals.BitwiseAndTensor()(a, b) if on_ascend() else ops.BitwiseAnd()(a, b)


def _xor(a: Tensor, b: Tensor) -> Tensor:
    return internals.BitwiseXorTensor()(a, b) if on_ascend() else ops.BitwiseXor()(a, b)


def _high_part(z: Tensor, power_of_two: int) -> Tensor:
    """Return z // power_of_two. A 910B may divide integers in float32, which is exact once the low bits are clear."""
    return _and(z, Tensor(-power_of_two, ms.int32)) // power_of_two


def _stirred(z: Tensor) -> Tensor:
    return _xor(z, _high_part(z, 2**16)) * _MULTIPLIER


class HashedDropout(nn.Cell):
    """Drops elements of x, which is [rows x lines, columns], where `lines` is this rank's run of all of a row's lines.

    With `holders`, x is only this rank's part of that.
    """

    cheap_to_recompute = True

    def __init__(
        self, rate: float, salt: int, lines: range, columns: int, dtype: ms.dtype.Type, holders: Group | None = None
    ) -> None:
        super().__init__()
        self.rate, self.columns, self.holders = rate, columns, holders
        self.bytes, self.factors = _byte_table(rate), _factor_table(rate, str(dtype))
        self.line_noise = Tensor(_noise(salt, 0, lines.stop)[lines.start :].reshape(1, -1))
        self.column_noise = Tensor(_noise(salt, 1, math.ceil(columns / 8)).reshape(1, -1))

    def construct(self, x: Tensor, seeds: Tensor) -> Tensor:
        """`seeds` is int32 [rows, 1]. A row whose seed is 0 is left as it is."""
        factors = look_up(self.factors, self.entries(x, seeds).reshape(-1)).reshape(x.shape[0], -1)
        return x * ops.stop_gradient(narrow(factors, 1, 0, self.columns))

    def packed_mask(self, after: Tensor, seeds: Tensor) -> Tensor:
        """Return uint8 [rows x lines, columns / 8]."""
        entries = self.entries(after, seeds)
        return look_up(self.bytes, entries.reshape(-1)).reshape(entries.shape)

    def entries(self, after: Tensor, seeds: Tensor) -> Tensor:
        # With nothing to wait for, the compiler would work out every layer's mask at the start of the step.
        seeds = ops.stop_gradient(ops.depend(seeds, after))
        keys = _xor(self.line_noise, seeds) * _MULTIPLIER
        middles = ops.broadcast_to(ops.cast(seeds != 0, ms.int32) * _PATTERNS + _PATTERNS // 2, keys.shape)
        z = _stirred(self.of_own_lines(keys) + self.column_noise)
        return ops.stop_gradient(_high_part(z, 2**32 // _PATTERNS) + self.of_own_lines(middles))

    def of_own_lines(self, per_line: Tensor) -> Tensor:
        column = per_line.reshape(-1, 1)
        return column if self.holders is None else self.holders.own_part(column)


def token_keys(seeds: Tensor, length: int) -> Tensor:
    """From seeds [rows, 1], return int32 [rows x length, 1]. A key is exact in float32, and 0 only if its seed is."""
    places = ops.arange(0, length, 1, dtype=ms.int32).reshape(1, -1)
    odd = _high_part(_stirred(_stirred(seeds) + places * _MULTIPLIER), 2**9) * 2 + 1
    return ops.stop_gradient((odd * ops.cast(seeds != 0, ms.int32)).reshape(-1, 1))


class KeyedDropout(nn.Cell):
    """Drops elements of x [tokens, columns] by each token's key, so the tokens may come in any order and number.

    `columns` is this rank's run of all of a token's columns.
    """

    cheap_to_recompute = True

    def __init__(self, rate: float, salt: int, columns: range, dtype: ms.dtype.Type) -> None:
        super().__init__()
        noise = _noise(salt, 1, math.ceil(columns.stop / 8))[columns.start // 8 :]
        self.factors, self.column_noise = _factor_table(rate, str(dtype)), Tensor(noise.reshape(1, -1))
        self.drawn, self.skipped, self.columns = 8 * len(noise), columns.start % 8, len(columns)

    def construct(self, x: Tensor, keys: Tensor) -> Tensor:
        keys = ops.stop_gradient(ops.depend(keys, x))
        middles = ops.cast(keys != 0, ms.int32) * _PATTERNS + _PATTERNS // 2
        entries = _high_part(_stirred(keys * _MULTIPLIER + self.column_noise), 2**32 // _PATTERNS) + middles
        factors = look_up(self.factors, ops.stop_gradient(entries).reshape(-1)).reshape(-1, self.drawn)
        return x * ops.stop_gradient(narrow(factors, 1, self.skipped, self.columns))
