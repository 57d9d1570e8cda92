"""Starting values for token tables that differ from the base's: grown, untied, or with their new rows held apart."""

import functools

import numpy as np

from mindtrain.checkpoint.sources import WeightSource
from mindtrain.models.adaptation import EMBEDDING, HEAD, Adaptation, new_rows_of, table_of
from mindtrain.parallel.slices import Region, shape_of

TABLES = (table_of(EMBEDDING), table_of(HEAD))
_ROWS_A_BLOCK = 4096


class Wrapping:
    """A source that changes some of what another gives."""

    def __init__(self, under: WeightSource) -> None:
        self.under, self.description, self.is_pretrained = under, under.description, under.is_pretrained


class GrownTables(Wrapping):
    """A row that the base lacks starts as the mean of those it has, so that a new token is no likelier than most."""

    def __init__(self, under: WeightSource, shape: tuple[int, ...], unties: bool) -> None:
        """`shape` is that of the base's tables."""
        super().__init__(under)
        self.shape, self.unties = shape, unties
        self._mean_row = functools.cache(self._mean_of)

    def read(self, name: str, region: Region) -> np.ndarray:
        if name not in TABLES:
            return self.under.read(name, region)
        name, ((start, stop), columns) = TABLES[0] if self.unties else name, region
        if stop <= (rows := self.shape[0]):
            return self.under.read(name, region)
        values = np.empty(shape_of(region), np.float32)
        values[:] = self._mean_row(name)[slice(*columns)]
        if start < rows:
            values[: rows - start] = self.under.read(name, ((start, rows), columns))
        return values

    def _mean_of(self, name: str) -> np.ndarray:
        rows, width = self.shape
        blocks = (((start, min(start + _ROWS_A_BLOCK, rows)), (0, width)) for start in range(0, rows, _ROWS_A_BLOCK))
        return np.sum([self.under.read(name, block).sum(0, np.float64) for block in blocks], 0) / rows


class RowsApart(Wrapping):
    """Moves the new tokens' rows out of each frozen table, into the weight that trains in their place."""

    def __init__(self, under: WeightSource, plan: Adaptation) -> None:
        super().__init__(under)
        self.ids = np.array(plan.vocabulary.new_ids)
        self.tables = {new_rows_of(place): table_of(place) for place in plan.new_rows}

    def read(self, name: str, region: Region) -> np.ndarray:
        (start, stop), *rest = region
        if name in self.tables:
            ids = self.ids[start:stop]
            return self.under.read(self.tables[name], ((int(ids.min()), int(ids.max()) + 1), *rest))[ids - ids.min()]
        values = self.under.read(name, region)
        if name in self.tables.values():
            values[self.ids[(start <= self.ids) & (self.ids < stop)] - start] = 0
        return values
