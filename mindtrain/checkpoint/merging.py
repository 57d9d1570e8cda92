"""A model's weights with its adapter folded into them."""

import numpy as np

from mindtrain.adapters.sites import Target, is_head_tied, sites_of, targets_among
from mindtrain.checkpoint.sources import WeightSource
from mindtrain.checkpoint.vocabulary import TABLES, Wrapping
from mindtrain.models.adaptation import EMBEDDING, HEAD, Adaptation, new_rows_of, table_of
from mindtrain.models.base import Model
from mindtrain.parallel.slices import Region


class MergedWeights(Wrapping):
    """`under` has the added weights too. A tied head is read under an untied one's name."""

    def __init__(self, under: WeightSource, model: Model, plan: Adaptation) -> None:
        super().__init__(under)
        sites = sites_of(model)
        self.plan, self.is_tied = plan, is_head_tied(model, sites)
        self.absent = getattr(under, "absent", ())
        self.targets: dict[str, list[Target]] = {}
        for target in targets_among(sites, plan.targets):
            self.targets.setdefault(target.site.weight, []).append(target)
        self.unties = self.is_tied and not self.targets.keys().isdisjoint(TABLES)
        """Whether the adapter makes a tied head differ from the embedding."""

    def read(self, name: str, region: Region) -> np.ndarray:
        held_as = table_of(EMBEDDING) if self.is_tied and name == table_of(HEAD) else name
        values = self.under.read(held_as, region)
        if held_as in TABLES and (place := held_as.partition(".")[0]) in self.plan.new_rows:
            ids, ((start, stop), columns) = np.array(self.plan.vocabulary.new_ids), region
            within = (start <= ids) & (ids < stop)
            values[ids[within] - start] = self.under.read(new_rows_of(place), ((0, len(ids)), columns))[within]
        for target in self.targets.get(name, ()):
            self._add(target, dict(zip(target.site.axes, region)), values)
        return values

    def _add(self, target: Target, spans: dict[str, tuple[int, int]], values: np.ndarray) -> None:
        site, lora = target.site, self.plan.lora
        assert lora
        if site.slot is not None:
            if not spans["s"][0] <= site.slot < spans["s"][1]:
                return
            values = np.moveaxis(values, site.axes.index("s"), 0)[site.slot - spans["s"][0]]
        spans = spans | {"r": (0, lora.lora_rank)}
        a, b = (
            self.under.read(name, tuple(spans[axis] for axis in axes))
            for name, axes in zip((target.a, target.b), site.factor_axes)
        )
        formula = f"{','.join(site.factor_axes)}->{site.axes.replace('s', '')}"
        values += np.einsum(formula, a * np.float32(lora.scale), b, optimize=True)
