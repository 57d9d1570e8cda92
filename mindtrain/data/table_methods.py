"""Methods of the `datasets` library, such as `shuffle` and `rename_column`, used as handlers.

Our own records are never put into the library's tables, which would give each column one type, and so could change
`1.50` or `4`. The method runs on a table of their indices or column names instead, and the result is a view of the
records.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mindtrain.data import tables
from mindtrain.data.files.file_records import FileRecords
from mindtrain.data.source import DataSource, Record, Records, each_record, origin_of
from mindtrain.data.tables import Table
from mindtrain.errors import InputError

_COLUMN_METHODS = ("rename_column", "rename_columns", "remove_columns", "select_columns")
TABLE_METHODS = (*_COLUMN_METHODS, "select", "shard", "shuffle", "skip", "sort", "take")
_NUMBER = "(record number)"


class MethodFailed(InputError):
    """The method does not suit these records."""


class _View:
    """A selection of records that copies none of them. `columns` maps each column that is kept to its stored name."""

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


@dataclass(frozen=True)
class TableMethod:
    name: str
    options: dict[str, Any]
    key: str
    source: DataSource

    @property
    def most_kept(self) -> int | None:
        """The number of records that `take` keeps. It is None for any other method."""
        return self.options["n"] if self.name == "take" and set(self.options) == {"n"} else None

    @property
    def keeps_every_record(self) -> bool:
        return self.name in (*_COLUMN_METHODS, "shuffle", "sort")

    def cache_key(self) -> str:
        return ascii((self.name, self.options))

    def __call__(self, records: Any) -> Records:
        try:
            if tables.is_library_table(records):
                options = self.options if self.most_kept is None else {"n": min(self.most_kept, len(records))}
                return getattr(records, self.name)(**options)
            if type(records) is FileRecords and self.most_kept is not None:
                return records.first(self.most_kept)
            return _view(self.name, self.options, self.source, records)
        except (TypeError, ValueError, IndexError, KeyError) as error:
            raise MethodFailed(f"{self.key}: {self.name} failed: {error}") from None


def _selected(records: Records, source: DataSource, indices: Sequence[int]) -> Records:
    """A table stays a table, so that it can be cached and packed in bulk."""
    if isinstance(records, Table):
        return records.select(np.asarray(indices, np.int64))
    return _View(records, source, indices)


def _view(method: str, options: dict[str, Any], source: DataSource, records: Records) -> Records:
    every = range(len(records))
    if method in ("take", "skip") and set(options) == {"n"}:
        return _selected(records, source, every[: options["n"]] if method == "take" else every[options["n"] :])
    table_of, walk = tables.library().Dataset.from_dict, each_record(records, f"Reading {source.key}")
    if method in _COLUMN_METHODS:
        names = records.columns if isinstance(records, Table) else (name for record in walk for name in record)
        renamed = getattr(table_of({name: [name] for name in names}), method)(**options).to_dict()
        columns = {name: old for name, (old,) in renamed.items()}
        if isinstance(records, Table):
            return Table({name: records.columns[old] for name, old in columns.items()})
        return _View(records, source, every, columns)
    values: dict[str, list[Any]] = {}
    if method == "sort":
        keys = options.get("column_names") or []
        for record in walk:
            for name in [keys] if isinstance(keys, str) else keys:
                values.setdefault(name, []).append(record.get(name))
        values = {name: column for name, column in values.items() if any(value is not None for value in column)}
    numbers = getattr(table_of(values | {_NUMBER: list(every)}), method)(**options)
    return _selected(records, source, numbers[:][_NUMBER])
