"""Which rows a dataset's records make, and what each holds. Samples are all read once; a corpus is too large to be."""

import array
import functools
import logging
from dataclasses import astuple

import numpy as np

from mindtrain.data.digests import Digest, digest_of_records, digest_of_values
from mindtrain.data.documents import find_boundaries
from mindtrain.data.samples import Sample, SampleReader
from mindtrain.data.separators import separators_in
from mindtrain.data.source import DataSource, Loader, Records, each_record
from mindtrain.errors import InputError

logger = logging.getLogger(__name__)

_RECORDS_TRIED = 64


def spread(total: int, most: int) -> list[int]:
    return list(range(total)) if total <= most else np.linspace(0, total - 1, most).astype(int).tolist()


class RowSet:
    most_documents: int
    """In any row."""

    def __init__(self, records: Records, reader: SampleReader, loader: Loader, seq_length: int) -> None:
        self.source: DataSource = reader.source
        self.records, self.reader, self.loader, self.seq_length = records, reader, loader, seq_length
        self.boundaries = find_boundaries(self.source, loader)

    def __len__(self) -> int:
        raise NotImplementedError

    def place(self, row: int) -> tuple[int, int]:
        """Return the record that a row comes from, and the token of it at which the row starts."""
        raise NotImplementedError

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        """Return how many targets, and how many tokens, these rows hold."""
        raise NotImplementedError

    def digest(self) -> str:
        raise NotImplementedError

    def sample(self, row: int) -> Sample:
        index, start = self.place(row)
        return self._whole(index).cut(start, start + self.seq_length)

    def _whole(self, index: int) -> Sample:
        return self._bounded(self.reader.read(self.records[index], index))

    def _bounded(self, sample: Sample) -> Sample:
        return self.boundaries.apply(sample) if self.boundaries else sample

    def _row_starts(self, sample: Sample) -> range:
        """Running text goes on into further rows. Its last token is only a target, and so starts none."""
        return range(0, max(len(sample.input_ids) - 1, 1), self.seq_length)

    def _nothing_to_learn(self) -> InputError:
        return InputError(f"{self.source.key}: no row has a token to learn from within seq_length {self.seq_length}.")

    def _require_separators(self, are_present: bool) -> None:
        if self.boundaries and not are_present and not self.loader.wrote_separators:
            raise InputError(
                f"{self.source.key}.eod_id: no record holds the token {self.boundaries.eod_id}. Give the id that "
                "ends each document in this data; or, if it has none, turn off eod_reset and eod_mask_loss."
            )


class SampleRows(RowSet):
    """Records of any length, each read once to count what it holds."""

    def __init__(self, records: Records, reader: SampleReader, loader: Loader, seq_length: int) -> None:
        super().__init__(records, reader, loader, seq_length)
        key, total = self.source.key, len(records)
        self._digest, self.most_documents = Digest(), 1
        dropped = cut = 0
        has_separators, found = False, array.array("q")
        for index, record in enumerate(each_record(records, f"Checking {key}")):
            sample, kept = self._bounded(reader.read(record, index)), 0
            if self.boundaries and not has_separators:
                has_separators = self.boundaries.eod_id in np.append(sample.input_ids, sample.targets)
            # An answer cannot go on in another row, since it would lose its prompt.
            goes_on = loader.same_length and all(record.get(name) is None for name in ("labels", "targets"))
            for start in self._row_starts(sample) if goes_on else (0,):
                row = sample.cut(start, start + seq_length)
                if targets := row.target_count:
                    kept += targets
                    found.extend((index, start, targets, len(row.input_ids)))
                    self._digest.add(*row)
                    self.most_documents = max(self.most_documents, row.document_count)
            dropped += not kept
            cut += 0 < kept < sample.target_count
        self._indices, self._starts, self.targets, self.tokens = np.array(found).reshape(-1, 4).T
        if not len(self):
            raise self._nothing_to_learn()
        self._require_separators(has_separators)
        if dropped:
            logger.warning(f"{key}: dropped {dropped} of {total} rows, which have no target.")
        if cut:
            logger.warning(f"{key}: cut {cut} of {total} rows short at seq_length {seq_length}.")

    def __len__(self) -> int:
        return len(self._indices)

    def place(self, row: int) -> tuple[int, int]:
        return int(self._indices[row]), int(self._starts[row])

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        return int(self.targets[rows].sum()), int(self.tokens[rows].sum())

    def digest(self) -> str:
        return str(self._digest)


class CorpusRows(RowSet):
    """Running text in records of one width, so that a row is found by arithmetic."""

    def __init__(self, records: Records, reader: SampleReader, loader: Loader, seq_length: int) -> None:
        super().__init__(records, reader, loader, seq_length)
        key, first = self.source.key, reader.read(records[0], 0)
        self._width, self._starts = len(first.input_ids), self._row_starts(first)
        if not any([self._whole(index).target_count for index in spread(len(records), _RECORDS_TRIED)]):
            raise self._nothing_to_learn()
        rows = [first.cut(start, start + seq_length) for start in self._starts]
        self._tokens = np.array([len(row.input_ids) for row in rows])
        varies = "loss_mask" in records[0] or (self.boundaries and self.boundaries.masks_loss)
        self._targets = None if varies else np.array([row.target_count for row in rows])
        # The feed and the log both ask about each step, the feed some steps ahead.
        self._targets_in = functools.lru_cache(64)(lambda rows: sum(self.sample(row).target_count for row in rows))
        if self._width != seq_length + 1:
            logger.info(
                f"{key}: each record of {self._width} tokens makes {len(rows)} row(s) of seq_length {seq_length}; "
                f"{1 - self._tokens.mean() / seq_length:.1%} is padding."
            )
        self.most_documents = 1
        if self.boundaries:
            separators = separators_in(records, self.boundaries.eod_id, seq_length)
            self._require_separators(separators.are_present)
            self.most_documents = separators.most_documents if self.boundaries.resets else 1

    def __len__(self) -> int:
        return len(self.records) * len(self._starts)

    def place(self, row: int) -> tuple[int, int]:
        index, part = divmod(int(row), len(self._starts))
        return index, self._starts[part]

    def sample(self, row: int) -> Sample:
        sample = super().sample(row)
        if sample.document_count > self.most_documents:
            raise InputError(
                f"{self.source.key}, record {self.place(row)[0] + 1}: it has more documents than any row had when "
                "they were counted, so the files have changed. Start again, or prepare the corpus again."
            )
        return sample

    def _whole(self, index: int) -> Sample:
        sample = super()._whole(index)
        if len(sample.input_ids) != self._width:
            raise InputError(f"{self.source.key}, record {index + 1}: it is not as long as the first record.")
        return sample

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        parts = np.asarray(rows, int) % len(self._starts)
        tokens = int(self._tokens[parts].sum())
        if self._targets is not None:
            return int(self._targets[parts].sum()), tokens
        return self._targets_in(tuple(map(int, rows))), tokens

    def digest(self) -> str:
        return digest_of_values(digest_of_records(self.records), self.boundaries and astuple(self.boundaries))
