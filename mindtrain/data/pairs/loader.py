"""Loading preference pairs through whichever loader the recipe names, and tokenising them if they are text."""

import re
from pathlib import Path
from typing import Any

from mindtrain import registry
from mindtrain.config.schema import Component
from mindtrain.data.files.record_files import json_records
from mindtrain.data.hugging_face import HFDataLoader
from mindtrain.data.instructions import AlpacaInstructDataHandler
from mindtrain.data.mindrecord import MindDataset
from mindtrain.data.pair_columns import is_tokenised
from mindtrain.data.pairs.records import FACTS_FILE, FORMAT, VERSION
from mindtrain.data.preparing import prepared, with_all_cores
from mindtrain.data.source import DataSource, Loader, Records, each_record
from mindtrain.data.stored_length import require_stored_length
from mindtrain.data.templates.choosing import TemplateName
from mindtrain.errors import InputError, MissingInput
from mindtrain.splits import files_for

DEFAULT_SEQ_LENGTH = 1024
_TEXT_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet|xlsx)(\.gz)?", re.IGNORECASE)


def _pairs_written(path: Path) -> int:
    """Return the number of pairs that a prepared `pairs.json` records, or 0 for a user's own file of that name."""
    facts = next(json_records(path), {})
    if facts.get("format") != FORMAT:
        return 0
    if facts.get("version") != VERSION:
        raise InputError(
            f"{path} is in pairs format {facts.get('version')}, and this release reads {VERSION}. Upgrade mindtrain."
        )
    return facts.get("pairs", 0)


class PairLoader(Loader):
    """Wraps the recipe's loader.

    Text gets the chat template, or MindRLHF's wording for its models, unless a handler is named. `MindDataset` may be
    pointed at files of text.
    """

    def __init__(self, source: DataSource) -> None:
        self.source, key = source, f"{source.key}.data_loader"
        self.inner = registry.build("loader", source.section.data_loader, key, source=source)
        self.shuffle, self.seq_length = self.inner.shuffle, self.inner.seq_length or source.seq_length
        handlers = getattr(self.inner, "handlers", [])
        self.packs = any(getattr(handler, "packs", False) for handler in handlers)
        if self.packs and not source.pair_use:
            raise InputError(f"{key}.handler: MindRLHF's pairs cannot be packed. Take PackingHandler out.")
        named = [handler for handler in handlers if isinstance(handler, AlpacaInstructDataHandler)]
        self._names_handler = bool(named)
        self._handler = named[0] if named else self._own_handler("chat" if source.pair_use else "reward")
        if not self.packs:
            self._handler.seq_length = self.seq_length or DEFAULT_SEQ_LENGTH
        self._written: dict[Path, int] = {}

    def _own_handler(self, template: TemplateName) -> AlpacaInstructDataHandler:
        return AlpacaInstructDataHandler(with_all_cores(self.source), self.source.key, template=template)

    def load(self) -> Records:
        loader, key = self.inner, f"{self.source.key}.data_loader"
        if isinstance(loader, MindDataset):
            if not (files := self._text_files()):
                return self._whole(loader.load())
            keys = {"path": "json", "data_files": list(map(str, files)), "num_samples": loader.num_samples}
            component = Component(type=HFDataLoader.__name__, **keys, **loader.text_keys)
            loader = registry.build("loader", component, key, source=self.source)
        if self._names_handler or self.packs:
            return loader.load()
        records = loader.load()
        first = next(each_record(records, f"Reading {self.source.key}"), None)
        if first is None or is_tokenised(first):
            return records
        return prepared(records, [self._handler], self.source)

    def _whole(self, records: Records) -> Records:
        require_stored_length(self.source, self.inner, records, "chosen_input_ids", (0,))
        if any(self._written.values()) and self.source.pair_use == "taught":
            raise InputError(
                f"{self.inner.key}: `prepare pairs` worded these for a reward model, with no end to an answer. "
                "Name the file of text that they were made from."
            )
        if any(self._written.values()) and self.source.pair_use:
            self._handler = self._own_handler("reward")  # The checkpoint must remember the wording that they have.
        if len(self._written) == 1:
            ((folder, written),) = self._written.items()
            if len(records) < min(written, self.inner.num_samples or written):
                raise InputError(
                    f"{self.inner.key}: {folder} was prepared with {written} pairs, but its files hold {len(records)}. "
                    "Copy the folder whole, or prepare it again."
                )
        return records

    def _text_files(self) -> list[Path]:
        paths = [Path(name).expanduser() for name in self.inner.paths if name]
        under = {path: sorted(path.rglob("*")) if path.is_dir() else [path] for path in paths}
        files = [file for found in under.values() for file in found]
        self._written = {file.parent: _pairs_written(file) for file in files if file.name == FACTS_FILE}
        if any("mindrecord" in file.name for file in files):
            return []
        texts = {
            path: [file for file in found if _TEXT_FILE.fullmatch(file.name) and file.is_file()]
            for path, found in under.items()
        }
        if any(texts.values()) and (empty := next((path for path in paths if not texts[path]), None)):
            raise MissingInput(f"{self.inner.key}: there is no file of pairs at '{empty}'.")
        return [
            file
            for path in paths
            for file in (files_for(self.inner.key, path, texts[path]) if path.is_dir() else texts[path])
        ]

    def tokenizer(self) -> Any | None:
        """Return the tokenizer even if the rows are already tokenised, so that checkpoints and exports save it."""
        is_our_wording = bool(self.source.summary.forms or self._written)
        try:
            return self._handler.tokenizer if is_our_wording else self._handler.bare_tokenizer
        except MissingInput:
            return None
