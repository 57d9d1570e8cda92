"""Tensors are NumPy views of a card's memory. Kernels compute in float32 at least, and round once when they store."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from mindtrain.rehearsal.card.device import CardError, Device

Array: TypeAlias = np.ndarray

BFLOAT16 = np.dtype("V2")
"""NumPy has no bfloat16. Two opaque bytes can be moved about, and any arithmetic on them fails until widened."""
FLOAT16, FLOAT32, INT32, INT64 = (np.dtype(name) for name in ("float16", "float32", "int32", "int64"))
FLOATS = (FLOAT16, BFLOAT16, FLOAT32)

_NUMPY_NAMES = {
    0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32",
    9: "int64", 10: "uint64", 11: "float64", 12: "bool", 16: "complex64", 17: "complex128",
}  # fmt: skip
DTYPES: dict[int, np.dtype] = {code: np.dtype(name) for code, name in _NUMPY_NAMES.items()} | {27: BFLOAT16}
"""By CANN's aclDataType."""

_LARGEST: dict[np.dtype, float] = {FLOAT16: 65504.0, BFLOAT16: (2 - 2**-7) * 2**127, FLOAT32: (2 - 2**-23) * 2**127}
_HALF_WORD, _ONE, _BELOW_HALF = np.uint32(16), np.uint32(1), np.uint32(0x7FFF)
_BFLOAT16_NAN = 0x7FC0
_CACHED_ELEMENTS = 2**16


def dtype_name(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def dtype_of(code: int) -> np.dtype:
    if code not in DTYPES:
        raise CardError(f"the virtual card has no dtype {code}")
    return DTYPES[code]


def on_card(
    device: Device, address: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int] | None = None
) -> Array:
    """Return a writable view. `strides` count elements, and without them the tensor is contiguous."""
    if 0 in shape:
        return np.empty(shape, dtype)
    size = dtype.itemsize
    if not strides:
        return np.ndarray(shape, dtype, device.span(address, size * math.prod(shape)).data)
    extent = 1
    for length, stride in zip(shape, strides):
        extent += (length - 1) * stride
    return np.ndarray(shape, dtype, device.span(address, size * extent).data, 0, [size * step for step in strides])


def on_host(hexadecimal: str, dtype: np.dtype, shape: Sequence[int]) -> Array:
    return np.frombuffer(bytes.fromhex(hexadecimal), dtype, math.prod(shape)).reshape(shape)


def widened(stored: Array) -> Array:
    """Return 16-bit floats as float32, and anything else as it is."""
    if stored.dtype == BFLOAT16:
        return np.asarray(np.left_shift(stored.view(np.uint16), _HALF_WORD, dtype=np.uint32)).view(FLOAT32)
    return stored.astype(FLOAT32) if stored.dtype == FLOAT16 else stored


def narrowed(values: Any, dtype: np.dtype) -> Array:
    """Convert to `dtype`. Floats are rounded to the nearest, and ties to even."""
    array = np.asarray(values)
    if array.dtype == dtype:
        return array
    if dtype != BFLOAT16:
        return widened(array).astype(dtype, copy=False)
    flat = np.ascontiguousarray(array, FLOAT32).reshape(-1)
    halves = np.empty(flat.size, np.uint16)
    # Rounding takes several passes, which are much faster over pieces that stay in the processor's cache.
    for start in range(0, flat.size, _CACHED_ELEMENTS):
        piece = slice(start, start + _CACHED_ELEMENTS)
        _round_to_bfloat16(flat[piece], halves[piece])
    return halves.view(BFLOAT16).reshape(array.shape)


def _round_to_bfloat16(values: Array, halves: Array) -> None:
    bits = values.view(np.uint32)
    rounded = bits >> _HALF_WORD
    rounded &= _ONE
    rounded += _BELOW_HALF
    rounded += bits
    rounded >>= _HALF_WORD
    halves[:] = rounded
    halves[np.isnan(values)] = _BFLOAT16_NAN


def saturated(stored: Array, *devices: Device) -> Array:
    """Replace each infinity with the largest number, and each NaN with 0.

    If there are any, set the devices' overflow flags.
    """
    largest = _LARGEST.get(stored.dtype)
    if largest is None:
        return stored
    values = widened(stored)
    if np.isfinite(values).all():
        return stored
    for device in devices:
        device.has_overflowed = True
    return narrowed(np.nan_to_num(values, posinf=largest, neginf=-largest), stored.dtype)
