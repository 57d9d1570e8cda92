"""A Megatron .bin file and its .idx, through MindFormers' reader."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mindtrain.compat.importing import mindformers_module
from mindtrain.errors import InputError, MissingInput

_TOKENS_A_READ = 2**22


class IndexedTokens:
    def __init__(self, name: str, maps_file: bool, key: str) -> None:
        """`name` is the two files' common prefix, or either file."""
        prefix = str(Path(name).expanduser())
        if not Path(f"{prefix}.idx").exists():
            prefix = prefix.removesuffix(".bin").removesuffix(".idx")
        tokens, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        for file in (index, tokens):
            if not file.is_file():
                raise MissingInput(f"{key}: there is no file '{file}'." if name else f"{key}: name a dataset.")
        if not tokens.stat().st_size:
            raise InputError(f"{key}: {tokens} is empty.")
        reader = mindformers_module("dataset.blended_datasets.indexed_dataset")
        try:
            self._dataset = reader.IndexedDataset(prefix, mmap=maps_file)
        except (AssertionError, ValueError, IndexError, OverflowError, struct.error):
            raise InputError(f"{key}: {index} is not a Megatron index, or is cut off.") from None
        except OSError as error:
            raise InputError(f"{key}: {error.filename}: {error.strerror}.") from None
        self.files = [index, tokens]
        # A copy, since the reader unmaps its files when it goes.
        self.lengths = np.array(self._dataset.sequence_lengths)
        needed = int(self.lengths.sum(dtype=np.int64)) * self._dataset.index.dtype_size
        if (size := tokens.stat().st_size) != needed:
            raise InputError(f"{key}: {tokens} has {size:,} bytes, but its index describes {needed:,}.")

    def read(self, sequence: int, start: int, stop: int) -> np.ndarray:
        return self._dataset.get(sequence, start, stop - start).astype(np.int64)

    def places_of(self, token: int) -> Iterator[np.ndarray]:
        """Yield where `token` stands in the file, counted in tokens, a part of the file at a time."""
        with self.files[1].open("rb") as file:
            first = 0
            while len(part := np.fromfile(file, self._dataset.index.dtype, _TOKENS_A_READ)):
                yield first + np.flatnonzero(part == token)
                first += len(part)
