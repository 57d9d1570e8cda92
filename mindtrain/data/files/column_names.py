"""Applying the `columns` key, which maps a file's column names to the names of the fields that we read."""

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from mindtrain.data.files.file_options import FIELD_NAMES, FileOptions, folded, read_before
from mindtrain.errors import InputError, suggestion

Numbered = Iterator[tuple[int, dict[str, Any]]]
"""Records, each with its line."""

_MAX_NAMES_KEPT = 4096


def field_names(names: Collection[str], options: FileOptions) -> list[str]:
    """Return what each of a record's columns is called once `columns` is applied. Handlers see other names as written.

    A column that would hide a mapped one stays, as `NAME (replaced)`, so that it is reported as unused.
    """
    mapped: dict[str, str] = {}
    for field, column in options.columns.items():
        matches = [column] if column in names else [name for name in names if folded(name) == folded(column)]
        if len(matches) > 1:
            raise InputError(f"{options.prefix}columns: '{column}' could be '{matches[0]}' or '{matches[1]}'.")
        mapped |= dict.fromkeys(matches, field)
    hiding = {name for field in options.columns for name in (field, *read_before(field))}
    return [mapped.get(name) or (f"{name} (replaced)" if folded(name) in hiding else name) for name in names]


def each_renamed(records: Numbered, options: FileOptions) -> Numbered:
    """Rename many records. Most have the same keys, so the work is done once for each set of them."""

    @functools.lru_cache(_MAX_NAMES_KEPT)
    def new_names(keys: tuple[str, ...]) -> tuple[str, ...] | None:
        names = tuple(field_names(keys, options))
        return None if names == keys else names

    for line, record in records:
        names = new_names(tuple(record))
        yield line, dict(zip(names, record.values())) if names else record


def require_columns(names_of_records: Iterable[Iterable[str]], options: FileOptions, where: object) -> None:
    """Refuse a mapped column that no record has. The search ends as soon as all have been met."""
    if not (missing := dict(options.columns)):
        return
    seen: dict[str, str] = {}
    for names in names_of_records:
        present = {folded(name): name for name in names if name}
        if not (missing := {field: column for field, column in missing.items() if folded(column) not in present}):
            return
        if len(seen) < _MAX_NAMES_KEPT:
            seen |= present
    problems = []
    for field, column in missing.items():
        is_reversed = field in seen and folded(column) in FIELD_NAMES
        advice = options.reversal(field) if is_reversed else suggestion(column, seen.values())
        problems.append(f"{options.prefix}columns: {where} has no column '{column}'. {advice}".strip())
    raise InputError(*problems)
