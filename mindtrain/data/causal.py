"""Rows for next-token prediction."""

from collections.abc import Sequence

import numpy as np
import xxhash

from mindtrain import registry
from mindtrain.data.digests import digest_of_values
from mindtrain.data.documents import boundary_switches
from mindtrain.data.preview import show_sample
from mindtrain.data.row_sets import CorpusRows, RowSet, SampleRows, spread
from mindtrain.data.samples import Sample, SampleReader
from mindtrain.data.source import DataSource, Loader, Records
from mindtrain.data.stored_length import require_stored_length
from mindtrain.data.text_for_tokens import with_loader_for_text
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED, Batch, RowShape

FILLER = -1
"""In place of a row's index: an empty row that fills a short batch."""
_DEFAULT_SEQ_LENGTH = 4096
ASSUMED_DOCUMENTS = 128
_ROWS_FINGERPRINTED = 64


def dropout_seed(seed: int, step: int, row: int) -> int:
    """A positive int32. It is odd, because 0 means no dropout."""
    return xxhash.xxh32_intdigest(f"{step} {row}".encode(), seed) >> 1 | 1


@registry.register("dataset")
class CausalLanguageModelDataset:
    """Building one reads nothing, and `shape` is what the recipe implies. After `load`, it is the data's own."""

    columns: tuple[str, ...] = Batch._fields

    def __init__(self, source: DataSource) -> None:
        self.source = source = with_loader_for_text(source)
        self.loader: Loader = registry.build(
            "loader", source.section.data_loader, f"{source.key}.data_loader", source=source
        )
        if self.loader.seq_length and source.seq_length and self.loader.seq_length != source.seq_length:
            raise InputError(
                f"model.model_config.seq_length: it is {source.seq_length}, "
                f"but {source.key} makes rows of {self.loader.seq_length}."
            )
        if 0 < source.vocab_size <= (source.section.pad_token_id or 0):
            raise InputError(f"{source.key}.pad_token_id: it is outside the model's vocab_size of {source.vocab_size}.")
        self._asked_length = self.loader.seq_length or source.seq_length
        length = self._asked_length or _DEFAULT_SEQ_LENGTH
        resets, _ = boundary_switches(source, self.loader)
        self.shape = RowShape(length, min(length, ASSUMED_DOCUMENTS) if self.loader.packs or resets else 1)

    def load(self) -> None:
        source = self.source
        records = self.loader.load()
        summary, most_dropped = source.summary, source.section.max_dropped_share
        if not len(records):
            summary.require_few_dropped(source.key, most_dropped)
            raise InputError(f"{source.key}: it has no records.")
        if (self.loader.vocab_size or 0) > source.vocab_size:
            raise InputError(
                f"model.model_config.vocab_size: it is {source.vocab_size}, "
                f"but the tokenizer of {source.key} has {self.loader.vocab_size} tokens."
            )
        self._fingerprint: str | None = None
        reader = SampleReader.of(records, source)
        require_stored_length(source, self.loader, records, "input_ids", self._extra_tokens(records, reader))
        length = self._asked_length or self._stored_length(records, reader)
        are_alike = self.loader.same_length and (self.loader.wrote_separators or not source.lengths_vary)
        is_corpus = self.loader.is_running_text or (are_alike and set(records[0]) == {"input_ids"})
        self.rows: RowSet = (CorpusRows if is_corpus else SampleRows)(records, reader, self.loader, length)
        most = self.rows.most_documents
        self.shape = RowShape(length, most + 1 if most > 1 else 1)
        summary.records = summary.records or len(records)
        summary.rows, summary.seq_length = len(self.rows), length
        summary.targets, summary.tokens = self.rows.totals()
        summary.require_few_dropped(source.key, most_dropped)
        summary.log(source.key)

    def _stored_length(self, records: Records, reader: SampleReader) -> int:
        if not self.loader.same_length or self.source.lengths_vary:
            raise InputError(f"model.model_config.seq_length: {self.source.key} does not say how long a row is.")
        return np.size(records[0]["input_ids"]) - self._extra_tokens(records, reader)[0]

    def _extra_tokens(self, records: Records, reader: SampleReader) -> tuple[int, ...]:
        """Return by how many tokens a stored row may exceed its `seq_length`. Other tools often leave the last out."""
        if reader.labels_are_shifted or "targets" in records[0]:
            return (0,)
        return (1,) if self.loader.wrote_separators else (1, 0)

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, row: int) -> Sample:
        return self.rows.sample(row)

    def fingerprint(self) -> str:
        """Return a hash of every token, target and boundary, and of whether the rows are shuffled."""
        if self._fingerprint is None:
            rows = (len(self), self.shape.seq_length, self.loader.shuffle)
            self._fingerprint = digest_of_values(*rows, *self._contents())
        return self._fingerprint

    def _contents(self) -> list[object]:
        return [self.rows.digest()]

    def sampled_fingerprint(self) -> str:
        """Return what checkpoints of format 1 record: a hash of the rows' sizes, and of a spread of their tokens."""
        digest = xxhash.xxh3_64(repr((len(self), self.shape.seq_length, self.loader.shuffle)).encode())
        if isinstance(self.rows, SampleRows):
            digest.update(np.concatenate([self.rows.targets, self.rows.tokens]).astype("<i4").data)
        for row in spread(len(self), _ROWS_FINGERPRINTED):
            digest.update(np.concatenate(self.sample(row)).astype("<i4").data)
        return digest.hexdigest()

    def show(self, row: int) -> str:
        return show_sample(self.sample(row), self.loader.tokenizer())

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        """Return how many targets, and how many tokens, these rows hold."""
        return self.rows.count(rows)

    def batch(self, rows: Sequence[int], step_rows: np.ndarray, step: int | None = None) -> Batch:
        """Return `rows`, weighted as part of a step over `step_rows`. Only a training `step` has dropout."""
        shape = (len(rows), self.shape.seq_length)
        input_ids = np.full(shape, self.source.section.pad_token_id or 0, np.int32)
        labels = np.full(shape, IGNORED, np.int32)
        positions = np.tile(np.arange(shape[1], dtype=np.int32), (len(rows), 1))
        lengths = np.zeros((len(rows), 1), np.int32)
        seeds = np.zeros((len(rows), 1), np.int32)
        for slot, row in enumerate(rows):
            if row != FILLER:
                sample = self.sample(row)
                lengths[slot] = length = len(sample.input_ids)
                input_ids[slot, :length], labels[slot, :length], positions[slot, :length] = sample
                if step is not None:
                    seeds[slot] = dropout_seed(self.source.seed, step, row)
                if self.shape.max_documents > 1:
                    positions[slot, length:] -= length
        targets = self.count(step_rows)[0] if len(step_rows) else 0
        real = (lengths > 0).astype(np.float32)
        return Batch(
            input_ids, labels, positions, lengths, real / max(targets, 1), real / max(len(step_rows), 1), seeds
        )
