"""What the `datasets` library reads, with its values brought into line with those of our own readers."""

import functools
from typing import Any

from mindtrain.data.written_numbers import ParsedFloat, ParsedInteger


def with_faithful_values(table: Any) -> Any:
    """NaN becomes null, and a number that the library parsed from JSON or CSV is marked as having lost its spelling."""
    if not any(map(_holds_single_numbers, table.data.schema.types)):
        return table
    return table.with_transform(functools.partial(_faithful_batch, table.info.builder_name))


def _holds_single_numbers(kind: Any) -> bool:
    """Lists of tokens are left alone, since they are long and are never text."""
    from pyarrow import types

    if types.is_struct(kind):
        return any(_holds_single_numbers(field.type) for field in kind)
    if types.is_list(kind) or types.is_large_list(kind):
        return types.is_nested(kind.value_type) and _holds_single_numbers(kind.value_type)
    return types.is_floating(kind) or types.is_integer(kind)


def _faithful_batch(reader: str | None, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: [_faithful(reader, value) for value in values] for name, values in batch.items()}


def _faithful(reader: str | None, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _faithful(reader, item) for name, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_faithful(reader, item) for item in value]
    if isinstance(value, float):
        return None if value != value else ParsedFloat(value) if reader in ("json", "csv") else value
    return ParsedInteger(value) if reader == "csv" and type(value) is int else value
