"""safetensors files, written and read a piece at a time, so that memory does not grow with the model.

The library's own writer needs every tensor in memory at once, and its reader has no bfloat16 for NumPy.
It still judges whether a file is well formed.
"""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import xxhash

from mindtrain.errors import InputError

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
ITEM_BYTES = {name: np.dtype(code).itemsize for name, code in _DTYPES.items()}
_CHUNK_BYTES = 8 << 20
_MAX_HEADER_BYTES = 100 << 20
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LFS_START = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    extents: tuple[tuple[int, int], ...]
    """The offset and length of each run of its bytes in the file."""

    def require_floats(self) -> None:
        if self.dtype not in _DTYPES:
            raise InputError(
                f"{self.path}: {self.name} is stored as {self.dtype}, which cannot be trained. "
                "Use the model's unquantised weights."
            )

    def _fill(self, array: np.ndarray, start: int) -> None:
        """Fill `array` with the tensor's bytes from `start` on."""
        room = array.data.cast("B")
        with self.path.open("rb") as file:
            for offset, length in self.extents:
                if start < length and len(room):
                    file.seek(offset + start)
                    room = room[file.readinto(room[: length - start]) :]
                start = max(0, start - length)
        if len(room):
            raise InputError(f"{self.path} is truncated: it ends inside {self.name}.")

    def rows(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield runs of rows as stored, each with its first row's number. The runs share one buffer."""
        self.require_floats()
        dtype, (height, *rest) = np.dtype(_DTYPES[self.dtype]), self.shape or (1,)
        stop = height if stop is None else stop
        row_bytes = max(1, math.prod(rest) * dtype.itemsize)
        buffer = np.empty((max(1, min(_CHUNK_BYTES // row_bytes, stop - start)), *rest), dtype)
        for first in range(start, stop, len(buffer)):
            self._fill(run := buffer[: stop - first], first * row_bytes)
            yield first, run

    def read(self, index: Sequence[slice] = (), into: np.ndarray | None = None) -> np.ndarray:
        """Return a slice as float32."""
        shape = self.shape or (1,)
        index = [*index, *[slice(None)] * (len(shape) - len(index))]
        spans = [range(size)[part] for size, part in zip(shape, index)]
        result = np.empty([len(span) for span in spans], np.float32) if into is None else into
        if self.dtype == "F32" and result.flags.c_contiguous and result.shape[1:] == shape[1:]:
            self._fill(result, spans[0].start * result[0].nbytes)
            return result
        for first, run in self.rows(spans[0].start, spans[0].stop):
            part = run[(slice(None), *index[1:])]
            if self.dtype == "BF16":
                part = (part.astype(np.uint32) << 16).view(np.float32)
            result[first - spans[0].start :][: len(part)] = part
        return result

    def checksum(self) -> str:
        digest = xxhash.xxh3_64()
        for _, run in self.rows():
            digest.update(run.data)
        return digest.hexdigest()


def checksum(values: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(values.data)


def refuse_pickle_or_pointer(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(len(_LFS_START))
    if start == _LFS_START:
        raise InputError(f"{path} is only a Git LFS pointer. Install Git LFS, and run `git lfs pull` in that folder.")
    # A safetensors file starts with a length, which may by chance look like a pickle's first bytes.
    if start.startswith(_PICKLE_STARTS) and start[8:9] != b"{":
        raise InputError(f"{path} is a PyTorch pickle, which is never opened here. Convert it to safetensors.")


def open_tensors(path: Path) -> dict[str, StoredTensor]:
    """Read a file's header, and check that its tensors fill the file exactly."""
    try:
        refuse_pickle_or_pointer(path)
        size = path.stat().st_size
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > _MAX_HEADER_BYTES or file.peek(1)[:1] not in (b"{", b""):
                raise InputError(f"{path} is not a safetensors file.")
            if size < 8 + header_bytes:
                raise InputError(f"{path} is truncated: it ends inside its header.")
            entries = {
                name: entry for name, entry in json.loads(file.read(header_bytes)).items() if name != "__metadata__"
            }
        needed = 8 + header_bytes + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        if size < needed:
            raise InputError(f"{path} is truncated: it has {size:,} bytes of {needed:,}.")
        with safetensors.safe_open(path, "numpy"):
            pass
        extents = {
            name: (8 + header_bytes + start, stop - start)
            for name, entry in entries.items()
            for start, stop in [entry["data_offsets"]]
        }
        return {
            name: StoredTensor(path, name, entry["dtype"], tuple(entry["shape"]), (extents[name],))
            for name, entry in entries.items()
        }
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a valid safetensors file. {error}.") from None
    except (ValueError, KeyError, TypeError, IndexError, RecursionError):
        raise InputError(f"{path} is not a safetensors file: its header is damaged.") from None


def _encode(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype != "BF16":
        return np.ascontiguousarray(values, _DTYPES[dtype])
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16  # Round to nearest, and ties to even.
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def write_tensors(
    path: Path, shapes: dict[str, tuple[int, ...]], fetch: Callable[[str], np.ndarray], dtypes: Mapping[str, str] = {}
) -> dict[str, str]:
    """Write tensors that are fetched one at a time, force them to disk, and return their checksums.

    A tensor that `dtypes` does not name is float32.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        dtype = dtypes.get(name, "F32")
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    checksums = {}
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in shapes:
            digest, values = xxhash.xxh3_64(), fetch(name).reshape(-1)
            for start in range(0, len(values), _CHUNK_BYTES // 4):
                chunk = _encode(values[start : start + _CHUNK_BYTES // 4], dtypes.get(name, "F32")).data
                digest.update(chunk)
                file.write(chunk)
            checksums[name] = digest.hexdigest()
        file.flush()
        os.fsync(file.fileno())
    return checksums
