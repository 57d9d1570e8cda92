"""The records of some files, as a sequence."""

import array
import bisect
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindtrain.data.file_options import FileOptions
from mindtrain.data.record_files import numbered_records, place
from mindtrain.data.tables import scratch_folder
from mindtrain.errors import InputError


class FileRecords:
    """The records of some files, copied to one scratch file so that any can be read by its index.

    The copy is private to this process. It is pickled, because JSON's encoder would respell the numbers.
    """

    def __init__(self, files: list[Path], options: FileOptions | None = None) -> None:
        self._path, self._files = scratch_folder() / "records.pickle", files
        self._starts, self._lines = array.array("q", [0]), array.array("q")
        self._first_of_file: list[int] = []
        with self._path.open("wb") as copy:
            for file in files:
                self._first_of_file.append(len(self))
                for line, record in numbered_records(file, options):
                    try:
                        self._starts.append(self._starts[-1] + copy.write(pickle.dumps(record)))
                    except RecursionError:
                        raise InputError(f"{file}, line {line}: the record is nested too deeply.") from None
                    self._lines.append(line)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with self._path.open("rb") as file:
            file.seek(self._starts[index])
            return pickle.load(file)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self._path.open("rb") as file:
            yield from (pickle.load(file) for _ in range(len(self)))

    def origin(self, index: int) -> str:
        """Say where a record was written, for an error message."""
        which = bisect.bisect_right(self._first_of_file, index) - 1
        return place(self._files[which], self._lines[index], index - self._first_of_file[which] + 1)
