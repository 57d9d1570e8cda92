"""Which weights a recipe starts from."""

import logging
from pathlib import Path

from mindtrain.checkpoint import run_files, store
from mindtrain.checkpoint.adapted import AdaptedCheckpoint, Base, StartingAdapter
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import MANIFEST, BaseRecord, Manifest, Origin, read_manifest
from mindtrain.checkpoint.merging import MergedWeights
from mindtrain.checkpoint.opening import Opener, checkpoint_named, holds_other_weights
from mindtrain.checkpoint.overlays import Overlaid
from mindtrain.checkpoint.peft_weights import PeftWeights
from mindtrain.checkpoint.sources import RandomWeights, WeightSource
from mindtrain.config.files import read_recipe
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MissingInput
from mindtrain.models.base import SETTINGS_KEY, Model
from mindtrain.models.selection import ModelChoice

logger = logging.getLogger(__name__)


def starting_weights(
    recipe: Recipe, choice: ModelChoice, model: Model, fetch: bool = True, resumed_base: BaseRecord | None = None
) -> WeightSource:
    """Open the weights, and check their names and shapes against the model. Few values are read yet.

    Without `fetch`, nothing is downloaded or merged. `resumed_base` is that of the adapter that the run resumes.
    """
    config, origins = choice.config, _named_origins(recipe, choice)
    opener = Opener(model, recipe.output_path, fetch, may_be_random=recipe.run_mode == "train")
    if origins and not recipe.trains:
        _require_clear_choice(recipe, origins[0].key, origins[0].name)
    folder = checkpoint_named(origins[0].name) if origins else None
    if folder and (manifest := read_manifest(folder / MANIFEST)).model.adaptation.adds_weights:
        origin = _origin_of_base(origins[1:], manifest.base) if manifest.base else None
        _require_same_additions(model, folder, manifest)
        checkpoint = AdaptedCheckpoint(folder, opener, config, origin)
        return _with_absent(checkpoint if model.adaptation.adds_weights else _merged(checkpoint, model), recipe, model)

    if resumed_base:
        origins = [_origin_of_base(origins, resumed_base)]
    if not origins and recipe.run_mode != "train":
        raise MissingInput(f"load_checkpoint: run_mode {recipe.run_mode} needs weights. To start at random, use train.")
    base = Base(opener, origins[0] if origins else Origin(seed=recipe.seed), config, model.adaptation)
    if (files := config.array_files()) and isinstance(base.files, Checkpoint):
        logger.warning(
            f"{next(iter(files.values()))[0]} is not used: {base.description} has trained tables of its own."
        )
    imported = PeftWeights(choice.adapter, model) if choice.adapter else None
    absent = [name for name in base.absent if not (imported and imported.whole and name in imported.whole.specs)]
    weights = _with_absent(base.under, recipe, model, absent)
    return (
        StartingAdapter(weights, base.origin, model, recipe.seed, imported)
        if model.adaptation.adds_weights
        else weights
    )


def checkpoint_behind(weights: WeightSource | None) -> Checkpoint | None:
    """Return the checkpoint that starting weights come from, if they do."""
    if weights is None or isinstance(weights, Checkpoint):
        return weights
    return checkpoint_behind(getattr(weights, "under", None))


def _named_origins(recipe: Recipe, choice: ModelChoice) -> list[Origin]:
    """Return the weights that the recipe names, with those that win first."""
    named = {
        "load_checkpoint": "" if _is_only_for_resuming(recipe) else recipe.load_checkpoint,
        f"{SETTINGS_KEY}.checkpoint_name_or_path": choice.config.checkpoint_name_or_path,
        "pretrained_model_dir": recipe.pretrained_model_dir,
    }
    strategy = recipe.src_strategy_path_or_dir
    return [Origin(key=key, name=name, seed=recipe.seed, strategy=strategy) for key, name in named.items() if name]


def _origin_of_base(named: list[Origin], record: BaseRecord) -> Origin:
    """The recipe says where an adapter's base is, unless load_checkpoint named the base and now names the adapter."""
    keys = [origin.key for origin in named]
    is_displaced = record.origin.key == "load_checkpoint" and "load_checkpoint" not in keys
    if not named or (is_displaced and Path(record.origin.name).exists()):
        return record.origin
    return named[0].model_copy(update={"seed": record.origin.seed})


def _require_same_additions(model: Model, folder: Path, manifest: Manifest) -> None:
    if model.adaptation.adds_weights and (differences := model.adaptation.differences_from(manifest.model.adaptation)):
        raise InputError(
            *differences,
            f"load_checkpoint: {folder} holds an adapter that differs from the recipe's as above. Give the keys that "
            "it was trained with; or merge it with `mindtrain export`, and start from that folder.",
        )


def _merged(checkpoint: AdaptedCheckpoint, model: Model) -> WeightSource:
    merged = MergedWeights(checkpoint, model, checkpoint.manifest.model.adaptation)
    if merged.unties:
        raise InputError(
            f"pet_config: {checkpoint.folder} adapts a tied head or embedding, which one table cannot hold. Give the "
            "pet_config that it was trained with; or merge it with `mindtrain export`, and use that folder."
        )
    return merged


def _with_absent(weights: WeightSource, recipe: Recipe, model: Model, absent: list[str] | None = None) -> WeightSource:
    """Start the weights that the files lack, such as a reward head, at random."""
    if not (absent := getattr(weights, "absent", []) if absent is None else absent):
        return weights
    if not recipe.trains:
        raise InputError(
            f"load_checkpoint: {weights.description} lacks {', '.join(absent)}, "
            "which only training can start at random."
        )
    return Overlaid(weights, RandomWeights(model, recipe.seed), absent)


def _is_only_for_resuming(recipe: Recipe) -> bool:
    """Whether load_checkpoint names where this run's own checkpoints will be, before there is one."""
    path = Path(recipe.load_checkpoint).expanduser()
    resumes = recipe.resume_training and recipe.trains and recipe.load_checkpoint
    return bool(resumes) and store.is_within(path, recipe.output_path) and not holds_other_weights(path)


def last_run_named(output_dir: Path, key: str, path: Path) -> bool:
    """Whether the recipe of the last run in `output_dir` had this path under `key`."""
    named = read_recipe(file) if (file := output_dir / run_files.RECIPE).is_file() else {}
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
            f"{trained[0].parent} has its result. Give --load_checkpoint {trained[0].parent} for the result, "
            f"or {as_before} for the starting weights."
        )
