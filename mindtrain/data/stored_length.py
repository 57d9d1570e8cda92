"""Holding the rows that a file stores at one fixed length against the recipe's top-level `seq_length`."""

from collections.abc import Sequence

import numpy as np

from mindtrain.data.mindrecord import MindDataset
from mindtrain.data.row_sets import spread
from mindtrain.data.source import DataSource, Loader, Records
from mindtrain.errors import InputError

_RECORDS_MEASURED = 16


def require_stored_length(
    source: DataSource, loader: Loader, records: Records, column: str, extra_tokens: Sequence[int]
) -> None:
    """Refuse files that were written for another length.

    `extra_tokens` are the numbers of tokens by which a stored row may exceed the length, the usual one first. A row
    whose labels are not shifted yet holds one more, because its last token is only a target.
    """
    if not (source.is_length_fixed and source.seq_length and isinstance(loader, MindDataset)):
        return
    if (source.lengths_vary and not loader.wrote_separators) or not len(records) or column not in records[0]:
        return
    width, *others = {np.size(records[index][column]) for index in spread(len(records), _RECORDS_MEASURED)}
    if others or width - source.seq_length in extra_tokens:
        return
    stored = width - extra_tokens[0]
    raise InputError(
        f"{loader.key}: the rows of {', '.join(loader.paths)} have {width} tokens, which is for a seq_length of "
        f"{stored}, but seq_length is {source.seq_length}. Give --seq_length {stored}, or prepare the files again. "
        "To cut or pad their rows, give model.model_config.seq_length in place of seq_length."
    )
