"""Streaming JSON objects from an array or from JSON lines, so that a file is never held in memory whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mindtrain.data.files.written_numbers import as_written
from mindtrain.errors import InputError
from mindtrain.limits import RECORD_CHARACTERS
from mindtrain.text_files import TextFile

_CHARACTERS_PER_READ = 2**16
# Files that were joined with `cat` keep their byte-order marks. Those are skipped, and so are spare commas.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_LONGEST_LITERAL = 16


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise ValueError(f"the key '{key}' is repeated, with different values")
    return values


def _constant(text: str) -> float | None:
    """pandas and Python write a missing value as NaN."""
    return None if text == "NaN" else as_written(text)


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=as_written, parse_constant=_constant)
_CELL_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=as_written, parse_constant=_constant, strict=False
)


def json_value(text: str) -> Any:
    """Parse the JSON in a table's cell, where a line break may be typed as it is."""
    return _CELL_DECODER.decode(text)


def as_json_would_hold(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record of another format with only JSON's types in it, and with NaN as null."""
    return _DECODER.decode(json.dumps(record, default=_as_text))


def _as_text(value: Any) -> str:
    """Parquet has types that JSON lacks, and some writers store text as bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def json_objects(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object, with the line on which it starts."""
    window, opened_at = _Window(file), 0
    while character := window.next_character():
        line = window.line
        if character == ("]" if opened_at else "["):
            opened_at = 0 if opened_at else line
            window.advance(window.at + 1)
        elif isinstance(value := window.decode(), dict):
            yield line, value
            yield from window.whole_objects()
        else:
            raise InputError(
                f"{file.path}, line {line}: a record should be a JSON object, not {json.dumps(value)[:60]}."
            )
    if opened_at:
        raise InputError(f"{file.path}, line {opened_at}: the array that starts here never ends. Is the file cut off?")


def _end_of_gap(text: str, at: int) -> int:
    gap = _BETWEEN_RECORDS.match(text, at)
    assert gap
    return gap.end()


class _Window:
    """The part of a file that has been read but not yet parsed."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHARACTERS_PER_READ, len(self.text) - self.at))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def next_character(self) -> str:
        while True:
            self.advance(_end_of_gap(self.text, self.at))
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def whole_objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the valid objects that lie wholly in the buffer. Anything else is left for `decode`.

        Nearly every record passes through this loop, so it uses local names and few calls, for speed.
        """
        text, at, line = self.text, self.at, self.line
        decode, count, start = _DECODER.raw_decode, text.count, at
        while True:
            if text.startswith("\n{", at):
                begin = at + 1
            elif not text.startswith("{", begin := _end_of_gap(text, at)):
                break
            try:
                value, end = decode(text, begin)
            except (ValueError, RecursionError):
                break
            if end - begin > RECORD_CHARACTERS:
                break
            line, start, at = line + count("\n", start, begin), begin, end
            yield line, value
        self.at, self.line = at, line + count("\n", start, at)

    def decode(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self.text) - _LONGEST_LITERAL
                if ran_out:
                    self._check_size(len(self.text))
                if not (ran_out and self._read_more()):
                    raise self._refusal(self._describe(error)) from None
            except RecursionError:
                raise self._refusal("the record is nested too deeply") from None
            except ValueError as error:
                raise self._refusal(str(error)) from None
            else:
                self._check_size(end)
                self.advance(end)
                return value

    def _check_size(self, end: int) -> None:
        if end - self.at > RECORD_CHARACTERS:
            raise self._refusal(f"the record is longer than the limit of {RECORD_CHARACTERS:,} characters")

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self.line + self.text.count("\n", self.at, error.pos)
        rest = self.text[error.pos : error.pos + 30]
        place = f"at {rest!r}" if rest else "at the end of the file"
        return f"not valid JSON: {error.msg.removesuffix(' at')} {place}" + f", on line {line}" * (line != self.line)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self.file.path}, line {self.line}: {problem}.")
