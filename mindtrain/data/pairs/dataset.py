"""`RewardModelDataset`. Pairs are read, and text is tokenised, as each batch needs them."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mindtrain import registry
from mindtrain.data.causal import FILLER, dropout_seed
from mindtrain.data.digests import Digest, digest_of_values
from mindtrain.data.fields import BadRecord
from mindtrain.data.file_records import FileRecords
from mindtrain.data.mindrecord import MindDataset
from mindtrain.data.pairs.records import (
    CHAT_TEMPLATE,
    DEFAULT_PAD_ID,
    FACTS_FILE,
    FORMAT,
    SIDES,
    VERSION,
    Pair,
    is_tokenised,
    pair_from_columns,
    pair_from_text,
)
from mindtrain.data.preview import show_sample
from mindtrain.data.record_files import json_records
from mindtrain.data.samples import Sample, shift
from mindtrain.data.source import DataSource, Loader, Record, Records, each_record
from mindtrain.data.tokenizers import tokenizer_from
from mindtrain.errors import InputError, MissingInput
from mindtrain.rows import IGNORED, PairBatch, RowShape
from mindtrain.splits import files_for

logger = logging.getLogger(__name__)

_DEFAULT_SEQ_LENGTH = 1024
_PAIRS_FINGERPRINTED = 64
_TEXT_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet)(\.gz)?", re.IGNORECASE)


def _pairs_written(path: Path) -> int:
    """Return how many pairs a prepared folder's facts promise. A user's own file of that name promises none."""
    facts = next(json_records(path), {})
    if facts.get("format") != FORMAT:
        return 0
    if facts.get("version") != VERSION:
        raise InputError(
            f"{path} is in pairs format {facts.get('version')}, and this release reads {VERSION}. Upgrade mindtrain."
        )
    return facts.get("pairs", 0)


class _PairLoader(Loader):
    """The recipe's loader, with the tokenizer that text needs. `MindDataset` may also be pointed at text files."""

    def __init__(self, source: DataSource) -> None:
        self.inner = registry.build("loader", source.section.data_loader, f"{source.key}.data_loader", source=source)
        self.shuffle, self.reads_text = self.inner.shuffle, False
        self._written: dict[Path, int] = {}
        self.has_our_wording = False
        self._tokenizer = tokenizer_from(None, f"{source.key}.tokenizer", source)

    def load(self) -> Records:
        files = self._text_files() if isinstance(self.inner, MindDataset) else []
        records = FileRecords(files) if files else self.inner.load()
        if len(self._written) == 1 and not files:
            ((folder, written),) = self._written.items()
            if len(records) < min(written, self.inner.num_samples or written):
                raise InputError(
                    f"{self.inner.key}: {folder} was prepared with {written} pairs, but its files hold {len(records)}. "
                    "Copy the folder whole, or prepare it again."
                )
        self.reads_text = len(records) > 0 and not is_tokenised(records[0])
        self.has_our_wording = self.reads_text or bool(self._written)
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

    @functools.cached_property
    def loaded_tokenizer(self) -> Any:
        return self._tokenizer.load()

    def tokenizer(self) -> Any | None:
        """Also where the rows are stored tokenised, so that checkpoints and exports carry it."""
        try:
            tokenizer = self.loaded_tokenizer
        except MissingInput:
            return None
        if self.has_our_wording:
            tokenizer.chat_template = CHAT_TEMPLATE
        return tokenizer


@registry.register("dataset")
class RewardModelDataset:
    def __init__(self, source: DataSource) -> None:
        self.source, self.loader = source, _PairLoader(source)
        self.pad_id = DEFAULT_PAD_ID if source.section.pad_token_id is None else source.section.pad_token_id
        if 0 < source.vocab_size <= self.pad_id:
            raise InputError(f"{source.key}.pad_token_id: it is outside the model's vocab_size of {source.vocab_size}.")
        self.shape = RowShape(source.seq_length or _DEFAULT_SEQ_LENGTH, paired=True)

    def load(self) -> None:
        self._records = records = self.loader.load()
        key, total = self.source.key, min(len(records), getattr(self.loader.inner, "num_samples", None) or 2**63)
        if not total:
            raise InputError(f"{key}: it has no records.")
        if not (self.source.seq_length or self.loader.reads_text):
            self.shape = RowShape(np.size(records[0]["chosen_input_ids"]), paired=True)
        digest, counts = Digest(), np.zeros((total, 3), np.int32)
        for index, record in zip(range(total), each_record(records, f"Checking {key}")):
            pair = self._read(record, index)
            counts[index] = pair.compared.any(), pair.lengths.sum(), pair.was_cut
            digest.add(pair.input_ids, pair.lengths, pair.compared)
        differs, tokens, was_cut = counts.T
        self._fingerprint = digest_of_values(self.loader.shuffle, str(digest))
        self._kept, length = np.flatnonzero(differs), self.shape.seq_length
        self._tokens = tokens[self._kept]
        if not len(self._kept):
            raise InputError(f"{key}: in none of its {total} pairs do the answers differ within seq_length {length}.")
        if dropped := total - len(self._kept):
            logger.warning(
                f"{key}: dropped {dropped} of {total} pairs, which are identical within seq_length {length}."
            )
        if cut := np.count_nonzero(was_cut[self._kept]):
            logger.warning(f"{key}: cut {cut} of {total} pairs short at seq_length {length}.")

    def _read(self, record: Record, index: int) -> Pair:
        length, vocab_size = self.shape.seq_length, self.source.vocab_size
        try:
            if self.loader.reads_text:
                pair = pair_from_text(record, self.loader.loaded_tokenizer, length, self.pad_id)
            else:
                pair = pair_from_columns(record, length, self.pad_id)
            if len(outside := pair.input_ids[(pair.input_ids < 0) | (pair.input_ids >= vocab_size)]):
                raise BadRecord(f"it holds the token {outside[0]}, outside the model's vocab_size of {vocab_size}")
        except BadRecord as problem:
            origin = getattr(self._records, "origin", lambda index: f"{self.source.key}, record {index + 1}")
            raise InputError(f"{origin(index)}: {problem}.") from None
        return pair

    def __len__(self) -> int:
        return len(self._kept)

    def pair(self, row: int) -> Pair:
        index = int(self._kept[row])
        return self._read(self._records[index], index)

    def fingerprint(self) -> str:
        """Return a hash of every token, length and compared span, and of whether the pairs are shuffled."""
        return self._fingerprint

    def sampled_fingerprint(self) -> str:
        """Return what checkpoints of format 1 record: a hash of the pairs' sizes, and of a spread of their tokens."""
        digest = xxhash.xxh3_64(repr((self.shape.seq_length, self.loader.shuffle)).encode())
        digest.update(self._tokens.astype("<i4").data)
        for row in np.unique(np.linspace(0, len(self) - 1, _PAIRS_FINGERPRINTED).astype(int)):
            digest.update(self.pair(row).input_ids.astype("<i4").data)
        return digest.hexdigest()

    def show(self, row: int) -> str:
        pair, lines = self.pair(row), []
        for side, ids, length in zip(SIDES, pair.input_ids, pair.lengths):
            marked = Sample(ids[:length], shift(np.where(pair.compared, ids, IGNORED)[:length]), np.arange(length))
            lines.append(f"  {side + ':':<9}{show_sample(marked, self.loader.tokenizer())}")
        return "\n".join(lines)

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        """Return how many pairs, and how many tokens, these rows hold."""
        return len(rows), int(self._tokens[rows].sum())

    def batch(self, rows: Sequence[int], step_rows: np.ndarray, step: int | None = None) -> PairBatch:
        """Return `rows`, weighted as part of a step over `step_rows`. Only a training `step` has dropout."""
        shape = (len(rows), 2, self.shape.seq_length)
        input_ids, token_weights = np.full(shape, self.pad_id, np.int32), np.zeros(shape, np.float32)
        lengths, seeds = np.ones((len(rows), 2, 1), np.int32), np.zeros((len(rows), 2, 1), np.int32)
        pair_weights = np.zeros((len(rows), 2, 1), np.float32)
        for slot, row in enumerate(rows):
            if row != FILLER:
                pair = self.pair(row)
                input_ids[slot], lengths[slot, :, 0] = pair.input_ids, pair.lengths
                pair_weights[slot] = 1 / len(step_rows)
                token_weights[slot] = pair.compared / (pair.compared.sum() * len(step_rows))
                if step is not None:
                    # One mask for both answers, so that dropout adds no noise of its own to their margin.
                    seeds[slot] = dropout_seed(self.source.seed, step, row)
        places = np.arange(shape[2], dtype=np.int32)
        columns = (input_ids, np.where(places < lengths, places, -places), lengths, token_weights, pair_weights, seeds)
        return PairBatch(*(column.reshape(2 * len(rows), -1) for column in columns))
