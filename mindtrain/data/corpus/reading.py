"""A corpus as a stream of short pieces of text, however long its documents and lines are."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from mindtrain.data.fields import BadRecord, text_of
from mindtrain.data.record_files import is_parquet, numbered_records, place
from mindtrain.errors import InputError
from mindtrain.text_files import open_text

Unit = Literal["paragraph", "line", "file"]
Format = Literal["auto", "text", "records"]
PIECE_CHARACTERS = 2**16
_RECORD_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv"}


class Piece(NamedTuple):
    text: str
    starts_document: bool


def read_pieces(files: list[Path], unit: Unit, text_field: str, file_format: Format) -> Iterator[Piece]:
    """A record is one document; in plain text, `unit` says what is. Documents with no text are left out."""
    for path in files:
        holds_records = _looks_like_records(path) if file_format == "auto" else file_format == "records"
        yield from _pieces(_fields(path, text_field) if holds_records else _lines(path, unit))


def _looks_like_records(path: Path) -> bool:
    if _RECORD_SUFFIXES & set(map(str.lower, path.suffixes[-2:])) or is_parquet(path):
        return True
    with open_text(path) as file:
        return "".join(file.read(256).split()).startswith(('{"', '[{"'))


def _fields(path: Path, field: str) -> Iterator[str | None]:
    for number, (line, record) in enumerate(numbered_records(path), 1):
        try:
            if field not in record:
                raise BadRecord(f"it has no '{field}', only {sorted(record)}. Name the right one as text_field")
            if record[field] is not None:
                yield text_of(record[field], field)
        except BadRecord as problem:
            raise InputError(f"{place(path, line, number)}: {problem}.") from None
        yield None


def _lines(path: Path, unit: Unit) -> Iterator[str | None]:
    with open_text(path) as file:
        starts_line = True
        while text := file.readline(PIECE_CHARACTERS):
            ends_line = text.endswith("\n")
            is_blank = starts_line and text.isspace()
            yield None if unit == "paragraph" and is_blank else text.removeprefix("\ufeff")
            if unit == "line" and ends_line:
                yield None
            starts_line = ends_line


def _pieces(parts: Iterable[str | None]) -> Iterator[Piece]:
    """None ends a document. The newlines around one are not part of it."""
    held: list[str] = []
    size, is_first = 0, True
    for part in _then_none(parts):
        if part is not None:
            held.append(part)
            if (size := size + len(part)) <= PIECE_CHARACTERS:
                continue
        text, start = "".join(held).lstrip("\n" * is_first), 0
        while len(text) - start > PIECE_CHARACTERS:
            stop = _good_cut(text, start)
            yield Piece(text[start:stop], is_first)
            start, is_first = stop, False
        text = text[start:]
        if part is None:
            if text.strip():
                yield Piece(text.rstrip("\n"), is_first)
            text, is_first = "", True
        held, size = [text], len(text)


def _then_none(parts: Iterable[str | None]) -> Iterator[str | None]:
    yield from parts
    yield None


def _good_cut(text: str, start: int) -> int:
    """Return where to end a piece, so that cutting there changes no token if that can be helped."""
    stop = start + PIECE_CHARACTERS
    for mark, kept in (("\n", 1), (" ", 0), ("。", 1)):
        if (found := text.rfind(mark, start + PIECE_CHARACTERS // 2, stop)) > 0:
            return found + kept
    return stop
