"""The columns in which other tools store a tokenised preference pair."""

import numpy as np

from mindtrain.data.fields import BadRecord
from mindtrain.data.source import Record
from mindtrain.data.token_columns import integers

SIDES = ("chosen", "rejected")


def is_tokenised(record: Record) -> bool:
    return record.get("chosen_input_ids") is not None


def unpadded_length(record: Record, side: str, ids: np.ndarray, pad_id: int | None) -> int:
    """A side's length comes from its mask, and from its padding only if it has no mask."""
    name = f"{side}_attention_mask"
    real = ids != pad_id if record.get(name) is None else integers(record, name) != 0
    length = int(np.flatnonzero(real).max(initial=-1)) + 1
    if record.get(name) is not None and (len(real) != len(ids) or not real[:length].all()):
        raise BadRecord(f"{name} must be as long as its ids, with ones and then zeros; pad on the right")
    if not length:
        raise BadRecord(f"{side}_input_ids is all padding")
    return length
