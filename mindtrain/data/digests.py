"""Hashes of data. They depend on contents alone, so they are the same on every machine and in every folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from mindtrain.data.cache.file_cache import cached_result, is_large, known_result
from mindtrain.data.source import Records, each_record
from mindtrain.data.workers import map_in_order
from mindtrain.errors import InputError

_BYTES_PER_READ = 2**20


class Digest:
    """A running hash of arrays of integers. It covers each array's length too, so moving a boundary changes it."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def add(self, *arrays: Any) -> None:
        for array in arrays:
            self._hash.update(np.size(array).to_bytes(8, "little"))
            self._hash.update(np.ascontiguousarray(array, "<i4").data)

    def add_rows(self, columns: Sequence[np.ndarray], starts: np.ndarray, stops: np.ndarray) -> None:
        """Do what `add` would for each row's part of the columns, several times as fast."""
        views, update = [np.ascontiguousarray(column, "<i4").data for column in columns], self._hash.update
        for start, stop in zip(starts.tolist(), stops.tolist()):
            size = (stop - start).to_bytes(8, "little")
            for view in views:
                update(size)
                update(view[start:stop])

    def __str__(self) -> str:
        return self._hash.hexdigest()


def digest_of_values(*values: Any) -> str:
    """Hash the values' printed form.

    They must be Python's own numbers, strings and lists, for which that form never changes.
    """
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def digest_of_files(files: Sequence[Path], workers: int = 1) -> str:
    def read_all() -> str:
        digest, each = xxhash.xxh3_128(), map_in_order(_digest_of_file, files, workers, processes=False)
        for part in tqdm(each, "Fingerprinting", len(files), unit=" files", delay=2, mininterval=1):
            digest.update(part)
        return digest.hexdigest()

    return cached_result(files, "digest", read_all)


def quick_digest_of_files(files: Sequence[Path]) -> str | None:
    """Return the files' hash, or None if they are large and it is not in the cache."""
    return known_result(files, "digest") if is_large(files) else digest_of_files(files)


def digest_of_records(records: Records) -> str:
    """Hash the records.

    Those stored in files hash the files in bulk, and any others, such as a user's own, are read one by one.
    """
    if hasattr(records, "digest"):
        return records.digest()
    digest = Digest()
    for record in each_record(records, "Fingerprinting"):
        digest.add(*(record[name] for name in sorted(record) if record[name] is not None))
    return str(digest)


def _digest_of_file(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while part := file.read(_BYTES_PER_READ):
                digest.update(part)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return digest.digest()
