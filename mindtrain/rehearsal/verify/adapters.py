"""Starting an adapter where all of its gradients can be compared."""

from dataclasses import replace

import numpy as np

from mindtrain.checkpoint.sources import RandomWeights, WeightSource
from mindtrain.checkpoint.vocabulary import Wrapping
from mindtrain.models.base import Model
from mindtrain.parallel.slices import Region

_STD = 0.05


class AdapterUnderWay(Wrapping):
    """One factor of a new adapter is zero, and so the other's gradient would be, whatever was wrong with it."""

    def __init__(self, under: WeightSource, model: Model) -> None:
        super().__init__(under)
        self.noise = RandomWeights(model, 0)
        added = ((name, spec) for name, spec in self.noise.specs.items() if spec.is_added and not spec.std)
        self.noise.specs = {name: replace(spec, std=_STD) for name, spec in added}

    def read(self, name: str, region: Region) -> np.ndarray:
        values = self.under.read(name, region)
        return values + self.noise.read(name, region) if name in self.noise.specs else values
