"""Reading a tokenised preference record, in our columns or in MindRLHF's, as a pair of rows."""

from typing import Any, NamedTuple

import numpy as np

from mindtrain.data.fields import BadRecord
from mindtrain.data.source import Record
from mindtrain.data.token_columns import integers

SIDES = ("chosen", "rejected")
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


def is_tokenised(record: Record) -> bool:
    return record.get("chosen_input_ids") is not None


def pair_from_columns(record: Record, seq_length: int, pad_id: int) -> Pair:
    """Read a pair. An answer's length comes from its mask, and from its padding only if it has no mask."""
    rows, lengths = [integers(record, f"{side}_input_ids") for side in SIDES], []
    if record.get("answer_ends") is not None:
        return _pair(rows, integers(record, "answer_ends").tolist(), seq_length, pad_id)
    for side, row in zip(SIDES, rows):
        name = f"{side}_attention_mask"
        real = row != pad_id if record.get(name) is None else integers(record, name) != 0
        lengths.append(int(np.flatnonzero(real).max(initial=-1)) + 1)
        if record.get(name) is not None and (len(real) != len(row) or not real[: lengths[-1]].all()):
            raise BadRecord(f"{name} must be as long as its ids, with ones and then zeros; pad on the right")
        if not lengths[-1]:
            raise BadRecord(f"{side}_input_ids is all padding")
    pair = _pair(rows, lengths, seq_length, pad_id)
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
