"""Reading a tokenised record as inputs and next-token targets. This is the one place that shifts labels.

A record has `input_ids`, and at most one of: `targets`, which our handlers write and which are
already shifted; or `labels`, which other tools write either way, but the same way in every record.
"""

import contextlib
import itertools
import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindtrain.data.fields import BadRecord
from mindtrain.data.source import DataSource, Record, Records, origin_of, walk
from mindtrain.data.token_columns import integers
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED

logger = logging.getLogger(__name__)

LABEL_COLUMNS = ("labels", "target_ids")
"""MindFormers' tools for Qwen write the labels under the second name."""
COLUMNS_READ = ("input_ids", "targets", *LABEL_COLUMNS, "loss_mask", "attention_mask", "position_ids", "position_id")
_RECORDS_TO_INSPECT = 200


class Sample(NamedTuple):
    input_ids: np.ndarray
    targets: np.ndarray
    positions: np.ndarray

    def cut(self, start: int, stop: int) -> "Sample":
        positions = self.positions[start:stop]
        if start:
            # The second part of a sample that is cut in two starts again at position 0.
            positions = np.minimum(positions, np.arange(len(positions)))
        return Sample(self.input_ids[start:stop], self.targets[start:stop], positions)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))

    @property
    def document_count(self) -> int:
        return int(np.count_nonzero(self.positions == 0))


def shift(labels: np.ndarray) -> np.ndarray:
    return np.append(labels[1:], IGNORED)[: len(labels)]


@dataclass(frozen=True)
class SampleReader:
    source: DataSource
    labels_are_shifted: bool
    records: Records

    @classmethod
    def of(cls, records: Records, source: DataSource) -> "SampleReader":
        """Decide whether the labels are already shifted, by a majority of the first records.

        `read` refuses a record that disagrees.
        """
        shown = []
        for record in itertools.islice(walk(records), _RECORDS_TO_INSPECT):
            with contextlib.suppress(BadRecord):  # `read` reports this record later.
                shown.append(_shows_a_shift(_with_labels(record), source))
        if are_shifted := shown.count(True) > shown.count(False):
            logger.info(f"{source.key}: the labels are already shifted.")
        return cls(source, are_shifted, records)

    def read(self, record: Record, index: int) -> Sample:
        try:
            return self._sample(_with_labels(record))
        except BadRecord as problem:
            raise InputError(f"{origin_of(self.records, index, self.source)}: {problem}.") from None

    def _sample(self, record: Record) -> Sample:
        source = self.source
        ids = _column(record, "input_ids")
        positions = np.arange(len(ids))
        for name in ("position_ids", "position_id"):
            if record.get(name) is not None:
                positions = _column(record, name, len(ids))
        length = len(ids)
        if _has_square_mask(record, length):
            positions = np.minimum(positions, _positions_by_mask(record["attention_mask"], length))
        elif record.get("attention_mask") is not None:
            length = _length_by_mask(record, length)
        name = next((name for name in ("targets", "labels") if record.get(name) is not None), "input_ids")
        is_shifted = name == "targets" or (name == "labels" and self.labels_are_shifted)
        targets = _labels(record, name, source) if name != "input_ids" else ids
        if record.get("loss_mask") is not None:
            targets = np.where(_column(record, "loss_mask", len(ids)) != 0, targets, IGNORED)
        targets = targets[:length]
        if not is_shifted:
            targets = shift(np.where(positions[:length] == 0, IGNORED, targets))
        if name == "labels" and record.get("attention_mask") is None:
            # With no mask, whatever follows the last target counts as padding, because no target can attend to it.
            length = min(length, int(np.flatnonzero(targets != IGNORED).max(initial=-1)) + 2)
        for column, values in (("input_ids", ids[:length]), (name, targets[targets != IGNORED])):
            if len(outside := values[(values < 0) | (values >= source.vocab_size)]):
                problem = f"{column} holds {outside[0]}, outside the model's vocab_size of {source.vocab_size}"
                raise BadRecord(problem)
        if name == "labels" and (shown := _shows_a_shift(record, source)) not in (None, is_shifted):
            raise BadRecord(
                f"its labels {'differ from input_ids' if shown else 'repeat input_ids'}, but those of most records "
                f"{'are already shifted' if is_shifted else 'repeat them'}. Write every record's labels in one way"
            )
        if length and positions[0] != 0:
            raise BadRecord(f"position_ids must start at 0, not {positions[0]}")
        return Sample(ids[:length], targets[:length], positions[:length])


def _with_labels(record: Record) -> Record:
    if record.get("labels") is None and record.get("target_ids") is not None:
        return {**record, "labels": record["target_ids"]}
    return record


def _has_square_mask(record: Record, stored: int) -> bool:
    return record.get("attention_mask") is not None and np.size(record["attention_mask"]) == stored**2 > 1


def _length_by_mask(record: Record, stored: int) -> int:
    mask = _column(record, "attention_mask", stored) != 0
    if not mask[: mask.sum()].all():
        raise BadRecord("attention_mask must be ones and then zeros; pad on the right")
    return int(mask.sum())


def _positions_by_mask(mask: object, stored: int) -> np.ndarray:
    """Derive positions from an S x S mask.

    A sample starts at each token that attends to itself but not to the one before. Tools disagree on whether 1 or 0
    means "attends", so that is read from the first token, which always attends to itself.
    """
    square, places = np.asarray(mask).reshape(stored, stored), np.arange(stored)
    starts = (square.diagonal()[1:] == square[0, 0]) & (square.diagonal(-1) != square[0, 0])
    return places - np.maximum.accumulate(np.where(np.append(True, starts), places, 0))


def _shows_a_shift(record: Record, source: DataSource) -> bool | None:
    """Return whether a record's labels are already shifted, or None if it would look the same either way."""
    if record.get("labels") is None or record.get("targets") is not None:
        return None
    ids, labels = _column(record, "input_ids"), _labels(record, "labels", source)
    counts = labels != IGNORED
    for mask in ("loss_mask", "attention_mask"):
        if record.get(mask) is not None and np.size(record[mask]) == len(ids):
            counts &= _column(record, mask) != 0
    differing = np.flatnonzero(counts & (labels != ids))
    # Where a token comes twice in a row, a shifted label repeats it too.
    repeating = np.count_nonzero((counts & (labels == ids))[:-1] & (ids[:-1] != ids[1:]))
    if 0 < len(differing) < repeating:
        place = differing[0]
        raise BadRecord(
            f"its labels repeat input_ids, except that label {place + 1} is {labels[place]} where the token is "
            f"{ids[place]}. Make them agree, or set that label to {source.ignore_token_id}"
        )
    return len(differing) > 0 if len(differing) or repeating else None


def _labels(record: Record, name: str, source: DataSource) -> np.ndarray:
    labels = _column(record, name, len(_column(record, "input_ids")))
    return np.where(labels == source.ignore_token_id, IGNORED, labels)


def _column(record: Record, name: str, length: int | None = None) -> np.ndarray:
    if record.get(name) is None:
        advice = "Text needs a handler such as AlpacaInstructDataHandler"
        if record.get("text") is not None:
            advice = "To train on running text, set data_loader.type to TextCorpusDataLoader"
        raise BadRecord(f"it has no '{name}', only {sorted(record)}. {advice}")
    values = integers(record, name)
    if length is not None and len(values) != length:
        raise BadRecord(f"{name} has {len(values)} values, but input_ids has {length}")
    return values
