"""Which weights a recipe starts from, and what kind of files those are."""

import logging
from pathlib import Path

from mindtrain import hub
from mindtrain.checkpoint import rank_folders, store
from mindtrain.checkpoint.importing import ImportedWeights, open_file, tensors_in
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.mindformers_trainer import PREFIX, MindFormersTrainerWeights
from mindtrain.checkpoint.overlays import ArrayFiles, Overlaid
from mindtrain.checkpoint.results import result_at
from mindtrain.checkpoint.sources import RandomWeights, WeightSource, require_shapes, specs_of
from mindtrain.checkpoint.tensor_file import StoredTensor
from mindtrain.config.files import read_recipe
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MissingInput
from mindtrain.models.base import SETTINGS_KEY, Model, ModelConfig

logger = logging.getLogger(__name__)


def starting_weights(recipe: Recipe, config: ModelConfig, model: Model, fetch: bool = True) -> WeightSource:
    """Open the weights, and check their names and shapes against the model. No tensor is read yet.

    Without `fetch`, nothing is downloaded or merged.
    """
    files = config.array_files()
    weights = _named_weights(recipe, config, model, fetch)
    if absent := getattr(weights, "absent", ()):
        if not recipe.trains:
            raise InputError(
                f"load_checkpoint: {weights.description} lacks {', '.join(absent)}, "
                "which only training can start at random."
            )
        weights = Overlaid(weights, RandomWeights(model, recipe.seed), absent)
    if files and isinstance(weights, Checkpoint):
        logger.warning(
            f"{next(iter(files.values()))[0]} is not used: {weights.description} has trained tables of its own."
        )
        return weights
    return Overlaid(weights, ArrayFiles(model, files), list(files)) if files else weights


def _named_weights(recipe: Recipe, config: ModelConfig, model: Model, fetch: bool) -> WeightSource:
    named = {
        "load_checkpoint": "" if _is_only_for_resuming(recipe) else recipe.load_checkpoint,
        f"{SETTINGS_KEY}.checkpoint_name_or_path": config.checkpoint_name_or_path,
        "pretrained_model_dir": recipe.pretrained_model_dir,
    }
    key = next((key for key, name in named.items() if name), None)
    if key is None:
        if recipe.run_mode != "train":
            raise MissingInput(
                f"load_checkpoint: run_mode {recipe.run_mode} needs weights. To start at random, use train."
            )
        return RandomWeights(model, recipe.seed)
    if not recipe.trains:
        _require_clear_choice(recipe, key, named[key])
    path = Path(named[key]).expanduser()
    if not path.exists():
        if not fetch and hub.is_hub_name(named[key]):
            raise NotFetched(
                f"{key}: '{named[key]}' is not a local path, so a run will look for its weights on the hub."
            )
        path = hub.model_folder(named[key], hub.WEIGHT_FILES, key)
    if source := _open(path, recipe, model, fetch):
        return source
    if pickles := sorted(file for pattern in ("*.bin", "*.pt", "*.pth") for file in path.glob(pattern)):
        raise InputError(
            f"{key}: {pickles[0]} is a PyTorch pickle, which is never opened here. Convert it to safetensors."
        )
    problem = f"{key}: {path} holds no weights: no complete checkpoint, no safetensors and no .ckpt file."
    if key != "pretrained_model_dir":
        raise MissingInput(problem)
    if recipe.run_mode == "train":
        return RandomWeights(model, recipe.seed)
    raise NotFetched(f"{problem} To start at random, use run_mode train.")


class _StartingCheckpoint(Checkpoint):
    """A starting checkpoint need not match as a resumed one must: a reward model may start from a language model's."""

    def __init__(self, folder: Path, model: Model) -> None:
        super().__init__(folder)
        specs, spare = specs_of(model), model.replaced_weights
        found = {name: shape for name, shape in self.weights_for(model).items() if name not in spare}
        self.absent = [name for name, spec in specs.items() if spec.is_new and name not in found]
        if self.absent:
            require_shapes({name: spec.shape for name, spec in specs.items() if name not in self.absent}, found, folder)
        else:
            self.fitted_to(model)


class NotFetched(MissingInput):
    """The weights have yet to be downloaded or merged. The recipe may be right, so `check` only notes this."""


def _is_only_for_resuming(recipe: Recipe) -> bool:
    """Whether load_checkpoint names where this run's own checkpoints will be, before there is one."""
    path = Path(recipe.load_checkpoint).expanduser()
    resumes = recipe.resume_training and recipe.trains and recipe.load_checkpoint
    return bool(resumes) and store.is_within(path, recipe.output_path) and not holds_other_weights(path)


def holds_other_weights(path: Path) -> bool:
    """Whether this is a model's file or folder. Its own weights win over any checkpoint that was saved inside it."""
    if store.is_complete(path) or store.is_unfinished(path) or store.lacks_manifest(path):
        return False
    patterns = ("*.safetensors", "*.ckpt", "pytorch_model*.bin", "rank_*")
    return path.is_file() or any(file for pattern in patterns for file in path.glob(pattern))


def last_run_named(output_dir: Path, key: str, path: Path) -> bool:
    """Whether the recipe of the last run in `output_dir` had this path under `key`."""
    named = read_recipe(file) if (file := output_dir / store.RECIPE).is_file() else {}
    for part in key.split("."):
        named = named.get(part, {})
    return bool(named) and path.resolve() == Path(str(named)).expanduser().resolve()


def _require_clear_choice(recipe: Recipe, key: str, name: str) -> None:
    """A training recipe names its starting weights, but a user who evaluates with it may mean the trained ones."""
    output = recipe.output_path
    path, trained = Path(name).expanduser(), store.checkpoints_at(output)
    is_the_result = store.is_within(path, output) and not holds_other_weights(path)
    if trained and last_run_named(output, key, path) and not is_the_result:
        as_before = "another --output_dir" if key == "load_checkpoint" else f"--load_checkpoint {name}"
        raise InputError(
            f"load_checkpoint: which weights are meant? {key} names those that training started from, and "
            f"{trained[0]} is its result. Give --load_checkpoint {trained[0].parent} for the result, "
            f"or {as_before} for the starting weights."
        )


def _weights_in(model: Model, tensors: dict[str, StoredTensor], where: Path) -> WeightSource:
    is_from_their_trainer = any(name.startswith(PREFIX) for name in tensors)
    return (MindFormersTrainerWeights if is_from_their_trainer else ImportedWeights)(model, tensors, where)


def _open(path: Path, recipe: Recipe, model: Model, fetch: bool) -> WeightSource | None:
    if path.is_file():
        return _weights_in(model, open_file(path), path)
    if not holds_other_weights(path) and (folder := result_at(path)):
        return _StartingCheckpoint(folder, model)
    if store.is_unfinished(path) or store.lacks_manifest(path):
        raise InputError(f"{path} has no manifest: the checkpoint was never completed, or was copied in part.")
    if not (files := rank_folders.rank_files(path)):
        return _weights_in(model, tensors, path) if (tensors := tensors_in(path)) else None
    if recipe.src_strategy_path_or_dir:
        if not fetch:
            raise NotFetched(f"The {len(files)} ranks' files in {path} are merged, and checked, when a run starts.")
        return _weights_in(
            model, tensors_in(rank_folders.merged(files, recipe.src_strategy_path_or_dir, recipe.output_path)), path
        )
    first = next(iter(files.values()))
    try:
        return _weights_in(model, open_file(first), first)
    except InputError as error:
        hint = [f"src_strategy_path_or_dir: if the ranks in {path} hold slices, name their strategy files."]
        raise InputError(*error.problems, *hint * (len(files) > 1)) from None
