"""Which of a run's checkpoints are healthy, and which may be deleted.

A step's loss is that of the weights before it. So trouble that shows at step N also condemns the checkpoint of
step N - 1, whose own manifest cannot know; and a checkpoint is proved only once the run has got past it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mindtrain.checkpoint.manifest import Health, Manifest

Name = TypeVar("Name")

LARGEST_SANE_WEIGHT = 1e6
"""Float16 ends at 65,504, and no trained model comes near this."""


@dataclass(frozen=True)
class Standing:
    """What is needed from a manifest to choose between checkpoints. If it is damaged, only the step is known."""

    step: int
    run: str | None = None
    saved_at: float = 0
    is_interim: bool = False
    raised_since: int | None = None
    diverged_since: int | None = None
    has_broken_weights: bool = False
    best_step: int | None = None
    ranked_since: int = 0
    """With `keep_best`, the step of the run's best evaluation when this was saved, and when that ranking began."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Standing":
        step, health = manifest.progress.step, manifest.progress.health
        largest = max((piece.largest for entry in manifest.tensors.values() for piece in entry.pieces), default=0)
        troubles = health.raised_since, health.diverged_since, largest > LARGEST_SANE_WEIGHT
        ranking = manifest.progress.ranking
        best = (ranking.best.step, ranking.since) if ranking and ranking.best else (None, 0)
        return cls(step, manifest.run, manifest.saved_at, manifest.is_interim, *troubles, *best)

    @classmethod
    def of_live_run(cls, step: int, health: Health) -> "Standing":
        return cls(step, raised_since=health.raised_since, diverged_since=health.diverged_since)


@dataclass(frozen=True)
class Quota:
    """What one `CheckpointMonitor` keeps."""

    interval: int
    count: int


def has_diverged(checkpoint: Standing, of_its_run: Collection[Standing]) -> bool:
    spans = ((other.diverged_since - 1, other.step) for other in of_its_run if other.diverged_since)
    return checkpoint.has_broken_weights or any(first <= checkpoint.step <= last for first, last in spans)


def _is_raised(checkpoint: Standing, of_its_run: Collection[Standing]) -> bool:
    return any(other.raised_since and other.raised_since - 1 <= checkpoint.step <= other.step for other in of_its_run)


def superseded(
    saved: Mapping[Name, Standing], quotas: Sequence[Quota], live: Standing, is_finished: bool
) -> list[Name]:
    """Return the checkpoints of one prefix that may be deleted. With no quota, only interim ones ever may."""
    witnesses = [*saved.values(), live]
    by_step = sorted(saved.values(), key=lambda standing: standing.step)
    sound = [each for each in by_step if each.run is not None and not has_diverged(each, witnesses)]
    proved = [each for each in sound if each.step < live.step or is_finished]
    before_any_rise = [each for each in proved if not _is_raised(each, witnesses)]
    kept = {*sound[-1:], *proved[-1:], *before_any_rise[-1:]}

    regular = [each for each in sound if not each.is_interim]
    # A checkpoint that was saved at the end, on a stop or under earlier settings counts for every monitor.
    common = {each for each in regular if all(each.step % quota.interval for quota in quotas)}
    for quota in quotas:
        kept.update([each for each in regular if each in common or each.step % quota.interval == 0][-quota.count :])
    if not quotas:
        kept.update(each for each in by_step if not each.is_interim)
    if not proved:
        return []
    # A damaged or diverged checkpoint is deleted only when it is too old to have been kept anyway.
    oldest = min(each.step for each in kept)
    for candidates in (sound, proved):
        kept.update({each.ranked_since: each for each in candidates if each.best_step == each.step}.values())
    return [name for name, each in saved.items() if each not in kept and (each in sound or each.step < oldest)]
