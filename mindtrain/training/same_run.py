"""A resumed run must be the run that saved the checkpoint.

The length, the learning rate, the batch, the layout and the callbacks may change freely. Anything else that affects the
result may change only if `accept_changes` names it.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mindtrain.checkpoint import store
from mindtrain.checkpoint.adapted import require_same_base
from mindtrain.checkpoint.identity import fingerprint
from mindtrain.checkpoint.manifest import MANIFEST, Manifest, Pace, read_manifest
from mindtrain.checkpoint.sources import left_in_base
from mindtrain.config.generation import GenerationKeys
from mindtrain.data.sampler import Position
from mindtrain.errors import InputError
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.training.best import keep_best_of
from mindtrain.training.job import TRAIN, Job
from mindtrain.training.run_record import model_record, optimizer_record, task_with_defaults

_OF_THE_LAYOUT = ("offset", "pp_interleave_num", "use_flash_attention")
_OF_EXPORT = ("params_dtype", "embedding_init_type", "max_position_embedding")
# The rows' own length is compared in place of this setting, which a handler may override.
_NOT_THE_MATHS = {*GenerationKeys.model_fields, *_OF_THE_LAYOUT, *_OF_EXPORT, "seq_length"}

Comparison = tuple[str, Any, Any]
"""A key, its value in the checkpoint, and its value now."""


def check_resume(job: Job) -> Job:
    """Return the job as it would resume from the newest readable manifest. This needs no device."""
    for folder in job.resume_candidates if TRAIN in job.samplers else ():
        try:
            manifest = read_manifest(folder / MANIFEST)
        except InputError:
            continue  # The run reports this when it verifies the checkpoints.
        return resumed_from(job, folder, manifest)
    return job


def resumed_from(job: Job, folder: Path, manifest: Manifest) -> Job:
    """Return the job with its data and schedule where the checkpoint stopped. Refuse a checkpoint of another run."""
    _require_same_adapter(job, folder, manifest)
    changes = _changes(job, manifest)
    if best := _best_left_behind(job, folder, manifest):
        changes["keep_best"] = (
            f"its best checkpoint, {best}, is not in output_dir, so a worse one could become the result. "
            f"Copy it into {job.recipe.output_path / store.FOLDER}"
        )
    accepted = job.recipe.accept_changes
    if refused := [key for key in changes if not any(f".{name}." in f".{key}." for name in accepted)]:
        names = ", ".join(dict.fromkeys([*accepted, *(key.rpartition(".")[2] for key in refused)]))
        raise InputError(
            *(f"{key}: {changes[key]}." for key in refused),
            f"resume_training: {folder} is from a run that differs as above. Undo that; or go on all the same with "
            f"--accept_changes '[{names}]'; or start a new run from its weights, with resume_training off and "
            "load_checkpoint naming it.",
        )
    saved = manifest.progress
    sampler = replace(job.samplers[TRAIN], start=Position(saved.step, saved.passes, saved.row))
    job = replace(
        job,
        samplers={**job.samplers, TRAIN: sampler},
        pace=_continued_pace(manifest, job.layout.global_batch),
        accepted_changes=tuple(f"{key}: {change}." for key, change in changes.items()),
    )
    if TRAIN in changes and job.total_steps == saved.step:
        raise InputError(
            f"{TRAIN}: nothing is left of it after row {saved.row} of pass {saved.passes + 1}, where {folder} stopped. "
            f"Raise runner_config.{'max_steps' if job.recipe.runner_config.max_steps else 'epochs'}."
        )
    return job


def _best_left_behind(job: Job, folder: Path, manifest: Manifest) -> Path | None:
    """Return the run's best checkpoint, if it lies beside `folder` and the run now goes on in another output_dir."""
    ranking = manifest.progress.ranking
    if not (keep_best_of(job.recipe) and ranking and ranking.best):
        return None
    if store.saved_at_step(job.recipe.output_path, manifest.run, ranking.best.step):
        return None
    return store.saved_at_step(folder.parent, manifest.run, ranking.best.step)


def _require_same_adapter(job: Job, folder: Path, manifest: Manifest) -> None:
    """No change here can be accepted, because the saved tensors would mean something else."""
    if differences := job.meta_model.adaptation.differences_from(manifest.model.adaptation):
        raise InputError(
            *differences,
            f"resume_training: {folder} is from a run that differs as above. Undo that, or turn resume_training off.",
        )
    if manifest.base and job.weights:
        found = fingerprint(job.weights, left_in_base(job.meta_model))
        require_same_base(manifest.base, found, manifest.base.fingerprint, job.weights.origin, folder)  # type: ignore[attr-defined]


def _changes(job: Job, manifest: Manifest) -> dict[str, str]:
    """Only what the checkpoint records is compared, so a setting that a later release adds is no difference."""
    saved, now, optimizer = manifest.model, model_record(job, None), optimizer_record(job.recipe)
    config = job.choice.config
    free = {*_NOT_THE_MATHS, *config.file_keys, *config.starting_keys}
    dropouts = tuple(getattr(each.adaptation.lora, "lora_dropout", 0) for each in (saved, now))
    comparisons: list[Comparison] = [
        ("model.arch.type", saved.architecture, now.architecture),
        *_task_settings(saved.task, now.task, job),
        (f"{SETTINGS_KEY}.type", saved.config_type, now.config_type),
        (f"{SETTINGS_KEY}.seq_length", saved.seq_length, now.seq_length),
        *_settings(SETTINGS_KEY, config, saved.settings, now.settings, free),
        *((key, value, optimizer[key]) for key, value in manifest.optimizer.items() if key in optimizer),
        ("pet_config.lora_dropout", dropouts[0], dropouts[1]),
        ("seed", manifest.progress.seed, job.recipe.seed),
    ]
    changes = {key: f"it was {before}, and is now {after}" for key, before, after in comparisons if before != after}
    dataset = job.datasets[TRAIN]
    # Format 1 hashed only a spread of the rows. A user's own dataset has only one kind of fingerprint.
    sampled = getattr(dataset, "sampled_fingerprint", None) if manifest.version == 1 else None
    if (sampled or dataset.fingerprint)() != manifest.progress.dataset:
        changes[TRAIN] = "its rows, or their order, are not those that the run was training on"
    return changes


def _task_settings(saved: dict[str, Any] | None, now: dict[str, Any] | None, job: Job) -> Iterator[Comparison]:
    implied = task_with_defaults(None, job)
    saved, now = saved or implied, now or implied
    return ((f"task.{key}", saved[key], now[key]) for key in saved if key in now)


def _settings(
    key: str, section: BaseModel, saved: dict[str, Any], now: dict[str, Any], free: set[str]
) -> Iterator[Comparison]:
    """Yield the settings to compare, those of nested sections included. The ones in `free` may change."""
    for name in (name for name in now if name in saved and name not in free):
        if isinstance(inner := getattr(section, name, None), BaseModel) and isinstance(saved[name], dict):
            yield from _settings(f"{key}.{name}", inner, saved[name], now[name], free)
        else:
            yield f"{key}.{name}", saved[name], now[name]


def _continued_pace(manifest: Manifest, global_batch: int) -> Pace | None:
    saved = manifest.progress
    if not (shrinkage := saved.global_batch - global_batch):
        return saved.pace
    pace, updates = saved.pace or Pace(first_batch=saved.global_batch), int(saved.scalars["update_count"])
    return Pace(
        first_batch=pace.first_batch,
        step_offset=pace.step_offset + saved.step * shrinkage,
        update_offset=pace.update_offset + updates * shrinkage,
    )
