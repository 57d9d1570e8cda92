"""`PreferenceDataset`: rows of whole pairs, in which each answer's tokens are labelled.

With `PackingHandler` a row of the dataset is one row of a batch, and holds as many pairs as fit. Without it, a row of
the dataset is one pair, and each side gets a row of the batch.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from mindtrain import registry
from mindtrain.data.causal import ASSUMED_DOCUMENTS, FILLER, dropout_seed
from mindtrain.data.digests import Digest, digest_of_values
from mindtrain.data.joined_pairs import joined_pairs, most_pairs_in_row
from mindtrain.data.pair_columns import SIDES
from mindtrain.data.pairs.loader import DEFAULT_SEQ_LENGTH, PairLoader
from mindtrain.data.preview import show_sample
from mindtrain.data.sample_blocks import count_between, sample_blocks
from mindtrain.data.samples import Sample, SampleReader
from mindtrain.data.source import DataSource, PairUse
from mindtrain.data.tables import SAMPLE_COLUMNS, bounds_of
from mindtrain.data.text_for_tokens import with_loader_for_text
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED, PreferenceBatch, RowShape

_PAIRS_SHOWN = 2


@registry.register("dataset")
class PreferenceDataset:
    columns: tuple[str, ...] = PreferenceBatch._fields
    use: ClassVar[PairUse] = "taught"

    def __init__(self, source: DataSource) -> None:
        source = replace(source, reads_pairs=True, pair_use=self.use)
        if self.use == "taught":
            source = with_loader_for_text(source)  # Text is then worded as the same recipe's instructions were.
            if getattr(source.model, "lookahead_layers", 0):
                raise InputError(
                    "model.model_config.num_nextn_predict_layers: multi-token prediction would learn the rejected "
                    "answers too. Set it to 0."
                )
        self.source, self.loader = source, PairLoader(source)
        length = self.loader.seq_length or DEFAULT_SEQ_LENGTH
        if source.seq_length not in (None, length):
            raise InputError(
                f"model.model_config.seq_length: it is {source.seq_length}, but {source.key} makes rows of {length}."
            )
        if 0 < source.vocab_size <= (source.section.pad_token_id or 0):
            raise InputError(f"{source.key}.pad_token_id: it is outside the model's vocab_size of {source.vocab_size}.")
        packs = self.loader.packs
        self.shape = RowShape(length, min(length, ASSUMED_DOCUMENTS)) if packs else RowShape(length, sequences=2)
        self.reference: np.ndarray | None = None
        """float32 [pairs, 2]: the answers' log-probabilities under the reference model, or NaN where not known."""

    def load(self) -> None:
        source, summary, length = self.source, self.source.summary, self.shape.seq_length
        self._table = table = joined_pairs(self.loader.load(), source, length)
        summary.require_few_dropped(source.key, source.section.max_dropped_share)
        if not len(table):
            raise InputError(f"{source.key}: it has no records.")
        digest, pairs, targets = Digest(), [], 0
        for block in sample_blocks(SampleReader(source, True, table), f"Checking {source.key}"):
            bounds, (_, labels, positions) = bounds_of(block.lengths), block.joined
            pairs.append(self._pairs_in(count_between(positions == 0, bounds[:-1], bounds[1:]), block.lengths))
            digest.add_rows(block.joined, bounds[:-1], bounds[1:])
            targets += int(np.count_nonzero(labels != IGNORED))
        self._pairs, self._tokens = np.concatenate(pairs), table.columns["input_ids"].lengths
        self._first_pairs = bounds_of(self._pairs)
        if self.loader.packs:
            self.shape = RowShape(length, 2 * int(self._pairs.max()) + 1)
        self.contents = digest_of_values(length, self.loader.packs, str(digest))
        """A hash of every token, label and boundary."""
        summary.rows, summary.seq_length = len(self) * self.shape.sequences, length
        summary.tokens, summary.targets = int(self._tokens.sum()), targets * (self.use == "taught")
        summary.description = f"{self.pair_count:,} pairs."
        summary.log(source.key)

    def _pairs_in(self, sequences: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        length = self.shape.seq_length
        if (
            (sequences % 2).any()
            or sequences.max() > 2 * self.pairs_a_row
            or tokens.max() > length * self.shape.sequences
        ):
            raise InputError(
                f"{self.source.key}.data_loader.handler: its rows are not whole pairs that fit {length} tokens."
            )
        return sequences // 2

    def __len__(self) -> int:
        return len(self._table)

    @property
    def pairs_a_row(self) -> int:
        """How many pairs each row of the dataset has places for."""
        return most_pairs_in_row(self.shape.seq_length) if self.loader.packs else 1

    @property
    def pair_count(self) -> int:
        return int(self._first_pairs[-1])

    def pairs_of(self, row: int) -> slice:
        """Return which of all the pairs a row holds."""
        return slice(int(self._first_pairs[row]), int(self._first_pairs[row + 1]))

    def without_reference(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` whose reference log-probabilities are not known. A row's become known together."""
        return rows if self.reference is None else rows[np.isnan(self.reference[self._first_pairs[rows], 0])]

    def fingerprint(self) -> str:
        return digest_of_values(self.contents, self.loader.shuffle)

    def sequences(self, row: int) -> list[Sample]:
        """Return a row's sequences: each chosen side, and then its rejected one."""
        record = self._table[int(row)]
        cuts = np.flatnonzero(record["position_ids"] == 0)[1:]
        return list(map(Sample, *(np.split(record[name], cuts) for name in SAMPLE_COLUMNS)))

    def sample(self, row: int) -> Sample:
        """Return a row's chosen sides, with which an evaluation compares the answers that it generates."""
        return _end_to_end(self.sequences(row)[::2])

    def show(self, row: int) -> str:
        sequences, tokenizer = self.sequences(row), self.loader.tokenizer()
        lines = [
            f"  {side + ':':<9}{show_sample(sequence, tokenizer)}"
            for side, sequence in zip(SIDES * _PAIRS_SHOWN, sequences)
        ]
        more = len(sequences) // 2 - _PAIRS_SHOWN
        return "\n".join(lines + [f"  ... and {more} more pair(s)"] * (more > 0))

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        """Return how many pairs, and how many tokens, these rows hold."""
        return int(self._pairs[rows].sum()), int(self._tokens[rows].sum())

    def batch(self, rows: Sequence[int], step_rows: np.ndarray, step: int | None = None) -> PreferenceBatch:
        """Return `rows`, weighted as part of a step over `step_rows`. Only a training `step` has dropout."""
        lanes, length = self.shape.sequences, self.shape.seq_length
        of_tokens, of_rows = (len(rows), lanes, length), (len(rows), lanes, 1)
        of_sequences = (len(rows), 2 * self.pairs_a_row)
        batch = PreferenceBatch(
            input_ids=np.full(of_tokens, self.source.section.pad_token_id or 0, np.int32),
            labels=np.full(of_tokens, IGNORED, np.int32),
            position_ids=np.tile(np.arange(length, dtype=np.int32), of_rows),
            lengths=np.zeros(of_rows, np.int32),
            row_weights=np.zeros(of_rows, np.float32),
            seeds=np.zeros(of_rows, np.int32),
            sequence_numbers=np.full(of_tokens, -1, np.int32),
            answer_lengths=np.ones(of_sequences, np.float32),
            pair_weights=np.zeros(of_sequences, np.float32),
            reference_log_probs=np.zeros(of_sequences, np.float32),
        )
        pairs_in_step = self.count(step_rows)[0] if len(step_rows) else 0
        for slot, row in enumerate(rows):
            if row == FILLER:
                continue
            sequences = self.sequences(row)
            for lane, sample in enumerate([_end_to_end(sequences)] if self.loader.packs else sequences):
                self._put(sample, batch, (slot, lane))
            used = np.s_[slot, : len(sequences)]
            batch.answer_lengths[used] = [sequence.target_count for sequence in sequences]
            batch.pair_weights[used], batch.row_weights[slot] = 1 / pairs_in_step, 1 / (lanes * len(step_rows))
            # A task that needs a reference, and was given none, must fail instead of learning something else.
            known = np.nan if self.reference is None else self.reference[self.pairs_of(row)].ravel()
            batch.reference_log_probs[used] = known
            if step is not None:
                batch.seeds[slot] = dropout_seed(self.source.seed, step, row)
        return PreferenceBatch(*(column.reshape(lanes * len(rows), -1) for column in batch))

    def _put(self, sample: Sample, batch: PreferenceBatch, place: tuple[int, int]) -> None:
        batch.lengths[place] = length = len(sample.input_ids)
        for column, values in zip((batch.input_ids, batch.labels, batch.position_ids), sample):
            column[place][:length] = values
        batch.sequence_numbers[place][:length] = np.cumsum(sample.positions == 0) - 1
        if self.loader.packs:
            batch.position_ids[place][length:] -= length


def _end_to_end(sequences: Sequence[Sample]) -> Sample:
    return Sample(*map(np.concatenate, zip(*sequences)))
