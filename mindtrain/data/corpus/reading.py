"""Reading a corpus as a stream of short pieces of text, so that a very long document or line takes little memory."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from mindtrain.data.fields import BadRecord, text_of
from mindtrain.data.files.file_options import FileOptions, folded
from mindtrain.data.files.record_files import has_record_format, numbered_records, place
from mindtrain.data.summary import Summary
from mindtrain.errors import InputError
from mindtrain.text_files import open_text

Unit = Literal["paragraph", "line", "file"]
Format = Literal["auto", "text", "records"]
PIECE_CHARACTERS = 2**16


class Piece(NamedTuple):
    text: str
    starts_document: bool


def read_pieces(
    files: list[Path], unit: Unit | None, text_field: str, file_format: Format, options: FileOptions, summary: Summary
) -> Iterator[Piece]:
    """Yield the files' text. Each record is one document, and in plain text `unit` says what a document is.

    The records, and those that are dropped for being null, are counted in `summary`.
    """
    holds_records = {
        path: has_record_format(path, options) if file_format == "auto" else file_format == "records" for path in files
    }
    # Every file is checked first, because tokenising them may take hours.
    for path in files:
        if unit is None and not holds_records[path]:
            _require_paragraphs(path, options)
    for path in files:
        if holds_records[path]:
            yield from _pieces(_fields(path, text_field, replace(options, wanted=(text_field,)), summary))
        else:
            yield from _pieces(_lines(path, unit or "paragraph", options))


def _require_paragraphs(path: Path, options: FileOptions) -> None:
    """Refuse a file of several lines with no blank one between them. It could be one document, or one on each line."""
    lines, starts_line, follows_blank = 0, True, False
    for part in _lines(path, "paragraph", options):
        if part is None:
            follows_blank = lines > 0
        elif follows_blank:
            return
        else:
            lines, starts_line = lines + starts_line, part.endswith("\n")
    if lines > 1:
        raise InputError(
            f"{options.prefix}document: {path} has {lines:,} lines and no blank one between them, so it is not clear "
            "what a document is. Give line if each line is one, file if the whole file is, or paragraph."
        )


def _fields(path: Path, field: str, options: FileOptions, summary: Summary) -> Iterator[str | None]:
    for number, (line, record) in enumerate(numbered_records(path, options), 1):
        summary.records += 1
        try:
            name = field if field in record else next((own for own in record if folded(own) == folded(field)), field)
            if name not in record:
                raise BadRecord(f"it has no '{field}', only {sorted(record)}. Name the right one as text_field")
            if record[name] is None:
                summary.drop(f"their '{field}' is null", place(path, line, number))
            else:
                yield text_of(record[name], field)
        except BadRecord as problem:
            raise InputError(f"{place(path, line, number)}: {problem}.") from None
        yield None


def _lines(path: Path, unit: Unit, options: FileOptions) -> Iterator[str | None]:
    with open_text(path, options) as file:
        starts_line = True
        while text := file.readline(PIECE_CHARACTERS):
            ends_line = text.endswith("\n")
            is_blank = starts_line and text.isspace()
            yield None if unit == "paragraph" and is_blank else text.removeprefix("\ufeff")
            if unit == "line" and ends_line:
                yield None
            starts_line = ends_line


def _pieces(parts: Iterable[str | None]) -> Iterator[Piece]:
    """Join and cut the parts into pieces of bounded size.

    A None ends a document, and the newlines around one are removed.
    """
    held: list[str] = []
    size, is_first = 0, True
    for part in itertools.chain(parts, [None]):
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


def _good_cut(text: str, start: int) -> int:
    """Return where to end a piece, so that cutting there changes no token if that can be helped."""
    stop = start + PIECE_CHARACTERS
    for mark, kept in (("\n", 1), (" ", 0), ("。", 1)):
        if (found := text.rfind(mark, start + PIECE_CHARACTERS // 2, stop)) > 0:
            return found + kept
    return stop
