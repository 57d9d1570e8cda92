"""Reading and tokenising a key such as `predict_data`, in which each entry is a prompt or a file of prompts."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindtrain.data.fields import QUESTION, BadRecord, Dropped
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.record_files import names_known_fields, numbered_records, place
from mindtrain.data.source import Record
from mindtrain.errors import InputError, MissingInput
from mindtrain.text_files import open_text

_FILE_NAME = re.compile(r"\S*\.(txt|jsonl?|ndjson|csv|tsv|parquet|xls[xm]?)(\.gz)?", re.IGNORECASE)
_PICTURE_NAME = re.compile(r"\S*\.(png|jpe?g|webp|bmp|gif|tiff?)", re.IGNORECASE)
_TEXT_FILE_NAME = re.compile(r".*\.txt(\.gz)?", re.IGNORECASE)
_LONGEST_PATH = 1000

Encoded = Iterator[tuple[dict[str, Any], list[int]]]
"""For each prompt in a record, the fields that are copied to the output, and its token ids."""


@dataclass(frozen=True)
class Prompt:
    origin: str
    shown: dict[str, Any]
    """The fields of the prompt that are copied to the output, beside the answer."""
    input_ids: list[int]

    @property
    def question(self) -> str:
        return self.shown.get("prompt") or self.shown["messages"][-1]["content"]


def _is_file(entry: str) -> bool:
    try:
        return len(entry) < _LONGEST_PATH and Path(entry).expanduser().is_file()
    except (OSError, RuntimeError, ValueError):
        return False


def prompt_records(key: str, entries: list[str], options: FileOptions) -> Iterator[tuple[str, Record, Path]]:
    """Yield each prompt's origin, its record, and the folder that its paths start from.

    A picture goes with the next prompt that is typed out; pictures at the very end go with the last.
    """
    pictures = [entry for entry in entries if _is_picture(entry)]
    typed = [index for index, entry in enumerate(entries) if entry not in pictures and not _is_file(entry)]
    if pictures and not typed:
        raise InputError(f"{key}: '{pictures[0]}' needs a question beside it.")
    for index, entry in enumerate(entries):
        if index in typed:
            if _FILE_NAME.fullmatch(entry):
                raise MissingInput(f"{key}: there is no file '{entry}'.")
            if os.sep in entry and os.path.isdir(os.path.expanduser(entry)):
                raise InputError(f"{key}: '{entry}' is a folder. Name the files in it.")
            start = max((earlier + 1 for earlier in typed if earlier < index), default=0)
            own = [name for name in entries[start : None if index == typed[-1] else index] if name in pictures]
            yield f"{key}, prompt {typed.index(index) + 1}", {"text": entry, "images": own}, Path()
        elif entry not in pictures:
            path = Path(entry).expanduser()
            yield from ((origin, record, path.parent) for origin, record in _records_in(path, options))


def _is_picture(entry: str) -> bool:
    return bool(_PICTURE_NAME.fullmatch(Path(entry).name.replace(" ", "_") if _is_file(entry) else entry))


def _records_in(path: Path, options: FileOptions) -> Iterator[tuple[str, Record]]:
    options = replace(options, wanted=(*QUESTION, "text"))
    if not _TEXT_FILE_NAME.fullmatch(path.name) or names_known_fields(path, options):
        for number, (line, record) in enumerate(numbered_records(path, options), 1):
            yield place(path, line, number), record
        return
    with open_text(path, options) as file:
        for number, text in enumerate(iter(lambda: file.readline(-1), ""), 1):
            if text.strip():
                yield f"{path}, line {number}", {"text": text.removesuffix("\n")}


def read_prompts(
    key: str,
    entries: list[str],
    options: FileOptions,
    encode: Callable[[Record, Path], Encoded],
    vocab_size: int,
    most_records: int | None = None,
) -> tuple[list[Prompt], int]:
    """Return the tokenised prompts, and a count of the records after the first `most_records`."""
    prompts, records = [], prompt_records(key, entries, options)
    for origin, record, folder in itertools.islice(records, most_records):
        try:
            for shown, ids in encode(record, folder):
                if not ids:
                    raise BadRecord("it has no tokens")
                if max(ids) >= vocab_size:
                    raise BadRecord(f"it holds the token {max(ids)}, outside the model's vocab_size of {vocab_size}")
                prompts.append(Prompt(origin, shown, ids))
        except Dropped as reason:
            raise InputError(f"{origin}: it cannot be asked as it is written, because {reason}.") from None
        except BadRecord as problem:
            raise InputError(f"{origin}: {problem}.") from None
    if not prompts:
        raise InputError(f"{key}: {', '.join(entries)} holds no prompt.")
    return prompts, sum(1 for _ in records)
