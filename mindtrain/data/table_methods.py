"""Methods of the `datasets` library, such as `shuffle` and `rename_column`, as handlers.

Our own records never pass through the library's tables, which would give each column one type and so change
`1.50` or `4`. The method runs on their numbers or their column names instead, and the result is a view.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mindtrain.data import tables
from mindtrain.data.source import DataSource, Record, Records, each_record, origin_of
from mindtrain.errors import InputError

_COLUMN_METHODS = ("rename_column", "rename_columns", "remove_columns", "select_columns")
TABLE_METHODS = (*_COLUMN_METHODS, "select", "shard", "shuffle", "skip", "sort", "take")
_NUMBER = "(record number)"


class _View:
    """Some records, with nothing copied. `columns` gives the stored name of each column that is kept."""

    def __init__(
        self, records: Records, source: DataSource, indices: Sequence[int], columns: Mapping[str, str] | None = None
    ) -> None:
        self._records, self._source, self._indices, self._columns = records, source, indices, columns

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Record:
        record = self._records[self._indices[index]]
        return record if self._columns is None else {name: record.get(old) for name, old in self._columns.items()}

    def origin(self, index: int) -> str:
        return origin_of(self._records, self._indices[index], self._source)


def call_method(method: str, options: dict[str, Any], key: str, source: DataSource, records: Any) -> Records:
    try:
        # Importing the library takes a second, and until then nothing can be one of its tables.
        if "datasets" in sys.modules and isinstance(records, tables.library().Dataset):
            if method == "take" and "n" in options:
                options = {"n": min(options["n"], len(records))}
            return getattr(records, method)(**options)
        return _view(method, options, source, records)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise InputError(f"{key}: {method} failed: {error}") from None


def _view(method: str, options: dict[str, Any], source: DataSource, records: Records) -> Records:
    every = range(len(records))
    if method in ("take", "skip") and set(options) == {"n"}:
        return _View(records, source, every[: options["n"]] if method == "take" else every[options["n"] :])
    table_of, walk = tables.library().Dataset.from_dict, each_record(records, f"Reading {source.key}")
    if method in _COLUMN_METHODS:
        names = table_of({name: [name] for record in walk for name in record})
        columns = getattr(names, method)(**options).to_dict()
        return _View(records, source, every, {name: old for name, (old,) in columns.items()})
    values: dict[str, list[Any]] = {}
    if method == "sort":
        keys = options.get("column_names") or []
        for record in walk:
            for name in [keys] if isinstance(keys, str) else keys:
                values.setdefault(name, []).append(record.get(name))
        values = {name: column for name, column in values.items() if any(value is not None for value in column)}
    numbers = getattr(table_of(values | {_NUMBER: list(every)}), method)(**options)
    return _View(records, source, numbers[:][_NUMBER])
