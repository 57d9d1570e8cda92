"""Reading a tokenised preference record, in our columns or in MindRLHF's, as a pair of rows."""

from typing import Any, NamedTuple

import numpy as np

from mindtrain.data.pair_columns import SIDES, unpadded_length
from mindtrain.data.source import Record
from mindtrain.data.token_columns import integers

DEFAULT_PAD_ID = 2
FACTS_FILE, FORMAT, VERSION = "pairs.json", "mindtrain-pairs", 1


class Pair(NamedTuple):
    input_ids: np.ndarray
    """[2, S]: chosen, then rejected."""
    lengths: np.ndarray
    compared: np.ndarray
    """bool [S]: True from the first token at which the answers differ to the end of the longer.

    It is all False if they are equal.
    """
    was_cut: bool

    def columns(self) -> dict[str, Any]:
        """Return the pair as MindRLHF stores it."""
        places = np.arange(len(self.compared), dtype=np.int32)
        stored: dict[str, Any] = {}
        for side, ids, length in zip(SIDES, self.input_ids, self.lengths):
            stored |= {f"{side}_input_ids": ids, f"{side}_attention_mask": (places < length).astype(np.int32)}
        last = {"position_id": places, "loss_mask": self.compared.astype(np.int32), "end_ind": int(self.lengths.max())}
        return stored | last


def pair_from_columns(record: Record, seq_length: int, pad_id: int) -> Pair:
    rows = [integers(record, f"{side}_input_ids") for side in SIDES]
    if record.get("answer_ends") is not None:
        return _pair(rows, integers(record, "answer_ends").tolist(), seq_length, pad_id)
    pair = _pair(
        rows, [unpadded_length(record, side, row, pad_id) for side, row in zip(SIDES, rows)], seq_length, pad_id
    )
    if record.get("loss_mask") is None:
        return pair
    stored = _fitted(integers(record, "loss_mask"), seq_length, 0) != 0
    return pair._replace(compared=stored & (np.arange(seq_length) < pair.lengths.max()) & pair.compared.any())


def _fitted(values: np.ndarray, length: int, filler: int) -> np.ndarray:
    return np.pad(values[:length], (0, max(0, length - len(values))), constant_values=filler)


def _pair(rows: list[np.ndarray], lengths: list[int], seq_length: int, pad_id: int) -> Pair:
    ids = np.stack([_fitted(row, seq_length, pad_id) for row in rows]).astype(np.int32)
    kept, places = np.minimum(lengths, seq_length), np.arange(seq_length)
    has_parted = np.logical_or.accumulate((ids[0] != ids[1]) | (places >= kept.min()))
    return Pair(ids, kept, has_parted & (places < kept.max()), max(lengths) > seq_length)
