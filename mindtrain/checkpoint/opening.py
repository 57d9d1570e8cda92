"""Opening the files that a recipe names as its weights, whatever kind they are. No tensor is read yet."""

from dataclasses import dataclass
from pathlib import Path

from mindtrain import hub
from mindtrain.checkpoint import rank_folders, store
from mindtrain.checkpoint.importing import ImportedWeights, open_file, tensors_in
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import Origin
from mindtrain.checkpoint.mindformers_trainer import PREFIX, MindFormersTrainerWeights
from mindtrain.checkpoint.results import result_at
from mindtrain.checkpoint.sources import RandomWeights, Specs, WeightSource, require_shapes
from mindtrain.checkpoint.tensor_file import StoredTensor
from mindtrain.errors import InputError, MissingInput
from mindtrain.models.base import Model


class NotFetched(MissingInput):
    """The weights have yet to be downloaded or merged. The recipe may be right, so `check` only notes this."""


def holds_other_weights(path: Path) -> bool:
    """Whether this is a model's file or folder. Its own weights win over any checkpoint that was saved inside it."""
    if store.is_complete(path) or store.is_unfinished(path) or store.lacks_manifest(path):
        return False
    patterns = ("*.safetensors", "*.ckpt", "pytorch_model*.bin", "rank_*")
    return path.is_file() or any(file for pattern in patterns for file in path.glob(pattern))


def checkpoint_named(name: str) -> Path | None:
    """Return the folder of the checkpoint that a path means, if it means one."""
    path = Path(name).expanduser()
    return result_at(path) if name and path.is_dir() and not holds_other_weights(path) else None


class _StartingCheckpoint(Checkpoint):
    """A starting checkpoint need not match as a resumed one must: a reward model may start from a language model's."""

    def __init__(self, folder: Path, model: Model, specs: Specs) -> None:
        super().__init__(folder)
        found = {name: shape for name, shape in self.weights_for(model).items() if name not in model.replaced_weights}
        self.absent = [name for name, spec in specs.items() if spec.is_new and name not in found]
        require_shapes({name: spec.shape for name, spec in specs.items() if name not in self.absent}, found, folder)
        self.require_whole_shards()


@dataclass(frozen=True)
class Opener:
    model: Model
    scratch: Path
    """Where the files of several ranks are merged."""
    fetches: bool = True
    """Without this, nothing is downloaded or merged."""
    may_be_random: bool = False
    """Whether a pretrained_model_dir may hold only a config."""

    def open(self, origin: Origin, specs: Specs) -> WeightSource:
        """Check that the files have `specs`, by name and shape, and nothing else that matters."""
        key, path = origin.key, Path(origin.name).expanduser()
        if not key:
            return RandomWeights(self.model, origin.seed)
        if not path.exists():
            if not self.fetches and hub.is_hub_name(origin.name):
                raise NotFetched(
                    f"{key}: '{origin.name}' is not a local path, so a run will look for its weights on the hub."
                )
            path = hub.model_folder(origin.name, hub.WEIGHT_FILES, key)
        if source := self._at(path, origin.strategy, specs):
            return source
        if pickles := sorted(file for pattern in ("*.bin", "*.pt", "*.pth") for file in path.glob(pattern)):
            raise InputError(
                f"{key}: {pickles[0]} is a PyTorch pickle, which is never opened here. Convert it to safetensors."
            )
        problem = f"{key}: {path} holds no weights: no complete checkpoint, no safetensors and no .ckpt file."
        if key != "pretrained_model_dir":
            raise MissingInput(problem)
        if self.may_be_random:
            return RandomWeights(self.model, origin.seed)
        raise NotFetched(f"{problem} To start at random, use run_mode train.")

    def _in(self, tensors: dict[str, StoredTensor], where: Path, specs: Specs) -> WeightSource:
        if any(name.startswith(PREFIX) for name in tensors):
            return MindFormersTrainerWeights(tensors, where, specs)
        return ImportedWeights(self.model, tensors, where, specs)

    def _at(self, path: Path, strategy: str, specs: Specs) -> WeightSource | None:
        if path.is_file():
            return self._in(open_file(path), path, specs)
        if folder := checkpoint_named(str(path)):
            return _StartingCheckpoint(folder, self.model, specs)
        if store.is_unfinished(path) or store.lacks_manifest(path):
            raise InputError(f"{path} has no manifest: the checkpoint was never completed, or was copied in part.")
        if not (files := rank_folders.rank_files(path)):
            return self._in(tensors, path, specs) if (tensors := tensors_in(path)) else None
        if strategy:
            if not self.fetches:
                raise NotFetched(f"The {len(files)} ranks' files in {path} are merged, and checked, when a run starts.")
            return self._in(tensors_in(rank_folders.merged(files, strategy, self.scratch)), path, specs)
        first = next(iter(files.values()))
        try:
            return self._in(open_file(first), first, specs)
        except InputError as error:
            hint = [f"src_strategy_path_or_dir: if the ranks in {path} hold slices, name their strategy files."]
            raise InputError(*error.problems, *hint * (len(files) > 1)) from None
