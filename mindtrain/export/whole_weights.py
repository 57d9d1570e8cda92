"""All of a saved model's weights, with any adapter merged into its base."""

import numpy as np

from mindtrain.checkpoint.adapted import AdaptedCheckpoint, require_same_base
from mindtrain.checkpoint.identity import share_of_total, total_of
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import Origin
from mindtrain.checkpoint.merging import MergedWeights
from mindtrain.checkpoint.opening import Opener
from mindtrain.checkpoint.sources import WeightSource, left_in_base, specs_of
from mindtrain.errors import InputError, MissingInput
from mindtrain.models.adaptation import EMBEDDING, HEAD, table_of
from mindtrain.models.base import Model, ModelConfig
from mindtrain.models.weight_table import Stored
from mindtrain.parallel.slices import Region

_BASE_FLAG = "--base"


class _Counted(AdaptedCheckpoint):
    """Adds up the base's total as its tensors are read, each of them whole."""

    shares: dict[str, int] | None = None

    def read(self, name: str, region: Region) -> np.ndarray:
        values = super().read(name, region)
        if self.shares is not None and name not in self.manifest.tensors:
            self.shares[name] = share_of_total(name, values)
        return values


class WholeWeights:
    is_pretrained = False

    def __init__(self, checkpoint: Checkpoint, model: Model, config: ModelConfig, base: str) -> None:
        self.specs, self.description, self._table = specs_of(model), checkpoint.description, model.weight_table
        self._source: WeightSource = checkpoint
        self._record, plan, self.unties = checkpoint.manifest.base, checkpoint.manifest.model.adaptation, False
        if base and not self._record:
            raise InputError(f"{_BASE_FLAG}: {checkpoint.folder} holds all of its weights, and has no base.")
        if not plan.adds_weights:
            checkpoint.require_weights_of(model)
            checkpoint.require_whole_shards()
            return
        origin = Origin(key=_BASE_FLAG, name=base) if base else None
        try:
            self._adapted = _Counted(checkpoint.folder, Opener(model, checkpoint.folder.parent.parent), config, origin)
        except MissingInput as error:
            raise MissingInput(*error.problems, f"If the base has moved, name it with {_BASE_FLAG}.") from None
        self._adapted.shares, self._of_base = {}, list(left_in_base(model, plan))
        self._source = merged = MergedWeights(self._adapted, model, plan)
        if merged.unties:
            self.unties, self.specs[table_of(HEAD)] = True, self.specs[table_of(EMBEDDING)]

    def stored_as(self, name: str) -> Stored:
        is_new_head = self.unties and name == table_of(HEAD)
        return Stored([self._table.head_names[0]]) if is_new_head else self._table.stored_as(name)

    def read(self, name: str, region: Region) -> np.ndarray:
        return self._source.read(name, region)

    def require_unchanged_base(self) -> None:
        """Call this once every weight has been read."""
        if self._record and self._adapted.shares is not None:
            total = total_of(self._adapted.shares[name] for name in self._of_base)
            require_same_base(self._record, total, self._record.total, self._adapted.origin, self._adapted.folder)
