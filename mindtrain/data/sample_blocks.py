"""Grouping tokenised records into blocks of concatenated samples, so that packing and counting work on whole arrays.

The tables that our handlers make are already in that form. Any other record is read by `SampleReader`, one at a time.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import numpy as np

from mindtrain.data import tables
from mindtrain.data.samples import COLUMNS_READ, LABEL_COLUMNS, Sample, SampleReader
from mindtrain.data.source import Records, each_record
from mindtrain.data.tables import SAMPLE_COLUMNS, Block, Ragged, Table, bounds_of, spans
from mindtrain.rows import IGNORED

NO_TARGET = "none of their tokens is a target"


class SampleBlock(NamedTuple):
    first: int
    """The index of its first record."""
    lengths: np.ndarray
    joined: Sample
    is_labelled: np.ndarray
    """For each record, whether it has `labels` or `targets` of its own."""

    def columns(self) -> Block:
        return {name: Ragged(self.lengths, values) for name, values in zip(SAMPLE_COLUMNS, self.joined)}


def count_between(flags: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(flags)
    return np.searchsorted(places, stops) - np.searchsorted(places, starts)


def holds_samples(records: Records) -> TypeGuard[Table]:
    if not isinstance(records, Table) or set(records.columns) != set(SAMPLE_COLUMNS):
        return False
    return all(
        np.array_equal(column.lengths, records.columns["targets"].lengths) for column in records.columns.values()
    )


def sample_blocks(reader: SampleReader, activity: str) -> Iterator[SampleBlock]:
    """Yield all the reader's records, validated.

    Their number and lengths are added to the summary, if it lacks them.
    """
    records, summary = reader.records, reader.source.summary
    lengths: Counter[int] = Counter()
    for block in _in_bulk(records, reader) if holds_samples(records) else _one_by_one(reader, activity):
        lengths.update(block.lengths.tolist())
        yield block
    summary.records = summary.records or lengths.total()
    summary.lengths = summary.lengths or lengths


def _in_bulk(table: Table, reader: SampleReader) -> Iterator[SampleBlock]:
    source = reader.source
    for first, stop in spans(table.starts["input_ids"]):
        block = table.block(first, stop)
        lengths = block["input_ids"].lengths
        ids, targets, positions = (block[name].values for name in SAMPLE_COLUMNS)
        if source.ignore_token_id != IGNORED:
            targets = np.where(targets == source.ignore_token_id, IGNORED, targets)
        if len(ids) and (
            ids.min() < 0
            or max(ids.max(), targets.max()) >= source.vocab_size
            or ((targets < 0) & (targets != IGNORED)).any()
            or positions[bounds_of(lengths)[:-1][lengths > 0]].any()
        ):
            # Something in the block is invalid. Reading each record finds which, and raises the error.
            for index in range(first, stop):
                reader.read(table[index], index)
        yield SampleBlock(first, lengths, Sample(ids, targets, positions), np.ones(len(lengths), bool))


def _one_by_one(reader: SampleReader, activity: str) -> Iterator[SampleBlock]:
    source = reader.source
    passed_over = {*COLUMNS_READ, *source.conversations.ignore_fields}
    samples: list[Sample] = []
    labelled: list[bool] = []
    first = tokens = 0

    def block() -> SampleBlock:
        lengths = np.array([len(sample.input_ids) for sample in samples])
        return SampleBlock(first, lengths, Sample(*map(np.concatenate, zip(*samples))), np.array(labelled))

    for index, record in enumerate(each_record(reader.records, activity)):
        samples.append(reader.read(record, index))
        labelled.append(any(record.get(name) is not None for name in ("targets", *LABEL_COLUMNS)))
        source.summary.unused_fields.update(
            name for name in record if name not in passed_over and record[name] is not None
        )
        tokens += len(samples[-1].input_ids) + 1
        if tokens >= tables.TOKENS_A_BLOCK:
            yield block()
            samples, labelled, first, tokens = [], [], index + 1, 0
    if samples:
        yield block()
