"""The records of a list of files, as a sequence that can be streamed or indexed."""

import array
import bisect
import contextlib
import functools
import itertools
import mmap
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindtrain.data.cache.file_cache import stamps_of
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.record_files import numbered_records, place
from mindtrain.data.tables import ScratchFile
from mindtrain.errors import InputError


class FileRecords:
    """Iterating streams the files. The first use of `len` or an index copies all the records to a scratch file.

    The copy is private to this process. It is pickled, because JSON's encoder would rewrite `1.50` as `1.5`.
    """

    def __init__(self, files: list[Path], options: FileOptions | None = None, limit: int | None = None) -> None:
        self.files, self.options, self.limit = files, options, limit
        self.stamps = stamps_of(files)
        """These are taken before anything is read, so that a later change to a file can be detected."""
        self._lines = array.array("q")
        self._first_of_file: list[int] = []

    @property
    def is_streamed(self) -> bool:
        return "_copy" not in vars(self)

    def first(self, count: int) -> "FileRecords":
        return FileRecords(self.files, self.options, count if self.limit is None else min(count, self.limit))

    def __len__(self) -> int:
        return len(self._copy[1]) - 1

    def __getitem__(self, index: int) -> dict[str, Any]:
        (copy, starts), index = self._copy, range(len(self))[index]
        return pickle.loads(copy[starts[index] : starts[index + 1]])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.is_streamed:
            yield from itertools.islice(self._read(), self.limit)
        else:
            yield from map(self.__getitem__, range(len(self)))

    def origin(self, index: int) -> str:
        """Say where a record was written, for an error message."""
        if index >= len(self._lines):
            next(itertools.islice(self._read(), index, None))
        which = bisect.bisect_right(self._first_of_file, index) - 1
        return place(self.files[which], self._lines[index], index - self._first_of_file[which] + 1)

    def _read(self) -> Iterator[dict[str, Any]]:
        """Stream the records. The first iteration to reach a record notes its file and line, for `origin`."""
        index = 0
        for which, file in enumerate(self.files):
            if which == len(self._first_of_file):
                self._first_of_file.append(index)
            for line, record in numbered_records(file, self.options):
                if index == len(self._lines):
                    self._lines.append(line)
                index += 1
                yield record

    @functools.cached_property
    def _copy(self) -> tuple[mmap.mmap | bytes, "array.array[int]"]:
        starts = array.array("q", [0])
        with contextlib.closing(ScratchFile()) as copy:
            for index, record in enumerate(self):
                try:
                    starts.append(starts[-1] + copy.write(pickle.dumps(record)))
                except RecursionError:
                    raise InputError(f"{self.origin(index)}: the record is nested too deeply.") from None
            return copy.mapped(), starts
