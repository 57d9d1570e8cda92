"""Rows for next-token prediction."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
import xxhash

from mindtrain import registry
from mindtrain.data.digests import Digest, digest_of_records, digest_of_values
from mindtrain.data.documents import boundary_switches, find_boundaries
from mindtrain.data.preview import show_sample
from mindtrain.data.samples import Sample, SampleReader
from mindtrain.data.source import DataSource, Loader, Record, Records, each_record
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED, Batch, RowShape

logger = logging.getLogger(__name__)

FILLER = -1
"""In place of a row's index: an empty row that fills a short batch."""
_DEFAULT_SEQ_LENGTH = 4096
_ASSUMED_DOCUMENTS = 128
_DOCUMENTS_A_FUSED_ROW = 1000
_ROWS_FINGERPRINTED = 64
_ROWS_SURVEYED = 4096


def dropout_seed(seed: int, step: int, row: int) -> int:
    """A positive int32. It is odd, because 0 means no dropout."""
    return xxhash.xxh32_intdigest(f"{step} {row}".encode(), seed) >> 1 | 1


@registry.register("dataset")
class CausalLanguageModelDataset:
    """Building one reads nothing, and `shape` is what the recipe implies. After `load`, it is the data's own."""

    def __init__(self, source: DataSource) -> None:
        self.source = source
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
        self.shape = RowShape(length, min(length, _ASSUMED_DOCUMENTS) if self.loader.packs or resets else 1)

    def load(self) -> None:
        source = self.source
        self._records = records = self.loader.load()
        if not len(records):
            raise InputError(f"{source.key}: it has no records.")
        if (self.loader.vocab_size or 0) > source.vocab_size:
            raise InputError(
                f"model.model_config.vocab_size: it is {source.vocab_size}, "
                f"but the tokenizer of {source.key} has {self.loader.vocab_size} tokens."
            )
        self._fingerprint: str | None = None
        self._reader = SampleReader.of(records, source)
        self._boundaries = find_boundaries(source, self.loader)
        length = self._asked_length or self._stored_length(records)
        self._is_uniform = self.loader.is_running_text or (self.loader.same_length and set(records[0]) == {"input_ids"})
        most = self._survey_a_spread(length) if self._is_uniform else self._survey_all(length)
        self.shape = RowShape(length, most + 1 if most > 1 else 1)

    def _read(self, index: int, record: Record | None = None) -> Sample:
        sample = self._reader.read(self._records[index] if record is None else record, index)
        return self._boundaries.apply(sample) if self._boundaries else sample

    def _survey_all(self, length: int) -> int:
        """Count what each row holds, and return the most samples in any."""
        key, total = self.source.key, len(self._records)
        self._digest, counts = Digest(), np.zeros((total, 4), np.int32)
        for index, record in enumerate(each_record(self._records, f"Checking {key}")):
            sample = self._read(index, record)
            counts[index] = _count(sample, length)
            self._digest.add(*sample.cut(0, length))
        targets, tokens, documents, lost = counts.T
        self._kept: np.ndarray | range = np.flatnonzero(targets)
        self._targets: np.ndarray | None = targets
        self._tokens = tokens
        if not len(self._kept):
            raise InputError(f"{key}: no row has a token to learn from within seq_length {length}.")
        if dropped := total - len(self._kept):
            logger.warning(f"{key}: dropped {dropped} of {total} rows, which have no target.")
        if cut := np.count_nonzero(lost[self._kept]):
            logger.warning(f"{key}: cut {cut} of {total} rows short at seq_length {length}.")
        return int(documents.max())

    def _survey_a_spread(self, length: int) -> int:
        """A pretraining corpus is too large to walk. Return the most documents to leave room for in a row."""
        key, total = self.source.key, len(self._records)
        self._width, self._kept, self._has_merged = np.size(self._records[0]["input_ids"]), range(total), False
        indices = _spread(total, _ROWS_SURVEYED if self._boundaries else _ROWS_FINGERPRINTED)
        targets, tokens, documents, lost = np.array([_count(self._whole_row(index), length) for index in indices]).T
        if not targets.any():
            raise InputError(f"{key}: no row has a token to learn from within seq_length {length}.")
        if lost.any():
            logger.warning(f"{key}: cut {total} of {total} rows short at seq_length {length}.")
        elif tokens[0] < length:
            logger.warning(f"{key}: its rows have {self._width} tokens, so they are padded to seq_length {length}.")
        varies = "loss_mask" in self._records[0] or (self._boundaries and self._boundaries.masks_loss)
        self._targets = None if varies else np.broadcast_to(targets[0], total)
        self._tokens = np.broadcast_to(tokens[0], total)
        # The feed and the log both ask about each step, the feed some steps ahead.
        self._targets_in = functools.lru_cache(64)(lambda rows: sum(self.sample(row).target_count for row in rows))
        most = int(documents.max())
        if not (self._boundaries and self._boundaries.resets):
            return most
        if most == 1:
            logger.warning(f"{key}.eod_id: none of {len(indices)} rows has {self._boundaries.eod_id} inside it.")
        room = min(max(2 * most, _ASSUMED_DOCUMENTS - 1), _DOCUMENTS_A_FUSED_ROW, length)
        return most if len(indices) == total else max(most, room)

    def _whole_row(self, index: int) -> Sample:
        record = self._records[index]
        if np.size(record["input_ids"]) != self._width:
            raise InputError(f"{self.source.key}, record {index + 1}: it is not as long as the first record.")
        return self._read(index, record)

    def _stored_length(self, records: Records) -> int:
        if not self.loader.same_length:
            raise InputError(f"model.model_config.seq_length: {self.source.key} does not say how long a row is.")
        is_shifted = self._reader.labels_are_shifted or "targets" in records[0]
        return np.size(records[0]["input_ids"]) - (not is_shifted)

    def __len__(self) -> int:
        return len(self._kept)

    def sample(self, row: int) -> Sample:
        index = int(self._kept[row])
        if not self._is_uniform:
            return self._read(index).cut(0, self.shape.seq_length)
        sample = self._whole_row(index).cut(0, self.shape.seq_length)
        starts, room = np.flatnonzero(sample.positions == 0), max(1, self.shape.max_documents - 1)
        if len(starts) <= room:
            return sample
        if not self._has_merged:
            self._has_merged = True
            logger.warning(
                f"{self.source.key}, record {index + 1}: it has {len(starts)} documents, and the step was compiled "
                f"for {room}. In such a row, the last documents are taken as one."
            )
        last = starts[room - 1]
        return sample._replace(positions=np.append(sample.positions[:last], np.arange(len(sample.positions) - last)))

    def fingerprint(self) -> str:
        """Return a hash of every token, target and boundary, and of whether the rows are shuffled."""
        if self._fingerprint is None:
            rows = (len(self), self.shape.seq_length, self.loader.shuffle)
            self._fingerprint = digest_of_values(*rows, *self._contents())
        return self._fingerprint

    def _contents(self) -> list[object]:
        if not self._is_uniform:
            return [str(self._digest)]
        return [digest_of_records(self._records), self._boundaries and astuple(self._boundaries)]

    def sampled_fingerprint(self) -> str:
        """Return what checkpoints of format 1 record: a hash of the rows' sizes, and of a spread of their tokens."""
        digest = xxhash.xxh3_64(repr((len(self), self.shape.seq_length, self.loader.shuffle)).encode())
        if not self._is_uniform and self._targets is not None:
            digest.update(np.concatenate([self._targets[self._kept], self._tokens[self._kept]]).astype("<i4").data)
        for row in _spread(len(self), _ROWS_FINGERPRINTED):
            digest.update(np.concatenate(self.sample(row)).astype("<i4").data)
        return digest.hexdigest()

    def show(self, row: int) -> str:
        return show_sample(self.sample(row), self.loader.tokenizer())

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        """Return how many targets, and how many tokens, these rows hold."""
        indices = np.asarray(rows, int) if isinstance(self._kept, range) else self._kept[rows]
        tokens = int(self._tokens[indices].sum())
        if self._targets is not None:
            return int(self._targets[indices].sum()), tokens
        return self._targets_in(tuple(indices.tolist())), tokens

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


def _spread(total: int, most: int) -> list[int]:
    return list(range(total)) if total <= most else np.linspace(0, total - 1, most).astype(int).tolist()


def _count(sample: Sample, seq_length: int) -> tuple[int, int, int, int]:
    """Return the targets, tokens and samples in a row, and the targets lost by cutting it."""
    row = sample.cut(0, seq_length)
    documents = int(np.count_nonzero(row.positions == 0))
    return row.target_count, len(row.input_ids), documents, sample.target_count - row.target_count
