"""Telling one set of weights from another by their values, whatever files, dtype or layout they come in.

A fingerprint reads a little of each tensor, and so can refuse a run before it compiles. A total covers every value,
and costs little, because the ranks each add up what they are loading anyway.
"""

import math
import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import xxhash

from mindtrain.checkpoint.loading import without_verifying
from mindtrain.checkpoint.sources import WeightSource
from mindtrain.layers.weights import WeightSpec
from mindtrain.parallel.slices import Region, whole

_READ_WHOLE = 2**18
_CORNER = 128


def _samples(shape: tuple[int, ...]) -> list[Region]:
    if math.prod(shape) <= _READ_WHOLE:
        return [whole(shape)]
    sizes = [min(size, _CORNER if axis >= len(shape) - 2 else 1) for axis, size in enumerate(shape)]
    return [whole(sizes), tuple((size - corner, size) for size, corner in zip(shape, sizes))]


def fingerprint(source: WeightSource, specs: Mapping[str, WeightSpec]) -> str:
    """Return a hash of each small tensor, and of the first and last corners of each large one."""
    digest = xxhash.xxh3_128()
    with without_verifying():
        for name in sorted(specs):
            digest.update(f"{name} {specs[name].shape}".encode())
            for region in _samples(specs[name].shape):
                digest.update(np.ascontiguousarray(source.read(name, region), np.float32).data)
    return digest.hexdigest()


def share_of_total(name: str, values: np.ndarray) -> int:
    """Return what a part of a float32 tensor adds to the total. Each tensor's bits count by a factor of its own."""
    return (2 * zlib.crc32(name.encode()) + 1) * int(values.view(np.uint32).sum(dtype=np.uint64))


def total_of(shares: Iterable[int]) -> str:
    return f"{sum(shares) % 2**64:016x}"
