"""`RewardModelDataset`: two rows for each pair, and the span in which they are compared."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from mindtrain import registry
from mindtrain.data.causal import FILLER, dropout_seed
from mindtrain.data.digests import Digest, digest_of_values
from mindtrain.data.fields import BadRecord
from mindtrain.data.pair_columns import SIDES
from mindtrain.data.pairs.loader import DEFAULT_SEQ_LENGTH, PairLoader
from mindtrain.data.pairs.records import DEFAULT_PAD_ID, Pair, pair_from_columns
from mindtrain.data.preview import show_sample
from mindtrain.data.samples import Sample, shift
from mindtrain.data.source import DataSource, Record, each_record, origin_of
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED, PairBatch, RowShape

_PAIRS_FINGERPRINTED = 64


@registry.register("dataset")
class RewardModelDataset:
    columns = PairBatch._fields

    def __init__(self, source: DataSource) -> None:
        self.source, self.loader = source, PairLoader(replace(source, reads_pairs=True))
        self.pad_id = DEFAULT_PAD_ID if source.section.pad_token_id is None else source.section.pad_token_id
        if 0 < source.vocab_size <= self.pad_id:
            raise InputError(f"{source.key}.pad_token_id: it is outside the model's vocab_size of {source.vocab_size}.")
        self.shape = RowShape(self.loader.seq_length or DEFAULT_SEQ_LENGTH, sequences=2, masks_padding=True)
        if source.seq_length not in (None, self.shape.seq_length):
            raise InputError(
                f"model.model_config.seq_length: it is {source.seq_length}, "
                f"but {source.key} makes rows of {self.shape.seq_length}."
            )

    def load(self) -> None:
        self._records = records = self.loader.load()
        source, summary = self.source, self.source.summary
        if not (total := min(len(records), getattr(self.loader.inner, "num_samples", None) or 2**63)):
            raise InputError(f"{source.key}: it has no records.")
        if not (self.loader.seq_length or summary.forms):
            self.shape = RowShape(np.size(records[0]["chosen_input_ids"]), sequences=2, masks_padding=True)
        digest, counts, length = Digest(), np.zeros((total, 3), np.int32), self.shape.seq_length
        for index, record in zip(range(total), each_record(records, f"Checking {source.key}")):
            pair = self._read(record, index)
            compared = np.minimum(pair.lengths - pair.compared.argmax(), pair.compared.sum()).clip(0).sum()
            counts[index] = max(compared, pair.compared.any()), pair.lengths.sum(), pair.was_cut
            digest.add(pair.input_ids, pair.lengths, pair.compared)
        compared, tokens, was_cut = counts.T
        self._fingerprint = digest_of_values(self.loader.shuffle, str(digest))
        self._kept = np.flatnonzero(compared)
        self._tokens = tokens[self._kept]
        summary.records, summary.cut = summary.records or total, int(was_cut[self._kept].sum())
        if len(same := np.flatnonzero(compared == 0)):
            reason = f"their answers do not differ within seq_length {length}"
            summary.drop(reason, origin_of(records, int(same[0]), source), len(same))
        summary.rows, summary.seq_length = 2 * len(self), length
        summary.tokens, summary.targets = int(self._tokens.sum()), int(compared.sum())
        summary.require_few_dropped(source.key, source.section.max_dropped_share)
        summary.log(source.key)

    def _read(self, record: Record, index: int) -> Pair:
        vocab_size = self.source.vocab_size
        try:
            pair = pair_from_columns(record, self.shape.seq_length, self.pad_id)
            if len(outside := pair.input_ids[(pair.input_ids < 0) | (pair.input_ids >= vocab_size)]):
                raise BadRecord(f"it holds the token {outside[0]}, outside the model's vocab_size of {vocab_size}")
        except BadRecord as problem:
            raise InputError(f"{origin_of(self._records, index, self.source)}: {problem}.") from None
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
        row_weights = np.zeros((len(rows), 2, 1), np.float32)
        for slot, row in enumerate(rows):
            if row != FILLER:
                pair = self.pair(row)
                input_ids[slot], lengths[slot, :, 0] = pair.input_ids, pair.lengths
                row_weights[slot] = 1 / (2 * len(step_rows))
                token_weights[slot] = pair.compared / (pair.compared.sum() * len(step_rows))
                if step is not None:
                    # One mask for both answers, so that dropout adds no noise of its own to their margin.
                    seeds[slot] = dropout_seed(self.source.seed, step, row)
        positions = np.tile(np.arange(shape[2], dtype=np.int32), (len(rows), 2, 1))
        columns = (input_ids, positions, lengths, token_weights, row_weights, seeds)
        return PairBatch(*(column.reshape(2 * len(rows), -1) for column in columns))
