"""Presenting several weighted datasets, or one side of a `validation_split`, as a single dataset.

A mixture is an endless numbered series of draws, and each epoch is the next `len` of them. The number of a draw alone
decides which row of which member it gives. So a resumed run needs no saved state, and in each epoch a member continues
from where it stopped in the last.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mindtrain.data.causal import FILLER, dropout_seed
from mindtrain.data.corpus.blending import locate, shares
from mindtrain.data.digests import digest_of_values
from mindtrain.data.holding_out import Part, split
from mindtrain.data.members import Members, is_sampled, refuse_size, summary_of
from mindtrain.data.source import DataSource
from mindtrain.data.summary import Summary
from mindtrain.errors import InputError
from mindtrain.rows import RowShape

logger = logging.getLogger(__name__)

_BY_TARGETS = ("target_weights", "pair_weights")
_BY_ROWS = ("row_weights", "token_weights")
"""The batch columns that are divided by the step's number of targets, and those divided by its number of rows."""
_ESTIMATE_MARGIN = 10


class Mixture:
    """A mixture has the methods of a dataset, but they take the numbers of draws in place of the indices of rows."""

    def __init__(self, source: DataSource, members: Members, shuffles: bool) -> None:
        self.source, self.loader, self.shuffles = source, members, shuffles
        self.parts: list[Part] = []
        self.counts: list[int] = []
        """How many rows of an epoch each part gives."""
        self.held_out: list[Part] = []
        # `expect` is defined only if a member has it, because the training feed checks for the attribute.
        if any(hasattr(dataset, "expect") for dataset in members.datasets.values()):
            self.expect = self._expect

    @property
    def shape(self) -> RowShape:
        return self.loader.shape

    @shape.setter
    def shape(self, shape: RowShape) -> None:
        self.loader.reshape(shape)

    def load(self) -> None:
        self.loader.load()
        key, section, datasets = self.source.key, self.source.section, self.loader.datasets
        if section.mix:
            _require_named_columns(self._blank_batch(1), key)
        self.source.summary.restore(_in_all([each for dataset in datasets.values() if (each := summary_of(dataset))]))
        self.parts, self.held_out = split(datasets, section.validation_split)
        self.counts = self._counts_by_weight()
        # Two orders are kept, because one step may span the end of one pass over a member and the start of the next.
        self._orders = [functools.lru_cache(2)(self._order_of_pass) for _ in self.parts]
        for part, count in zip(self.parts, self.counts) if section.mix else ():
            logger.info(f"{part.key}: {describe_member(part.size, count / len(self), count / part.size)}")

    def _counts_by_weight(self) -> list[int]:
        key, section, sizes = self.source.key, self.source.section, [part.size for part in self.parts]
        weights = [member.weight or size for member, size in zip(section.mix, sizes)] or sizes
        if section.rows_per_epoch:
            counts = shares(weights, section.rows_per_epoch)
        else:
            # The epoch is the shortest that has every row of every member.
            rows_a_weight = max(size / weight for size, weight in zip(sizes, weights))
            counts = [round(weight * rows_a_weight) for weight in weights]
        is_estimated = any(is_sampled(part.dataset) for part in self.parts)
        for part, count in zip(self.parts, counts):
            if not count:
                refuse_size(
                    f"{part.key}.weight: it would get none of the {sum(counts):,} rows of an epoch. "
                    f"Raise it, or {key}.rows_per_epoch.",
                    is_estimated,
                )
            if (passes := count / part.size) > section.max_passes:
                refuse_size(
                    f"{part.key}.weight: its {part.size:,} row(s) would come {passes:,.1f} times in each epoch, to "
                    f"make {count / sum(counts):.1%} of its {sum(counts):,} rows. Lower the weight, shorten the epoch "
                    f"with {key}.rows_per_epoch, or raise {key}.max_passes from {section.max_passes:,}.",
                    is_estimated and passes < _ESTIMATE_MARGIN * section.max_passes,
                )
        return counts

    def __len__(self) -> int:
        return sum(self.counts)

    def fingerprint(self) -> str:
        """Hash the mixture.

        The counts cover the weights, and a part's size decides which of the member's rows are held out.
        """
        members = [(part.dataset.fingerprint(), part.size, self._is_shuffled(part)) for part in self.parts]
        return digest_of_values("mixture", members, self.counts)

    def _is_shuffled(self, part: Part) -> bool:
        return self.shuffles and bool(part.dataset.loader.shuffle)

    def _order_of_pass(self, index: int, passes: int) -> np.ndarray:
        return np.random.RandomState([self.source.seed, passes, index]).permutation(self.parts[index].size)

    def find(self, draw: int) -> tuple[int, int]:
        """Return which part a draw is from, and which row of that part's dataset it is."""
        epoch, place = divmod(int(draw), len(self))
        index, number = locate(place, self.counts)
        part = self.parts[index]
        passes, place = divmod(epoch * self.counts[index] + number, part.size)
        return index, part.row(int(self._orders[index](index, passes)[place]) if self._is_shuffled(part) else place)

    def _rows_by_part(self, draws: Sequence[int] | np.ndarray) -> dict[int, np.ndarray]:
        rows: dict[int, list[int]] = {}
        for index, row in (self.find(draw) for draw in draws if draw != FILLER):
            rows.setdefault(index, []).append(row)
        return {index: np.array(own) for index, own in rows.items()}

    def show(self, row: int) -> str:
        index, own = self.find(row)
        return self.parts[index].dataset.show(own)

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        counts = [self.parts[index].dataset.count(own) for index, own in self._rows_by_part(rows).items()]
        return sum(targets for targets, _ in counts), sum(tokens for _, tokens in counts)

    def _expect(self, rows: Sequence[int]) -> None:
        with self.loader.reading:
            for index, own in self._rows_by_part(rows).items():
                self.parts[index].dataset.expect(own.tolist())

    def batch(self, rows: Sequence[int], step_rows: np.ndarray, step: int | None = None) -> Any:
        """Return a batch.

        Each member builds its own rows, with loss weights for its own part of the step, and those weights are then
        rescaled to the whole step.
        """
        of_step = self._rows_by_part(step_rows)
        with self.loader.reading:
            if not of_step:
                return self._blank_batch(len(rows))
            # A padding row is the same from any member, so it is taken from one that is in this step.
            found = [(next(iter(of_step)), FILLER) if draw == FILLER else self.find(draw) for draw in rows]
            indices, own_rows = np.array(found).T
            slots = {index: np.flatnonzero(indices == index) for index in np.unique(indices).tolist()}
            batches = {
                index: self.parts[index].dataset.batch(own_rows[own], of_step[index], step)
                for index, own in slots.items()
            }
            batch = next(iter(batches.values()))
            if len(of_step) > 1:
                batch = _joined(list(self._rescaled(batches, of_step)), list(slots.values()))
        return batch if step is None else self._with_seeds(batch, rows, step)

    def _blank_batch(self, rows: int) -> Any:
        """Return a batch of padding rows. This works before `load`, because a rehearsal loads no data."""
        dataset = next(iter(self.loader.datasets.values()))
        dataset.shape = self.shape
        return dataset.batch(np.full(rows, FILLER), np.zeros(0, int), None)

    def _rescaled(self, batches: dict[int, Any], of_step: dict[int, np.ndarray]) -> Iterator[Any]:
        targets = {index: self.parts[index].dataset.count(own)[0] for index, own in of_step.items()}
        all_targets, all_rows = max(sum(targets.values()), 1), sum(map(len, of_step.values()))
        for index, batch in batches.items():
            scales = dict.fromkeys(_BY_TARGETS, targets[index] / all_targets)
            scales |= dict.fromkeys(_BY_ROWS, len(of_step[index]) / all_rows)
            columns = {name: column for name, column in batch._asdict().items() if name in scales}
            yield batch._replace(**{name: (old * scales[name]).astype(old.dtype) for name, old in columns.items()})

    def _with_seeds(self, batch: Any, draws: Sequence[int], step: int) -> Any:
        """Seed dropout by the draw.

        A member seeds it by the row, so a row that comes twice in a step would get the same mask twice.
        """
        if not hasattr(batch, "seeds"):
            return batch
        seeds = [0 if draw == FILLER else dropout_seed(self.source.seed, step, int(draw)) for draw in draws]
        each = np.repeat(np.array(seeds, batch.seeds.dtype), batch.seeds.size // len(draws))
        return batch._replace(seeds=each.reshape(batch.seeds.shape))


class HeldOut(Mixture):
    """The rows that are held out of the mixture `rest`. Each comes once, whatever the members' weights."""

    def __init__(self, rest: Mixture) -> None:
        super().__init__(rest.source, rest.loader, shuffles=False)
        self.rest = rest

    def load(self) -> None:
        if not self.rest.parts:
            self.rest.load()
        self.parts = self.rest.held_out
        self.counts = [part.size for part in self.parts]


def describe_member(rows: int, share: float, passes: float) -> str:
    return f"{rows:,} rows, which make {share:.1%} of an epoch in {passes:,.3g} pass(es)."


def _joined(batches: list[Any], slots: list[np.ndarray]) -> Any:
    """Put each batch's rows into their slots. A row of a dataset may be several rows of a batch, as a pair is."""
    order = np.argsort(np.concatenate(slots))

    def column(parts: Sequence[np.ndarray]) -> np.ndarray:
        whole = np.concatenate(parts)
        return whole.reshape(len(order), -1)[order].reshape(whole.shape)

    return batches[0]._make(map(column, zip(*batches)))


def _require_named_columns(batch: Any, key: str) -> None:
    if not set(getattr(batch, "_fields", ())) & {*_BY_TARGETS, *_BY_ROWS}:
        raise InputError(
            f"{key}_task.type: to be mixed, its batches must be named tuples with weights as in mindtrain.rows.Batch."
        )


def _in_all(summaries: list[Summary]) -> Summary:
    """Return the members' summaries as one, of all the records that were read."""
    total = Summary()
    for summary in summaries:
        for name in ("records", "forms", "unused_fields", "dropped", "cut", "lengths", "rows", "tokens", "targets"):
            setattr(total, name, getattr(total, name) + getattr(summary, name))
        total.first_dropped = summary.first_dropped | total.first_dropped
        total.seq_length = summary.seq_length
    if any(summary.share_read < 1 for summary in summaries):
        read = np.array([max(summary.records, 1) for summary in summaries])
        total.share_read = float(read.sum() / (read / [summary.share_read for summary in summaries]).sum())
    return total
