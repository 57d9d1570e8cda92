"""Matrices in 8-bit floats with a scale for each block, as DeepSeek-V3 is published. They are widened as they load."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mindtrain.checkpoint.tensor_file import StoredTensor
from mindtrain.errors import InputError
from mindtrain.models.published import fp8_block_of, read_object

_DTYPE, _SCALE_SUFFIX = "F8_E4M3", "_scale_inv"


@functools.cache
def _values_of_codes() -> np.ndarray:
    """A code has a sign, four bits of exponent with a bias of 7, and three of fraction. All ones is not a number."""
    exponents, fractions = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponents, 1 + fractions / 8, fractions / 4) * 2.0 ** (exponents - 7)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


@dataclass(frozen=True)
class _BlockScaled(StoredTensor):
    scales: StoredTensor
    block: tuple[int, int]

    def require_floats(self) -> None:
        self.scales.require_floats()

    def read(self, index: Sequence[slice] = (), into: np.ndarray | None = None) -> np.ndarray:
        rows, columns = (np.arange(size)[part] for size, part in zip(self.shape, (*index, slice(None), slice(None))))
        result = np.empty((len(rows), len(columns)), np.float32) if into is None else into
        scales, (height, width) = self.scales.read(), self.block
        for start in range(0, len(rows), height):
            run = rows[start : start + height]
            self._fill(codes := np.empty((len(run), self.shape[1]), np.uint8), int(run[0]) * self.shape[1])
            result[start : start + height] = _values_of_codes()[codes[:, columns]]
            result[start : start + height] *= scales[np.ix_(run // height, columns // width)]
        return result


def with_scales_applied(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the tensors with each 8-bit matrix and its scales as one."""
    result, block_beside = dict(tensors), functools.cache(_block_stated_in)
    for name, tensor in tensors.items():
        if tensor.dtype != _DTYPE or len(tensor.shape) != 2 or name + _SCALE_SUFFIX not in tensors:
            continue
        scales, block = result.pop(name + _SCALE_SUFFIX), block_beside(tensor.path.parent)
        if scales.shape != (needed := tuple(math.ceil(size / side) for size, side in zip(tensor.shape, block))):
            raise InputError(
                f"{scales.path}: {scales.name} is {list(scales.shape)}, "
                f"but blocks of {list(block)} need {list(needed)}."
            )
        result[name] = _BlockScaled(tensor.path, name, tensor.dtype, tensor.shape, tensor.extents, scales, block)
    return result


def _block_stated_in(folder: Path) -> tuple[int, int]:
    """The scales' shapes do not settle it, because the last block of a matrix may be short."""
    if (path := folder / "config.json").is_file() and (block := fp8_block_of(read_object(path))):
        return block
    raise InputError(
        f"{folder} holds FP8 weights, but no config.json whose quantization_config gives their block size."
    )
