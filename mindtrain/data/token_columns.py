"""The columns of a tokenised record, as arrays of integers."""

import numpy as np

from mindtrain.data.fields import BadRecord
from mindtrain.data.source import Record

_LARGEST = 2**31 - 1


def integers(record: Record, name: str) -> np.ndarray:
    """Return a column as integers. Its values are checked, because a plain cast would turn a weight of 0.5 into 0."""
    try:
        given = np.asarray(record[name]).reshape(-1)
        with np.errstate(invalid="ignore"):
            values = given.astype(np.int64)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadRecord(f"{name} is missing, or is not a list of integers") from None
    if given.dtype.kind == "f" and len(fractions := given[given != values]):
        raise BadRecord(f"{name} holds {fractions[0]}, which is not an integer")
    if len(huge := values[np.abs(values) > _LARGEST]):
        raise BadRecord(f"{name} holds {huge[0]}, which is too large for 32 bits")
    return values
