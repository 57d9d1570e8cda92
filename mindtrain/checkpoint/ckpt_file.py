"""An index of a MindSpore .ckpt file, so that a rank can read its slices without loading the whole.

The file is a run of protobuf messages, each one tensor or a 512 MB part of one.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from mindtrain.checkpoint.tensor_file import ITEM_BYTES, StoredTensor, refuse_pickle_or_pointer
from mindtrain.errors import InputError

_DTYPES = {"Float64": "F64", "Float32": "F32", "Float16": "F16", "BFloat16": "BF16"}
_CRC_TRAILER, _CRC_TRAILER_BYTES = b"crc_num", 17
_NUMBER, _BYTES = 0, 2
_MAX_TEXT_BYTES = 4096


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise EOFError
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Yield each field's number and value. For a field of bytes, yield its length, with the file at its start."""
    while file.tell() < end:
        number, kind = divmod(_varint(file), 8)
        if kind not in (_NUMBER, _BYTES) or number not in (1, 2, 3):
            raise ValueError
        value = _varint(file)
        following = file.tell() + (value if kind == _BYTES else 0)
        if following > end:
            raise EOFError
        yield number, value
        file.seek(following)


def _text(file: BinaryIO, length: int) -> str:
    return file.read(min(length, _MAX_TEXT_BYTES)).decode()


def _entry(file: BinaryIO, path: Path, end: int) -> StoredTensor:
    name, dtype, shape, extents = "", "", [], []
    for number, length in _fields(file, end):
        if number == 1:
            name = _text(file, length)
        elif number == 2:
            for member, value in _fields(file, file.tell() + length):
                if member == 1:
                    shape.append(value)
                elif member == 2:
                    dtype = _text(file, value)
                else:
                    extents.append((file.tell(), value))
    return StoredTensor(path, name, _DTYPES.get(dtype, dtype), tuple(shape), tuple(extents))


def open_ckpt(path: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    try:
        refuse_pickle_or_pointer(path)
        with path.open("rb") as file:
            end = path.stat().st_size
            file.seek(max(0, end - _CRC_TRAILER_BYTES))
            end -= _CRC_TRAILER_BYTES * file.read().startswith(_CRC_TRAILER)
            file.seek(0)
            for _, length in _fields(file, end):
                entry = _entry(file, path, file.tell() + length)
                earlier = tensors[entry.name].extents if entry.name in tensors else ()
                tensors[entry.name] = replace(entry, extents=earlier + entry.extents)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except EOFError:
        raise InputError(f"{path} is truncated, or is not a MindSpore checkpoint.") from None
    except ValueError:
        raise InputError(f"{path} is not a MindSpore checkpoint, or is an encrypted one.") from None
    for tensor in tensors.values():
        stored = sum(length for _, length in tensor.extents)
        needed = math.prod(tensor.shape) * ITEM_BYTES.get(tensor.dtype, 0)
        if stored < needed:
            raise InputError(f"{path} is truncated: it ends inside {tensor.name}.")
        # MindSpore gives a scalar the shape [0].
        if stored > needed > 0:
            raise InputError(f"{path} is damaged: {tensor.name} has {stored:,} bytes, but its shape needs {needed:,}.")
    return tensors
