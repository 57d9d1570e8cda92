"""Adjusting the tables that the `datasets` library reads, so that their values match those of our own readers."""

import functools
from typing import Any

from mindtrain.data.files.column_names import field_names, require_columns
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.written_numbers import ParsedFloat, ParsedInteger


def with_field_names(table: Any, options: FileOptions, where: str) -> Any:
    """Apply `columns` to a table, as `numbered_records` does to a file."""
    require_columns([table.column_names], options, where)
    names = zip(table.column_names, field_names(table.column_names, options))
    changed = {old: new for old, new in names if old != new}
    return table.rename_columns(changed) if changed else table


def with_faithful_values(table: Any) -> Any:
    """Turn NaN into null, and mark each number that the library parsed from JSON or CSV as having lost its spelling.

    Nested objects also lose the null keys that Arrow added to them.
    """
    if not any(map(_may_be_unfaithful, table.data.schema.types)):
        return table
    return table.with_transform(functools.partial(_faithful_batch, table.info.builder_name))


def without_filled_nulls(value: Any) -> Any:
    """Remove the null keys of nested objects.

    Arrow gives each object in a column the keys of all, so a tool would otherwise gain every other tool's arguments.
    """
    if isinstance(value, dict):
        return {name: without_filled_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and isinstance(next((item for item in value if item is not None), None), dict | list):
        return [without_filled_nulls(item) for item in value]
    return value


def _may_be_unfaithful(kind: Any) -> bool:
    """Whether a column of this type may need adjusting.

    Lists of tokens are skipped, because they are long and are never text.
    """
    from pyarrow import types

    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return types.is_nested(kind.value_type) and _may_be_unfaithful(kind.value_type)
    return types.is_struct(kind) or types.is_floating(kind) or types.is_integer(kind)


def _faithful_batch(reader: str | None, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: [without_filled_nulls(_faithful(reader, item)) for item in items] for name, items in batch.items()}


def _faithful(reader: str | None, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _faithful(reader, item) for name, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_faithful(reader, item) for item in value]
    if isinstance(value, float):
        return None if value != value else ParsedFloat(value) if reader in ("json", "csv") else value
    return ParsedInteger(value) if reader == "csv" and type(value) is int else value
