"""A prepared corpus, which is MindRecord files of one `input_ids` column, the tokenizer, and `corpus.json`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from mindtrain.config.schema import Count, Index, Section, parse
from mindtrain.data.corpus.reading import Piece
from mindtrain.data.corpus.tokenising import RowMaker
from mindtrain.data.mindrecord_writing import new_folder, write_mindrecords
from mindtrain.errors import InputError

VERSION = 1
DESCRIPTION_FILE = "corpus.json"
TOKENIZER_FOLDER = "tokenizer"
_FORMAT = "mindtrain-corpus"
_SCHEMA = {"input_ids": {"type": "int32", "shape": [-1]}}


class Description(Section):
    """The contents of `corpus.json`.

    A later release may add keys to a version, but never changes the meaning of one.
    """

    model_config = ConfigDict(extra="ignore")

    format: str = _FORMAT
    version: Count = VERSION
    seq_length: Count
    eod_id: Index
    vocab_size: Count
    rows: Count
    documents: Count
    files: list[str]
    most_documents: Count | None = None
    """The most documents in any row. If it is absent, the rows are read to find it."""


def write_corpus(target: Path, pieces: Iterable[Piece], maker: RowMaker, workers: int) -> None:
    with new_folder(target) as draft:
        maker.tokenizer.save_pretrained(draft / TOKENIZER_FOLDER)
        rows = ({"input_ids": row} for row in maker.rows(pieces, workers, processes=True))
        count = write_mindrecords(draft, "corpus", _SCHEMA, rows)
        description = Description(
            seq_length=maker.width - 1,
            eod_id=maker.eod_id,
            vocab_size=len(maker.tokenizer),
            rows=count,
            documents=maker.documents,
            files=sorted(file.name for file in draft.glob("*.mindrecord")),
            most_documents=maker.most_documents,
        )
        (draft / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2) + "\n")


def read_description(folder: Path) -> Description | None:
    """Return None for a folder that some other tool wrote."""
    if not (path := folder / DESCRIPTION_FILE).is_file():
        return None
    try:
        with path.open("rb") as file:
            start = file.read(2**20)  # A user's raw corpus may have this name, and be of any size.
        if _FORMAT.encode() not in start[:256]:
            return None
        values: Any = json.loads(start)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    if isinstance(values, dict) and isinstance(version := values.get("version"), int) and version > VERSION:
        raise InputError(f"{path} has format version {version}, and this release reads {VERSION}. Upgrade mindtrain.")
    return parse(Description, values, str(path))
