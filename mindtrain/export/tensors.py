"""A checkpoint's weights under their Hugging Face names and layouts, read one at a time."""

from collections.abc import Callable

import numpy as np

from mindtrain.checkpoint.sources import Specs, WeightSource
from mindtrain.errors import InputError
from mindtrain.layers.weights import Role
from mindtrain.models.weight_table import Export, Stored
from mindtrain.parallel.slices import whole

_FLOAT16_MAX = 65504


class ExportedTensors:
    def __init__(
        self, source: WeightSource, specs: Specs, stored_as: Callable[[str], Stored], plan: Export, fits_float16: bool
    ) -> None:
        self._source, self._plan, self._fits_float16 = source, plan, fits_float16
        self._specs, self._stored_as = specs, stored_as
        self._ours: dict[str, str] = {}
        self._unstacked: dict[str, np.ndarray] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        joined_in = {name: theirs for theirs, joined in plan.joined.items() for name in joined.weights}
        for name, spec in self._specs.items():
            if name in joined_in:
                joined = plan.joined[joined_in[name]]
                shape = (len(joined.weights) * spec.shape[0], *spec.shape[1:])
                self.shapes[joined_in[name]] = shape[::-1] if joined.transposed else shape
            else:
                stored = self._stored_as(name)
                self._ours |= dict.fromkeys(stored.names, name)
                self.shapes |= dict.fromkeys(stored.names, stored.unstack(spec.shape)[1])
        for theirs, members in (pair for pair in plan.concatenated.items() if pair[1][0] in self.shapes):
            shapes = [self.shapes.pop(member) for member in members]
            self.shapes[theirs] = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        self.shapes |= {copy: self.shapes[name] for copy, name in plan.copies.items() if name in self.shapes}
        self.kept_wide = {theirs for theirs, name in self._ours.items() if self._specs[name].role is Role.STATE}
        """These stay in float32, because 16 bits would round a router's bias by more than many steps move it."""

    def fetch(self, theirs: str) -> np.ndarray:
        if theirs in self._plan.concatenated:
            return np.concatenate([self._single(member) for member in self._plan.concatenated[theirs]])
        theirs = self._plan.copies.get(theirs, theirs)
        return self._joined(theirs) if theirs in self._plan.joined else self._single(theirs)

    def _joined(self, theirs: str) -> np.ndarray:
        joined = self._plan.joined[theirs]
        members = [self._read(name) for name in joined.weights]
        values = np.stack([member.reshape(joined.groups, -1) for member in members], 1).reshape(
            -1, *members[0].shape[1:]
        )
        return values.T if joined.transposed else values

    def _single(self, theirs: str) -> np.ndarray:
        if theirs not in self._unstacked:
            stored, values = self._stored_as(self._ours[theirs]), self._read(self._ours[theirs])
            stack = values if stored.axes is None else values.transpose(np.argsort(stored.axes))
            places = np.ndindex(stored.unstack(values.shape)[0])
            self._unstacked.update(zip(stored.names, (stack[place] for place in places)))
        return self._unstacked.pop(theirs)

    def _read(self, name: str) -> np.ndarray:
        values = self._source.read(name, whole(self._specs[name].shape))
        values *= self._plan.factors.get(name, 1.0)
        if self._fits_float16 and max(values.max(), -values.min()) > _FLOAT16_MAX:
            raise InputError(f"{name} has values too large for float16. Export with --dtype bfloat16.")
        return values
