"""The weights that MindFormers' Trainer saves for one of our models: our own tensors, under a prefix."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mindtrain.checkpoint.sources import Specs, require_shapes
from mindtrain.checkpoint.tensor_file import StoredTensor
from mindtrain.parallel.slices import Region, as_index

PREFIX = "mindtrain."


class MindFormersTrainerWeights:
    is_pretrained = False

    def __init__(self, tensors: Mapping[str, StoredTensor], where: Path, specs: Specs) -> None:
        self.tensors, self.description = tensors, str(where)
        needed = {PREFIX + name: spec.shape for name, spec in specs.items()}
        require_shapes(needed, {name: tensors[name].shape for name in tensors if name.startswith(PREFIX)}, where)

    def read(self, name: str, region: Region) -> np.ndarray:
        return self.tensors[PREFIX + name].read(as_index(region))
