"""Reading a MindRecord file's bytes directly, for what MindSpore's reader does not expose or is too slow for.

A file is a JSON header followed by pages. In a page of arrays, each row holds its size in bytes, its number of
integers, two bits for the width of each integer, and then the integers, each in as few bytes as it needs.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain.errors import InputError

_SIZE_BYTES, _COUNT_BYTES = 8, 4
_TOKENS_PER_BLOCK = 2**16
_WIDTHS = (1 << (np.arange(256)[:, None] >> np.array([6, 4, 2, 0]) & 3)).astype(np.uint8)
"""For each byte of a row's width bits, the bytes in each of its four integers."""


def shards_of(file: Path) -> list[Path]:
    """Return the files that were written together with this one, in the order in which MindSpore reads them."""
    return [file.resolve().with_name(Path(address).name) for address in _header(file)["shard_addresses"]]


def holds_only_tokens(file: Path) -> bool:
    """Whether `token_blocks` can read it."""
    header = _header(file)
    schema = header["schema"][0]
    is_one_array = schema["blob_fields"] == ["input_ids"]
    return header.get("version") == "3.0" and is_one_array and schema["schema"]["input_ids"]["type"].startswith("int")


def token_blocks(file: Path, width: int) -> Iterator[np.ndarray]:
    """Yield every row, in arrays of [rows, width]. MindSpore's reader takes ten times as long."""
    header, rows_a_block = _header(file), max(1, _TOKENS_PER_BLOCK // width)
    with file.open("rb") as stream:
        for page in (page for page in header["page"] if page["page_type"] == "BLOB_DATA"):
            stream.seek(header["header_size"] + page["page_id"] * header["page_size"])
            # Every integer is read as eight bytes, so the last one needs some after it.
            data, starts, at = stream.read(page["page_size"]) + bytes(8), [], 0
            for _ in range(page["end_row_id"] - page["start_row_id"]):
                start = at + _SIZE_BYTES + _COUNT_BYTES
                if int.from_bytes(data[at + _SIZE_BYTES : start], "big") != width:
                    raise InputError(f"{file} is damaged, or not all of its rows have {width} tokens as the first has.")
                starts.append(start)
                at += _SIZE_BYTES + int.from_bytes(data[at : at + _SIZE_BYTES], "little")
            try:
                for first in range(0, len(starts), rows_a_block):
                    yield _decoded(data, np.array(starts[first : first + rows_a_block])[:, None], width)
            except IndexError:
                raise InputError(f"{file} is damaged or cut off.") from None


def _decoded(data: bytes, starts: np.ndarray, width: int) -> np.ndarray:
    width_bytes = -(-width // 4)
    bits = np.frombuffer(data, np.uint8)[starts + np.arange(width_bytes)]
    widths = _WIDTHS.take(bits, axis=0).reshape(len(starts), -1)[:, :width]
    places = starts + width_bytes + np.cumsum(widths, axis=1, dtype=np.int64) - widths
    at_each_byte: np.ndarray = np.ndarray(len(data) - 7, "<i8", data, strides=(1,))
    spare_bits = 64 - 8 * widths.astype(np.int64)
    return at_each_byte[places] << spare_bits >> spare_bits


def _header(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return json.loads(stream.read(int.from_bytes(stream.read(_SIZE_BYTES), "little")))
