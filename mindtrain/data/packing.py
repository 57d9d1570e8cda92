"""`PackingHandler`: several samples to a row. Positions restart at each, which keeps them apart."""

import bisect
import logging
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from mindtrain.config.schema import Count
from mindtrain.data.samples import Sample, SampleReader
from mindtrain.data.source import DataSource, Records, each_record
from mindtrain.data.tables import table_of_samples
from mindtrain.errors import InputError
from mindtrain.registry import register

logger = logging.getLogger(__name__)

Row = list[Sample]
_ROWS_A_WINDOW = 256


def in_order(samples: Iterable[Sample], seq_length: int, cuts: bool = False) -> Iterator[Row]:
    row: Row = []
    room = seq_length
    for sample in samples:
        start, length = 0, len(sample.input_ids)
        while length - start > room:
            if cuts and room:
                row.append(sample.cut(start, start + room))
                start += room
            yield row
            row, room = [], seq_length
        row.append(sample.cut(start, length) if start else sample)
        room -= length - start
    if row:
        yield row


def best_fit(samples: Iterable[Sample], seq_length: int) -> Iterator[Row]:
    """Pack a window of samples at a time, so that memory is constant and the data keeps its order in the large."""
    window: Row = []
    tokens = 0
    for sample in samples:
        window.append(sample)
        tokens += len(sample.input_ids)
        if tokens >= _ROWS_A_WINDOW * seq_length:
            rows = _longest_first(window, seq_length)
            # The emptiest row gets another chance, with the next window.
            window = rows.pop(min(range(len(rows)), key=lambda index: _tokens(rows[index])))
            tokens = _tokens(window)
            yield from rows
    yield from _longest_first(window, seq_length)


def _longest_first(samples: Row, seq_length: int) -> list[Row]:
    """Put each sample in the row that it leaves fullest. Rows come in the order of their first samples."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for index in sorted(range(len(samples)), key=lambda index: -len(samples[index].input_ids)):
        length = len(samples[index].input_ids)
        place = bisect.bisect_left(rooms, (length, 0))
        room, row = rooms.pop(place) if place < len(rooms) else (seq_length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        bisect.insort(rooms, (room - length, row))
    return [[samples[index] for index in row] for row in sorted(map(sorted, rows))]


def _tokens(row: Row) -> int:
    return sum(len(sample.input_ids) for sample in row)


@register("handler")
class PackingHandler:
    """`pack` and `best_fit` keep samples whole and pad the rest of a row; `truncate` cuts them to fill every row."""

    packs = True

    def __init__(
        self,
        source: DataSource,
        key_in_recipe: str,
        seq_length: Count | None = None,
        pack_strategy: Literal["pack", "truncate", "best_fit"] = "pack",
    ) -> None:
        length = seq_length or source.seq_length
        if length is None:
            raise InputError(f"{key_in_recipe}.seq_length: give it here, or in model.model_config.")
        self.source, self.key, self.seq_length, self.strategy = source, key_in_recipe, length, pack_strategy

    def __call__(self, records: Records) -> Records:
        reader, cuts = SampleReader.of(records, self.source), self.strategy == "truncate"
        kept = tokens = 0

        def samples() -> Iterator[Sample]:
            nonlocal kept, tokens
            for index, record in enumerate(each_record(records, f"Packing {self.source.key}")):
                sample = reader.read(record, index)
                if cuts or len(sample.input_ids) <= self.seq_length:
                    kept, tokens = kept + 1, tokens + len(sample.input_ids)
                    yield sample

        is_best_fit = self.strategy == "best_fit"
        rows = best_fit(samples(), self.seq_length) if is_best_fit else in_order(samples(), self.seq_length, cuts)
        table = table_of_samples(Sample(*map(np.concatenate, zip(*row))) for row in rows)
        if not len(table):
            raise InputError(f"{self.key}.seq_length: all {len(records)} samples are longer than {self.seq_length}.")
        if too_long := len(records) - kept:
            logger.warning(
                f"{self.source.key}: dropped {too_long} samples longer than the packed length {self.seq_length}."
            )
        logger.info(
            f"{self.source.key}: {self.strategy} put {kept:,} samples in {len(table):,} rows of {self.seq_length} "
            f"tokens; {1 - tokens / (len(table) * self.seq_length):.1%} is padding."
        )
        return table
