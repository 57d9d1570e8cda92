"""`PackingHandler`: packing several samples into each row.

Positions restart at each sample, which keeps attention from crossing between them. A table already stores its samples
end to end, so a strategy only chooses their order, and where each row ends.
"""

import bisect
import logging
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from mindtrain.config.schema import Count
from mindtrain.data.joined_pairs import joined_pairs, most_pairs_in_row
from mindtrain.data.sample_blocks import NO_TARGET, count_between, holds_samples, sample_blocks
from mindtrain.data.samples import SampleReader
from mindtrain.data.source import DataSource, Records, drop_records
from mindtrain.data.tables import Block, Ragged, Table, bounds_of, places_within, spans, table_of_blocks
from mindtrain.errors import InputError
from mindtrain.registry import register
from mindtrain.rows import IGNORED

logger = logging.getLogger(__name__)

_ROWS_A_WINDOW = 256


def in_order(lengths: np.ndarray, seq_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples' order, and how many tokens each row holds. No sample is longer than a row."""
    bounds = bounds_of(lengths)
    first_left_out = np.searchsorted(bounds, bounds[:-1] + seq_length, "right") - 1
    firsts = [0]
    while firsts[-1] < len(lengths):
        firsts.append(int(first_left_out[firsts[-1]]))
    return np.arange(len(lengths)), np.diff(bounds[firsts])


def best_fit(lengths: np.ndarray, seq_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the same as `in_order`, by best-fit packing.

    It packs one window of samples at a time, so the data stays roughly in order.
    """
    order, sizes = np.zeros(len(lengths), np.int64), []
    placed = 0
    for row in _fitted_rows(lengths, seq_length):
        order[placed : placed + len(row)] = [index for index, _ in row]
        placed += len(row)
        sizes.append(_tokens(row))
    return order, np.array(sizes, np.int64)


_Row = list[tuple[int, int]]
"""Each sample's index and length."""


def _fitted_rows(lengths: np.ndarray, seq_length: int) -> Iterator[_Row]:
    window: _Row = []
    tokens = 0
    for index, length in enumerate(map(int, lengths)):
        window.append((index, length))
        tokens += length
        if tokens >= _ROWS_A_WINDOW * seq_length:
            rows = _longest_first(window, seq_length)
            # The emptiest row gets another chance, with the next window.
            window = rows.pop(min(range(len(rows)), key=lambda row: _tokens(rows[row])))
            tokens = _tokens(window)
            yield from rows
    yield from _longest_first(window, seq_length)


def _longest_first(samples: _Row, seq_length: int) -> list[_Row]:
    """Put each sample in the row that it leaves fullest. Rows come in the order of their first samples."""
    rows: list[_Row] = []
    rooms: list[tuple[int, int]] = []
    for index, length in sorted(samples, key=lambda sample: -sample[1]):
        place = bisect.bisect_left(rooms, (length, 0))
        room, row = rooms.pop(place) if place < len(rooms) else (seq_length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append((index, length))
        bisect.insort(rooms, (room - length, row))
    return sorted(map(sorted, rows))


def _tokens(row: _Row) -> int:
    return sum(length for _, length in row)


def cut_to_fill(samples: Table, seq_length: int) -> Table:
    """Fill every row, by cutting samples at its end. The rest of a cut sample starts the next row, at position 0."""
    bounds = samples.starts["position_ids"]

    def recounted() -> Iterator[Block]:
        for first, stop in spans(bounds):
            lengths, positions = samples.block(first, stop)["position_ids"]
            in_row = np.arange(bounds[first], bounds[stop]) % seq_length
            is_continued = places_within(lengths) > in_row
            yield {"position_ids": Ragged(lengths, np.where(is_continued, np.minimum(positions, in_row), positions))}

    sizes = np.diff(np.append(np.arange(0, bounds[-1], seq_length), bounds[-1]))
    return _as_rows(samples.columns | table_of_blocks(recounted()).columns, sizes)


def _as_rows(columns: Block, sizes: np.ndarray) -> Table:
    return Table({name: Ragged(sizes.astype(np.int32), column.values) for name, column in columns.items()})


@register("handler")
class PackingHandler:
    """Puts several samples in each row.

    Args:
        seq_length: The tokens in a packed row. Unset, it is the model's.
        pack_strategy: `pack` adds whole samples in order, `best_fit` reorders them to leave less padding, and
            `truncate` cuts them to fill every row.
    """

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
        if source.pair_use and pack_strategy == "truncate":
            raise InputError(f"{key_in_recipe}.pack_strategy: truncate would part pairs. Use pack or best_fit.")
        self.source, self.key, self.seq_length, self.strategy = source, key_in_recipe, length, pack_strategy

    def cache_key(self) -> str:
        return ascii((self.key, self.seq_length, self.strategy, self.source.conversations.ignore_fields))

    def __call__(self, records: Records) -> Records:
        if self.source.pair_use:
            return self._pack_pairs(joined_pairs(records, self.source, None))
        samples, has_target = self._samples(records)
        if not len(samples):
            return samples
        lengths = samples.columns["input_ids"].lengths
        fits = (lengths <= self.seq_length) | (self.strategy == "truncate")
        if not len(kept := np.flatnonzero(fits)):
            raise InputError(f"{self.key}.seq_length: all {len(samples)} samples are longer than {self.seq_length}.")
        too_long = f"they are longer than {self.key}.seq_length, {self.seq_length}, and pack_strategy is not truncate"
        drop_records(records, np.flatnonzero(~fits), too_long, self.source)
        # These take up room in a row, but nothing is learnt from them.
        drop_records(records, np.flatnonzero(fits & ~has_target), NO_TARGET, self.source)
        if self.strategy == "truncate":
            rows = cut_to_fill(samples, self.seq_length)
        else:
            order, sizes = (best_fit if self.strategy == "best_fit" else in_order)(lengths[kept], self.seq_length)
            rows = _as_rows(samples.select(kept[order]).columns, sizes)
        self._log(lengths[kept], "samples", len(rows))
        return rows

    def _pack_pairs(self, pairs: Table) -> Table:
        if not len(pairs):
            return pairs
        lengths, room, source = pairs.columns["input_ids"].lengths, self.seq_length, self.source
        too_long = (
            f"their two sides together are longer than {self.key}.seq_length, {room}. Raise that; or cut each side, "
            f"with a seq_length of {room // 2} in AlpacaInstructDataHandler; or give each side a row, with no packing"
        )
        if dropped := np.flatnonzero(lengths > room).tolist():
            source.summary.drop(too_long, f"{source.key}, usable pair {dropped[0] + 1}", len(dropped))
            source.summary.require_few_dropped(source.key, source.section.max_dropped_share)
        kept = np.flatnonzero(lengths <= room)
        # A row has only so many places for pairs, so a very short pair is counted as taking a whole place.
        taken = np.maximum(lengths[kept], math.ceil(room / most_pairs_in_row(room)))
        order, sizes = (best_fit if self.strategy == "best_fit" else in_order)(taken, room)
        firsts = np.searchsorted(bounds_of(taken[order]), bounds_of(sizes))
        rows = _as_rows(pairs.select(kept[order]).columns, np.diff(bounds_of(lengths[kept][order])[firsts]))
        self._log(lengths[kept], "pairs", len(rows))
        return rows

    def _log(self, lengths: np.ndarray, what: str, rows: int) -> None:
        logger.info(
            f"{self.source.key}: {self.strategy} put {len(lengths):,} {what} in {rows:,} rows of {self.seq_length} "
            f"tokens; {1 - lengths.sum() / (max(rows, 1) * self.seq_length):.1%} is padding."
        )

    def _samples(self, records: Records) -> tuple[Table, np.ndarray]:
        """Return the records as a table of checked samples, and whether each has a target."""
        stored = records if holds_samples(records) and self.source.ignore_token_id == IGNORED else None
        has_target = [np.zeros(0, bool)]

        def to_store() -> Iterator[Block]:
            for block in sample_blocks(SampleReader.of(records, self.source), f"Packing {self.source.key}"):
                bounds = bounds_of(block.lengths)
                has_target.append(count_between(block.joined.targets != IGNORED, bounds[:-1], bounds[1:]) > 0)
                if stored is None:
                    yield block.columns()

        copied = table_of_blocks(to_store())
        return copied if stored is None else stored, np.concatenate(has_target)
