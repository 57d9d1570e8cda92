"""The weights of an adapted model: a base, and what was added to it. A checkpoint of LoRA holds only the latter."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mindtrain.adapters.sites import sites_of
from mindtrain.checkpoint.identity import fingerprint
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import BaseRecord, Origin
from mindtrain.checkpoint.opening import Opener
from mindtrain.checkpoint.overlays import ArrayFiles, Overlaid
from mindtrain.checkpoint.peft_weights import PeftWeights
from mindtrain.checkpoint.sources import RandomWeights, WeightSource, left_in_base, require_shapes, specs_of
from mindtrain.checkpoint.vocabulary import TABLES, GrownTables, RowsApart, Wrapping
from mindtrain.errors import InputError, MissingInput
from mindtrain.models.adaptation import EMBEDDING, HEAD, Adaptation, table_of
from mindtrain.models.base import Model, ModelConfig
from mindtrain.parallel.slices import Region


class Base(Wrapping):
    """A model's own weights, at the sizes that it has now."""

    def __init__(self, opener: Opener, origin: Origin, config: ModelConfig, plan: Adaptation) -> None:
        model, vocabulary = opener.model, plan.vocabulary
        specs = {name: spec for name, spec in specs_of(model).items() if not spec.is_added}
        specs = {name: spec for name, spec in specs.items() if not (vocabulary.unties and name == table_of(HEAD))}
        smaller = {
            name: replace(spec, shape=(vocabulary.base_size, spec.shape[1]))
            for name, spec in specs.items()
            if vocabulary.base_size and name in TABLES
        }
        try:
            self.files, specs = opener.open(origin, specs | smaller), specs | smaller
        except InputError as error:
            if not smaller:
                raise
            try:  # They may be the result of a run that has grown the tables already.
                self.files = opener.open(origin, specs)
            except InputError:
                raise error from None
        self.origin, self.absent = _lasting(origin, self.files), list(getattr(self.files, "absent", ()))
        source = self.files
        if (arrays := config.array_files()) and not isinstance(source, Checkpoint):
            source = Overlaid(source, ArrayFiles(model, arrays), list(arrays))
        if smaller or vocabulary.unties:
            source = GrownTables(source, specs[table_of(EMBEDDING)].shape, vocabulary.unties)
        super().__init__(source)

    def read(self, name: str, region: Region) -> np.ndarray:
        return self.under.read(name, region)


def _lasting(origin: Origin, opened: WeightSource) -> Origin:
    """Return an origin that means the same files from another working folder, and after newer checkpoints are saved."""
    if isinstance(opened, RandomWeights):
        return Origin(seed=origin.seed)
    path = opened.folder if isinstance(opened, Checkpoint) else Path(origin.name).expanduser()
    strategy = origin.strategy and str(Path(origin.strategy).expanduser().resolve())
    return Origin(key=origin.key, name=str(path.resolve()) if path.exists() else origin.name, strategy=strategy)


class StartingAdapter(Wrapping):
    """A base with new added weights, which leave what it computes as it is, or with those of `imported`."""

    def __init__(
        self, base: WeightSource, origin: Origin, model: Model, seed: int, imported: PeftWeights | None
    ) -> None:
        plan = model.adaptation
        if imported and imported.whole:
            base = Overlaid(base, imported.whole, imported.whole.specs)
        super().__init__(RowsApart(base, plan))
        self.origin, self.imported, self.random = origin, imported, RandomWeights(model, seed)
        if plan.lora:
            self.description += f", and {f'the adapter in {imported.folder}' if imported else 'an untrained adapter'}"

    def read(self, name: str, region: Region) -> np.ndarray:
        if self.imported and name in self.imported.added:
            return self.imported.read(name, region)
        return (self.random if name.endswith((".lora_a", ".lora_b")) else self.under).read(name, region)


def require_same_base(record: BaseRecord, found: str, expected: str, origin: Origin, checkpoint: Path) -> None:
    """`found` is a checksum of the weights at `origin`."""
    if found != expected:
        was, now = (each.name or "random weights" for each in (record.origin, origin))
        differ = f"{now} has changed since" if was == now else f"those of {now} differ"
        raise InputError(
            f"{origin.key or 'pretrained_model_dir'}: the adapter in {checkpoint} was trained on the base {was}, and "
            f"{differ}. Name the same base, or an unchanged copy of it."
        )


class AdaptedCheckpoint(Checkpoint):
    """Gives every weight: its own, and those of its base."""

    def __init__(self, folder: Path, opener: Opener, config: ModelConfig, origin: Origin | None = None) -> None:
        """`origin` says where the base is, if that is not where it was."""
        super().__init__(folder)
        model, record, plan = opener.model, self.manifest.base, self.manifest.model.adaptation
        specs, own = specs_of(model), self.weights_for(model)
        known = {site.name for site in sites_of(model)} | {HEAD}
        added = {name for name in own if name.endswith(".new_rows") or name.rpartition(".lora_")[0] in known}
        own = {name: shape for name, shape in own.items() if name not in (*added, *model.replaced_weights)}
        # Without a base, it must have all of the model's own weights.
        optional = {name for name, spec in specs.items() if record or spec.is_added or spec.is_new} - own.keys()
        require_shapes({name: spec.shape for name, spec in specs.items() if name not in optional}, own, folder)
        self.require_whole_shards()
        self.absent = [name for name, spec in specs.items() if spec.is_new and name not in own]
        self.base: WeightSource | None = None
        if record:
            origin = (origin or record.origin).model_copy(update={"seed": record.origin.seed})
            try:
                base = Base(replace(opener, may_be_random=not record.origin.key), origin, config, plan)
            except MissingInput as error:
                raise type(error)(*error.problems, f"{folder} holds only an adapter, and needs that base.") from None
            self.origin, self.base = base.origin, RowsApart(base, plan)
            self.description = f"{folder}, an adapter on {base.description}"
            self._require_same_base(record, model)

    def _require_same_base(self, record: BaseRecord, model: Model) -> None:
        # A task with a head of its own takes less of the base than the adapter did, so the two cannot be compared.
        if self.absent:
            raise InputError(
                f"load_checkpoint: {self.folder} is an adapter for another task. Merge it with `mindtrain export`, "
                "and start from that folder."
            )
        found = fingerprint(self, left_in_base(model, self.manifest.model.adaptation))
        require_same_base(record, found, record.fingerprint, self.origin, self.folder)

    def read(self, name: str, region: Region) -> np.ndarray:
        if self.base is None or name in self.manifest.tensors:
            return super().read(name, region)
        return self.base.read(name, region)
