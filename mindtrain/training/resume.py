"""Finding the checkpoint that a run goes on from."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from mindtrain import hub
from mindtrain.checkpoint import store
from mindtrain.checkpoint.choosing import last_run_named
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER, BaseRecord, NewerFormat, read_manifest
from mindtrain.checkpoint.opening import holds_other_weights
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.parallel.slices import Region
from mindtrain.restarts import RESUME_VARIABLE
from mindtrain.training.disks import Disks, one_of
from mindtrain.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def resume_candidates(recipe: Recipe) -> list[Path]:
    """Return the checkpoints to try, newest first: those at load_checkpoint, or else this output_dir's last run's."""
    if own := _saved_before_a_restart(recipe):
        return own
    if not (recipe.resume_training and recipe.trains):
        return []
    named, output = Path(recipe.load_checkpoint).expanduser(), recipe.output_path
    if isinstance(name := recipe.resume_training, str):
        folders = [
            root / inner / name
            for root in (named if recipe.load_checkpoint else output,)
            for inner in ("", store.FOLDER)
        ]
        if not (exact := list(filter(store.is_complete, folders))):
            raise InputError(f"resume_training: there is no complete checkpoint {folders[0]}.")
        return exact[:1]
    last_run = RunFolder(recipe).last_run
    own, found = store.checkpoints_at(output, last_run), _at_load_checkpoint(recipe)
    if not (own or found):
        _require_nothing_to_resume(output)
        logger.info(f"resume_training: there is no checkpoint in {recipe.output_dir} yet, so the run starts afresh.")
    if not found or (own and named.resolve() in (output.resolve(), (output / store.FOLDER).resolve())):
        return _healthy(own)
    # A run that began from load_checkpoint and was restarted has got further in output_dir.
    try:
        is_same_run = read_manifest(found[0] / MANIFEST).run == last_run
    except InputError:
        is_same_run = False
    if own and not is_same_run and last_run_named(output, "load_checkpoint", named):
        return _healthy(own)  # The checkpoints at load_checkpoint were only its starting weights.
    return store.before_divergence(own) * is_same_run + (found if store.is_complete(named) else _healthy(found))


def base_of_newest(candidates: Sequence[Path]) -> BaseRecord | None:
    """Return what the newest readable manifest says of its adapter's base."""
    for folder in candidates:
        with contextlib.suppress(InputError):
            return read_manifest(folder / MANIFEST).base
    return None


def _at_load_checkpoint(recipe: Recipe) -> list[Path]:
    """Refuse a path that holds nothing, unless it is inside output_dir, where the run may have yet to write it."""
    named = Path(recipe.load_checkpoint).expanduser()
    if not recipe.load_checkpoint or holds_other_weights(named):
        return []
    found = store.checkpoints_at(named)
    is_on_hub = not named.exists() and hub.is_hub_name(recipe.load_checkpoint)
    if not (found or is_on_hub or store.is_within(named, recipe.output_path)):
        raise InputError(
            f"load_checkpoint: there is no checkpoint, and there are no weights, at '{recipe.load_checkpoint}'. "
            "Correct it, or leave it empty to resume from output_dir."
        )
    return found


def _require_nothing_to_resume(output: Path) -> None:
    afresh = "To start afresh, set resume_training to False."
    if older := store.checkpoints_at(output):
        raise InputError(
            f"resume_training: the last run in {output} saved nothing, and {older[0]} is an earlier run's. "
            f"To go on from that, name it in load_checkpoint. {afresh}"
        )
    for folder in filter(store.lacks_manifest, store.folders(output / store.FOLDER)):
        raise InputError(f"resume_training: {folder} has no manifest. If it is being copied, wait for that. {afresh}")


def _healthy(checkpoints: list[Path]) -> list[Path]:
    healthy = store.before_divergence(checkpoints)
    if checkpoints and not healthy:
        raise InputError(
            f"resume_training: the run had diverged by {checkpoints[-1]}, its oldest checkpoint. To start afresh, "
            "set it to False; to go on from a checkpoint all the same, set it to that one's name."
        )
    return healthy


def _saved_before_a_restart(recipe: Recipe) -> list[Path]:
    """Return the checkpoints that this job saved before its launcher restarted it, going by when the job started."""
    if not (recipe.trains and (since := os.environ.get(RESUME_VARIABLE))):
        return []
    own = store.checkpoints_at(recipe.output_path, RunFolder(recipe).last_run)
    for folder in own:
        with contextlib.suppress(InputError):
            return _healthy(own) if read_manifest(folder / MANIFEST).saved_at >= float(since) else []
    return own if float(since) == 0 else []


def files_of(checkpoint: Path, output_dir: Path) -> list[str]:
    """Return the names in output_dir of a checkpoint's shards, wherever they are, and of its tokenizer, if here."""
    inside = checkpoint.resolve().relative_to(output_dir.resolve())
    tokenizer = (str(path.relative_to(checkpoint)) for path in (checkpoint / TOKENIZER_FOLDER).rglob("*"))
    return [(inside / name).as_posix() for name in (*Checkpoint(checkpoint).files, *tokenizer)]


def pooled_candidates(recipe: Recipe, found: Sequence[Path], disks: Disks) -> Sequence[Path]:
    """Return the candidates of all ranks. A node with a disk of its own may know of one that the others do not."""
    if not disks.is_shared:
        manifests = (path.relative_to(disks.folder) for path in disks.folder.glob(f"{store.FOLDER}/*[0-9]/{MANIFEST}"))
        known = disks.holders([store.RUN_ID, *map(Path.as_posix, manifests)])
        is_news = any(not (disks.folder / name).exists() for name in known)
        disks.hosts.wait_for_all()
        disks.fetch(known, store.FOLDER)
        found = resume_candidates(recipe) if is_news else found
    names = disks.hosts.gather([folder.name for folder in found])
    if any(other != names[0] for other in names):
        raise InputError("resume_training: the ranks see different checkpoints. Empty the output_dir that is stale.")
    return found


def newest_that_verifies(candidates: Sequence[Path], disks: Disks) -> Checkpoint:
    """The ranks divide the checksums between them, and all pass over a checkpoint that any finds fault with."""
    faults = []
    for folder in candidates:
        checkpoint, fault = None, None
        try:
            checkpoint = Checkpoint(folder)
        except NewerFormat:
            raise
        except InputError as error:
            fault = str(error)
        if not (fault := _first_fault(fault, disks)):
            assert checkpoint
            if not (fault := _first_fault(_verify(checkpoint, disks), disks)):
                return checkpoint
        faults.append(f"Cannot resume from {folder}: {fault}")
        logger.warning(faults[-1])
    raise InputError(*faults, "resume_training: no checkpoint verifies. To start afresh, set it to False.")


def _first_fault(fault: str | None, disks: Disks) -> str | None:
    return next(filter(None, disks.hosts.gather(fault)), None)


def _verify(checkpoint: Checkpoint, disks: Disks) -> str | None:
    """Each shard is checked by the ranks that can read it. One that no disk has is fetched by just one rank."""
    rank, everyone = disks.hosts.rank, list(range(disks.hosts.ranks))
    readers = dict.fromkeys(checkpoint.files, everyone)
    if under := _name_in_output(checkpoint, disks):
        names = [under + file for file in checkpoint.files]
        nowhere = set(names) - disks.holders(names).keys()
        disks.fetch([name for name in nowhere if one_of(everyone, name) == rank], under)
        holders = disks.holders(names)
        if lost := sorted(set(names) - holders.keys()):
            return f"{disks.folder / lost[0]} is missing."
        readers = {name.removeprefix(under): ranks for name, ranks in holders.items()}
    return disks.hosts.patiently(lambda: _verify_share(checkpoint, readers, rank))


def _verify_share(checkpoint: Checkpoint, readers: Mapping[str, list[int]], rank: int) -> str | None:
    try:
        for file, ranks in readers.items():
            if rank in ranks:
                checkpoint.verify(file, ranks.index(rank), len(ranks))
    except InputError as error:
        return str(error)
    return None


def _name_in_output(checkpoint: Checkpoint, disks: Disks) -> str | None:
    is_own = checkpoint.folder.parent.resolve() == (disks.folder / store.FOLDER).resolve()
    return f"{store.FOLDER}/{checkpoint.folder.name}/" if is_own else None


def fetch_shards(checkpoint: Checkpoint, regions: Mapping[str, Region], disks: Disks) -> None:
    """Get the shards that hold this rank's slices. A node never needs the rest, which may be far larger."""
    if under := _name_in_output(checkpoint, disks):
        names = [under + file for file in checkpoint.files_with(regions)]
        if mirror := disks.mirror:  # An export from this folder needs the tokenizer.
            tokenizer, is_first = f"{under}{TOKENIZER_FOLDER}/", disks.hosts.rank == 0
            names += disks.hosts.patiently(lambda: list(mirror.bucket.listing(tokenizer)) if is_first else [])
        disks.fetch(names, under)
