"""Tokenised preference pairs as a table in which each sample is a chosen side followed by its rejected one.

`AlpacaInstructDataHandler` makes such a table from text. This module makes it from the token columns of other tools.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from mindtrain.data.conversations.preferences import PAIR_FORMS
from mindtrain.data.conversations.reading import present
from mindtrain.data.fields import BadRecord
from mindtrain.data.pair_columns import SIDES, is_tokenised, unpadded_length
from mindtrain.data.sample_blocks import holds_samples
from mindtrain.data.source import DataSource, Record, Records, each_record, walk
from mindtrain.data.summary import Summary
from mindtrain.data.tables import SAMPLE_COLUMNS, Block, Ragged, Table, table_of_blocks
from mindtrain.data.templates.renderer import Rendered
from mindtrain.data.token_columns import integers
from mindtrain.data.tokenising import Account, block_of_pairs
from mindtrain.data.workers import in_groups

_MOST_PAIRS_IN_ROW = 256
_RECORDS_A_BLOCK = 512
_RUN_OF_PADDING = 3
_PROMPT = "prompt_input_ids"


def most_pairs_in_row(seq_length: int) -> int:
    """It depends on the length alone, so that every dataset of a job makes batches of one shape."""
    return max(1, min(seq_length // 4, _MOST_PAIRS_IN_ROW))


def is_joined(record: Record) -> bool:
    return all(record.get(name) is not None for name in SAMPLE_COLUMNS)


def joined_pairs(records: Records, source: DataSource, most_tokens: int | None) -> Table:
    if holds_samples(records):
        return records
    if is_joined(next(walk(records), {})):
        # A handler of the user's has passed on the records that ours made.
        groups = in_groups(each_record(records, f"Reading {source.key}"), _RECORDS_A_BLOCK)
        return table_of_blocks(
            {name: Ragged.of(one[name] for one in some) for name in SAMPLE_COLUMNS} for some in groups
        )
    table = table_of_blocks(_blocks(records, source, most_tokens))
    source.summary.require_few_dropped(source.key, source.section.max_dropped_share)
    return table


def _blocks(records: Records, source: DataSource, most_tokens: int | None) -> Iterator[Block]:
    assert source.pair_use
    source.summary.records = 0
    for group in in_groups(each_record(records, f"Checking {source.key}"), _RECORDS_A_BLOCK):
        account, sides, indices = Account(Summary(records=len(group))), [], []
        for index, record in enumerate(group):
            try:
                sides += _sides(record, source)
                indices.append(index)
            except BadRecord as problem:
                account.lose(index, problem)
        account.summary.lengths = Counter(side.length for side in sides)
        block = block_of_pairs(sides, indices, source.pair_use, most_tokens, account)
        account.add_to(source.summary, records, source)
        yield block


def _sides(record: Record, source: DataSource) -> list[Rendered]:
    """An answer is what its labels mark, or else what follows the prompt's ids, or else where the sides differ."""
    if not is_tokenised(record):
        raise BadRecord(
            f"it has {present(record)}, which is no tokenised pair. Give 'chosen_input_ids' and 'rejected_input_ids'; "
            f"or give text, with AlpacaInstructDataHandler before any PackingHandler. {PAIR_FORMS}"
        )
    prompt = integers(record, _PROMPT) if record.get(_PROMPT) is not None else None
    rows = [integers(record, f"{side}_input_ids") for side in SIDES]
    # Sides that differ in length were never padded, and may end in an EOS that is also the pad id.
    may_be_padded = prompt is None and len(rows[0]) == len(rows[1])
    rows = [_unpadded(record, side, row, may_be_padded, source) for side, row in zip(SIDES, rows)]
    if prompt is None:
        shortest = min(map(len, rows))
        start = int(np.append(rows[0][:shortest] != rows[1][:shortest], True).argmax())
        start = min(start, shortest - 1)
    else:
        start = len(prompt)
        if not all(np.array_equal(row[:start], prompt) for row in rows):
            rows = [np.concatenate([prompt, row]) for row in rows]
    for row in rows:
        if len(outside := row[(row < 0) | (row >= source.vocab_size)]):
            raise BadRecord(f"it holds the token {outside[0]}, outside the model's vocab_size of {source.vocab_size}")
    return [
        Rendered(row.tolist(), _taught(record, side, row, start, source), len(row)) for side, row in zip(SIDES, rows)
    ]


def _unpadded(record: Record, side: str, ids: np.ndarray, may_be_padded: bool, source: DataSource) -> np.ndarray:
    pad_id = source.section.pad_token_id if may_be_padded else None
    has_no_end = may_be_padded and pad_id is None and record.get(f"{side}_attention_mask") is None
    if has_no_end and len(ids) > _RUN_OF_PADDING and len(set(ids[-_RUN_OF_PADDING:])) == 1:
        raise BadRecord(
            f"{side}_input_ids seems to be padded with {ids[-1]}. "
            f"Give {side}_attention_mask, or {source.key}.pad_token_id"
        )
    return ids[: unpadded_length(record, side, ids, pad_id)]


def _taught(record: Record, side: str, ids: np.ndarray, start: int, source: DataSource) -> list[tuple[int, int]]:
    if record.get(name := f"{side}_labels") is None:
        return [(start, len(ids))]
    labels = integers(record, name)[: len(ids)]
    is_taught = labels != source.ignore_token_id
    if len(labels) != len(ids) or (labels != ids)[is_taught].any():
        raise BadRecord(f"{name} must repeat {side}_input_ids, unshifted, with {source.ignore_token_id} in the prompt")
    edges = np.flatnonzero(np.diff(is_taught, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2]))
