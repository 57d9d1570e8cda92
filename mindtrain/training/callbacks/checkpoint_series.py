"""Saving and pruning the checkpoints of one prefix, for all the monitors that name it. Every run has a series."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.checkpoint import store
from mindtrain.checkpoint.manifest import TOKENIZER_FOLDER, Manifest
from mindtrain.checkpoint.retention import LARGEST_SANE_WEIGHT, Name, Standing, superseded
from mindtrain.checkpoint.saving import Slice, begin_save, save_rank, write_manifest, write_own_shard
from mindtrain.errors import MindtrainError
from mindtrain.heartbeat import phase
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.callbacks.checkpoint_monitor import DEFAULT_PREFIX, DEFAULT_SECONDS, CheckpointMonitor
from mindtrain.training.job import TRAIN
from mindtrain.training.run_record import model_record, optimizer_record, progress_record

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)


def with_series(callbacks: Sequence[Callback]) -> list[Callback]:
    """Put a series after each prefix's first monitor; or, where the recipe has no monitor, one at the end."""
    monitors = [callback for callback in callbacks if isinstance(callback, CheckpointMonitor)]
    result: list[Callback] = []
    for callback in callbacks:
        result.append(callback)
        if isinstance(callback, CheckpointMonitor):
            sharing = [monitor for monitor in monitors if monitor.prefix == callback.prefix]
            result += [CheckpointSeries(sharing)] if callback is sharing[0] else []
    return result if monitors else [*result, CheckpointSeries([])]


class CheckpointSeries(Callback):
    def __init__(self, monitors: Sequence[CheckpointMonitor]) -> None:
        self.prefix = monitors[0].prefix if monitors else DEFAULT_PREFIX
        self.quotas = [monitor.quota for monitor in monitors]
        self.seconds = min((monitor.seconds or math.inf for monitor in monitors), default=DEFAULT_SECONDS)
        self.integrates = any(monitor.integrates for monitor in monitors)
        self.background = ThreadPoolExecutor(1) if any(monitor.is_async for monitor in monitors) else None
        self.pending: Future[Manifest | None] | None = None
        self.complete: list[Path] = []
        """The checkpoints that this process saved or resumed from, pruned or not. The same on every rank."""
        self.spared: Path | None = None
        """A checkpoint that is being read, and must not be pruned yet."""
        self.saved_step: int | None = None
        self._prunes_after_next_step = False
        """Only the loss of the step after a checkpoint shows that it is healthy enough to replace older ones."""
        self._is_finished = False

    def on_train_begin(self, trainer: "Trainer") -> None:
        disks, run_id = trainer.checkpoints.disks, trainer.checkpoints.run_id
        self.root, self.is_shared = trainer.output_dir / store.FOLDER, disks.is_shared
        on_disks = trainer.hosts.gather(store.prefixes(self.root, run_id) if disks.is_leader else None)
        own, taken = (set().union(*names) for names in zip(*filter(None, on_disks)))
        others = [series.prefix for series in trainer.callbacks.series if series is not self]
        self.prefix = store.prefix_for(self.prefix, own, taken.union(others))
        self.tokenizer = trainer.job.datasets[TRAIN].loader.tokenizer()
        # The dataset remembers this, so a checkpoint describes the files as they are now, even if they change later.
        with phase("taking the fingerprint of the data"):
            trainer.hosts.patiently(trainer.job.datasets[TRAIN].fingerprint)
        self.saved_at = time.monotonic()
        if store.is_complete(self._folder(trainer.step)):
            self.saved_step, self.complete = trainer.step, [self._folder(trainer.step)]
        if self.integrates and not self.is_shared:
            logger.warning("integrated_save needs an output_dir that all ranks share. The shards stay apart.")

    def needs_state_at(self, step: int) -> bool:
        return any(step % quota.interval == 0 for quota in self.quotas)

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        self._complete_pending(trainer, block=False)
        if self._prunes_after_next_step and self.saved_step != trainer.step:
            self.prune(trainer)
        if self.needs_state_at(metrics["step"]):
            self.save(trainer)

    def on_train_end(self, trainer: "Trainer") -> None:
        is_finished = trainer.is_complete
        self.save(trainer, is_interim=not (self.quotas or is_finished))
        self._complete_pending(trainer, block=True)
        self._is_finished = is_finished
        self.prune(trainer)

    def superseded(self, trainer: "Trainer", saved: Mapping[Name, Standing]) -> list[Name]:
        live = Standing.of_live_run(trainer.step, trainer.watch.health)
        return superseded(saved, self.quotas, live, self._is_finished)

    def prune(self, trainer: "Trainer") -> None:
        """Every rank calls this together."""
        self._prunes_after_next_step = self.saved_step == trainer.step
        trainer.hosts.patiently(lambda: self._prune(trainer))

    def _prune(self, trainer: "Trainer") -> None:
        if trainer.checkpoints.disks.is_leader:
            for folder in self.superseded(trainer, store.standings(self.root, self.prefix)):
                if folder != self.spared:
                    store.remove(folder)

    def save(self, trainer: "Trainer", is_interim: bool = False) -> None:
        """Save the present step, unless that has been done. An interim one goes when a newer or better comes."""
        if self.saved_step == trainer.step:
            return
        self._complete_pending(trainer, block=True)
        job, self.saved_step, self.saved_at = trainer.job, trainer.step, time.monotonic()
        scalars = trainer.state.scalar_values()
        header = Manifest(
            run=trainer.checkpoints.run_id,
            saved_at=time.time(),
            is_interim=is_interim,
            progress=progress_record(job, trainer.step, scalars, trainer.watch.health, trainer.best_watch.ranking),
            model=model_record(job, self.tokenizer),
            optimizer=optimizer_record(job.recipe),
            base=trainer.checkpoints.base,
            reference=trainer.reference.record if trainer.reference else None,
            tensors={},
        )
        slices = trainer.state.slices_to_save()
        slices |= trainer.reference.slices_to_save() if trainer.reference else {}
        if self.background:
            copies = {name: replace(part, fetch=part.fetch().copy().view) for name, part in slices.items()}
            self.pending = self.background.submit(self._write, header, copies, trainer.rank, job.layout.ranks)
            return
        with phase(f"saving step {trainer.step}"):
            part = trainer.hosts.patiently(lambda: self._write(header, slices, trainer.rank, job.layout.ranks))
            self._complete(trainer, self._folder(trainer.step), part)

    def _folder(self, step: int) -> Path:
        return self.root / store.checkpoint_name(self.prefix, step)

    def _write(self, header: Manifest, slices: dict[str, Slice], rank: int, ranks: int) -> Manifest | None:
        """On a shared disk the last rank completes the checkpoint. Otherwise, return this rank's part of it."""
        with self._writing(folder := self._folder(header.progress.step), header.run):
            if rank == 0 and self.tokenizer:
                begin_save(folder)
                self._save_tokenizer(folder / TOKENIZER_FOLDER)
            if not self.is_shared:
                return write_own_shard(folder, header, slices, rank)
            save_rank(folder, header, slices, rank, ranks, self.integrates)
            return None

    @contextlib.contextmanager
    def _writing(self, folder: Path, run: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            store.remove(folder)
            reason = error.strerror or error
            raise MindtrainError(f"Cannot save {folder}: {reason}. {store.last_good(self.root, run)}") from None

    def _complete_pending(self, trainer: "Trainer", block: bool) -> None:
        """Complete the save that is running in the background, if every rank has written its shard."""
        if self.pending is None or self.saved_step is None:
            return
        pending, self.pending = self.pending, None
        with phase(f"saving step {self.saved_step}"):
            if trainer.hosts.all_done(pending, block):
                self._complete(trainer, self._folder(self.saved_step), pending.result())
            else:
                self.pending = pending

    def _complete(self, trainer: "Trainer", folder: Path, own_part: Manifest | None) -> None:
        """See that each disk has the manifest, and prune."""
        hosts = trainer.hosts
        parts = hosts.gather(own_part.model_dump_json()) if own_part else []
        self._prunes_after_next_step = self.saved_step == trainer.step
        standing = hosts.patiently(lambda: self._complete_on_disk(trainer, folder, parts))
        if hosts.any(standing is not None and standing.has_broken_weights):
            trainer.watch.give_up(f"a weight is not finite, or is above {LARGEST_SANE_WEIGHT:g}")
        logger.info(f"Saved {folder}.")
        self.complete.append(folder)

    def _complete_on_disk(self, trainer: "Trainer", folder: Path, parts: list[str]) -> Standing | None:
        is_leader = trainer.checkpoints.disks.is_leader
        if is_leader and parts:
            with self._writing(folder, trainer.checkpoints.run_id):
                write_manifest(folder, [Manifest.model_validate_json(text) for text in parts])
        if is_leader and not store.is_complete(folder):
            raise MindtrainError(f"{folder} is not complete: the file system did not show one rank another's shard.")
        self._prune(trainer)
        return store.standings(self.root, self.prefix).get(folder) if is_leader else None

    def _save_tokenizer(self, folder: Path) -> None:
        try:
            self.tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
            raise OSError(str(error)) from error
