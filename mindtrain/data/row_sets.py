"""Mapping a dataset's records to rows, and counting the tokens and targets of each row.

`SampleRows` reads every record once to do so. `CorpusRows` uses arithmetic, because a corpus is too large to read
first.
"""

import functools
import logging
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from mindtrain.data.digests import Digest, digest_of_records, digest_of_values
from mindtrain.data.documents import find_boundaries
from mindtrain.data.sample_blocks import NO_TARGET, SampleBlock, count_between, sample_blocks
from mindtrain.data.samples import Sample, SampleReader
from mindtrain.data.separators import separators_in
from mindtrain.data.source import DataSource, Loader, Records, drop_records
from mindtrain.data.tables import bounds_of, places_within
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED

logger = logging.getLogger(__name__)

_RECORDS_TRIED = 64


def spread(total: int, most: int) -> list[int]:
    return list(range(total)) if total <= most else np.linspace(0, total - 1, most).astype(int).tolist()


class RowSet:
    most_documents: int
    """The most documents in any row."""

    def __init__(self, records: Records, reader: SampleReader, loader: Loader, seq_length: int) -> None:
        self.source: DataSource = reader.source
        self.records, self.reader, self.loader, self.seq_length = records, reader, loader, seq_length
        self.boundaries = find_boundaries(self.source, loader)

    def __len__(self) -> int:
        raise NotImplementedError

    def place(self, row: int) -> tuple[int, int]:
        """Return the index of the record that a row comes from, and the row's offset in that record."""
        raise NotImplementedError

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        """Return how many targets, and how many tokens, these rows hold."""
        raise NotImplementedError

    def digest(self) -> str:
        raise NotImplementedError

    def totals(self) -> tuple[int, int]:
        """Return `count` for all the rows.

        The number of targets is 0 if counting them would take a pass over the data.
        """
        raise NotImplementedError

    def sample(self, row: int) -> Sample:
        index, start = self.place(row)
        return self._whole(index).cut(start, start + self.seq_length)

    def _whole(self, index: int) -> Sample:
        return self._bounded(self.reader.read(self.records[index], index))

    def _bounded(self, sample: Sample) -> Sample:
        return self.boundaries.apply(sample) if self.boundaries else sample

    def _row_starts(self, sample: Sample) -> range:
        """Return the offsets at which a long record is cut into rows.

        Its last token is only a target, so no row starts there.
        """
        return range(0, max(len(sample.input_ids) - 1, 1), self.seq_length)

    def _nothing_to_learn(self) -> InputError:
        return InputError(f"{self.source.key}: no row has a token to learn from within seq_length {self.seq_length}.")

    def _require_separators(self, are_present: bool) -> None:
        if self.boundaries and not are_present and not self.loader.wrote_separators:
            raise InputError(
                f"{self.source.key}.eod_id: no record holds the token {self.boundaries.eod_id}. Give the id that "
                "ends each document in this data; or, if it has none, turn off eod_reset and eod_mask_loss."
            )


class _Counts(NamedTuple):
    rows: np.ndarray
    """For each row that has a target: its record, its offset in that record, and its numbers of targets and tokens."""
    without_targets: np.ndarray
    beyond_the_row: np.ndarray
    """These two list the records that make no row: those with no target, and those with none within `seq_length`."""
    cut: int


class SampleRows(RowSet):
    """Rows from records of any length. Every record is read once, to count its tokens and targets."""

    def __init__(self, records: Records, reader: SampleReader, loader: Loader, seq_length: int) -> None:
        super().__init__(records, reader, loader, seq_length)
        source = self.source
        self._digest, self.most_documents, self._has_separators = Digest(), 1, False
        # After packing, these records are whole rows, and the summary has already counted the original records.
        were_packed = loader.packs and source.summary.records > 0
        rows, without_targets, beyond_the_row, cut = zip(
            *map(self._count, sample_blocks(reader, f"Checking {source.key}"))
        )
        self._indices, self._starts, self.targets, self.tokens = np.concatenate(rows, axis=1)
        if not len(self):
            raise self._nothing_to_learn()
        self._require_separators(self._has_separators)
        empty = np.concatenate(without_targets)
        if not were_packed:
            drop_records(records, empty, NO_TARGET, source)
        elif len(empty):
            logger.info(f"{source.key}: left out {len(empty):,} packed row(s) that hold no target.")
        too_late = f"they have no target within model.model_config.seq_length, {seq_length}"
        drop_records(records, np.concatenate(beyond_the_row), too_late, source)
        source.summary.cut += sum(cut)

    def _count(self, block: SampleBlock) -> _Counts:
        lengths, bounds, seq_length = block.lengths, bounds_of(block.lengths), self.seq_length
        ids, targets, positions = self._bounded(block.joined)
        if self.boundaries:
            self._has_separators |= self.boundaries.eod_id in ids or self.boundaries.eod_id in targets
            if self.boundaries.resets:
                positions = np.minimum(positions, places_within(lengths))
        # A labelled record never continues in another row, because its answer would lose its prompt.
        goes_on = ~block.is_labelled & self.loader.same_length
        parts = np.where(goes_on, np.maximum(lengths - 2, 0) // seq_length + 1, 1)
        if parts.max() > 1:
            places = places_within(lengths)
            positions = np.where(places < seq_length, positions, np.minimum(positions, places % seq_length))
        owners, offsets = np.repeat(np.arange(len(lengths)), parts), places_within(parts) * seq_length
        starts = bounds[owners] + offsets
        stops = np.minimum(starts + seq_length, bounds[owners + 1])

        is_target = targets != IGNORED
        in_row, in_record = count_between(is_target, starts, stops), count_between(is_target, bounds[:-1], bounds[1:])
        kept, counts = np.add.reduceat(in_row, bounds_of(parts)[:-1]), in_row > 0
        self._digest.add_rows((ids, targets, positions), starts[counts], stops[counts])
        documents = count_between(positions == 0, starts[counts], stops[counts])
        self.most_documents = int(documents.max(initial=self.most_documents))
        return _Counts(
            np.stack([block.first + owners, offsets, in_row, stops - starts])[:, counts],
            block.first + np.flatnonzero(in_record == 0),
            block.first + np.flatnonzero((in_record > 0) & (kept == 0)),
            int(np.count_nonzero((kept > 0) & (kept < in_record))),
        )

    def __len__(self) -> int:
        return len(self._indices)

    def place(self, row: int) -> tuple[int, int]:
        return int(self._indices[row]), int(self._starts[row])

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        return int(self.targets[rows].sum()), int(self.tokens[rows].sum())

    def totals(self) -> tuple[int, int]:
        return int(self.targets.sum()), int(self.tokens.sum())

    def digest(self) -> str:
        return str(self._digest)


class CorpusRows(RowSet):
    """Rows from pretraining records that all have one length, so that each row is located by arithmetic."""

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
        # The counts are cached, because the feed asks for those of each step a few steps before the log does.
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
            raise InputError(
                f"{self.source.key}, record {index + 1}: it is not as long as the first record. "
                f"For rows of varying length, set {self.source.key}.dynamic_batch to True."
            )
        return sample

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        parts = np.asarray(rows, int) % len(self._starts)
        tokens = int(self._tokens[parts].sum())
        if self._targets is not None:
            return int(self._targets[parts].sum()), tokens
        return self._targets_in(tuple(map(int, rows))), tokens

    def totals(self) -> tuple[int, int]:
        targets = 0 if self._targets is None else int(self._targets.sum())
        return len(self.records) * targets, len(self.records) * int(self._tokens.sum())

    def digest(self) -> str:
        return digest_of_values(digest_of_records(self.records), self.boundaries and astuple(self.boundaries))
