"""`ObsMonitor`: copies `output_dir` to a bucket in the background. With no address it does nothing.

The ranks upload one checkpoint at a time, each its own shard, and agree between steps on when all have finished.
Only then does the manifest go, so a checkpoint in the bucket that has one is whole.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.checkpoint import store
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import MANIFEST
from mindtrain.checkpoint.mirror import Mirror
from mindtrain.checkpoint.retention import Standing
from mindtrain.config.schema import Integer
from mindtrain.errors import InputError, MindtrainError
from mindtrain.heartbeat import phase
from mindtrain.registry import register
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.callbacks.checkpoint_series import CheckpointSeries
from mindtrain.training.disks import one_of
from mindtrain.training.job import TRAIN
from mindtrain.training.resume import files_of

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

Upload = Callable[[], None]
_PAUSE_SECONDS = 30


def _is_of(series: CheckpointSeries, name: str) -> bool:
    parsed = store.parse_name(name)
    return parsed is not None and parsed[0] == series.prefix


@register("callback")
class ObsMonitor(Callback):
    """A run that has an address to upload to gets one, even if its recipe lists none.

    Args:
        target_dir: The OBS address to upload to, if neither `train_url` nor `remote_save_url` gives one.
        step_upload_frequence: The steps between uploads of metrics and logs, which also go with each checkpoint; -1
            turns this interval off.
        epoch_upload_frequence: The same interval in epochs; -1 turns it off.
        keep_last: Deletes old checkpoints from the bucket as from the disk. False keeps all that were uploaded.
    """

    mirror: Mirror
    """The trainer's, which is known when training begins. Without one, every hook returns at once."""

    def __init__(
        self,
        target_dir: str = "",  # `upload_address` reads this from the recipe, before the run starts.
        step_upload_frequence: Integer = 100,
        epoch_upload_frequence: Integer = -1,
        keep_last: bool = True,
    ) -> None:
        self.steps, self.epochs, self.prunes = step_upload_frequence, epoch_upload_frequence, keep_last
        self.background, self.is_ending = ThreadPoolExecutor(1), threading.Event()
        self.running: Future[None] | None = None
        self.tasks: Iterator[Upload] = iter(())
        self.records_are_due = True
        self.uploaded: list[str] = []
        self.standings: dict[str, Standing] = {}
        """These are remembered because a checkpoint may be pruned from rank 0's disk sooner than from the bucket."""
        self.seen: set[str] | None = None
        self.earlier: list[str] = []
        """The names of the checkpoints that the run saved before it was resumed, and may not have uploaded."""

    def on_train_begin(self, trainer: "Trainer") -> None:
        if mirror := trainer.checkpoints.mirror:
            self.mirror = mirror
            self._note_standings(trainer)
            own = [name for name, each in self.standings.items() if each.run == trainer.checkpoints.run_id]
            self.earlier = trainer.hosts.gather(own)[0]
            self.running = self.background.submit(self._until_it_works, partial(self._begin, trainer))
            logger.info(f"Uploading {trainer.output_dir} to {self.mirror.bucket.address} as the run goes.")

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        if trainer.checkpoints.mirror:
            intervals = (self.steps, self.epochs * trainer.job.samplers[TRAIN].steps_per_epoch)
            self.records_are_due |= any(every > 0 and metrics["step"] % every == 0 for every in intervals)
            self._advance(trainer, block=False)

    def on_train_end(self, trainer: "Trainer") -> None:
        if not trainer.checkpoints.mirror:
            return
        self.is_ending.set()
        self.records_are_due = True
        try:
            with phase(f"uploading to {self.mirror.bucket.address}"):
                while self._advance(trainer, block=True):
                    pass
                # Only now is the last checkpoint known to supersede the one before.
                for series in trainer.callbacks.series:
                    trainer.hosts.patiently(partial(self._prune, trainer, series))
        except MindtrainError as error:
            raise MindtrainError(
                f"The last upload failed, so the outputs are complete only in {trainer.output_dir}. {error}"
            ) from None

    def close(self) -> None:
        self.is_ending.set()
        self.background.shutdown(wait=False)

    def _advance(self, trainer: "Trainer", block: bool) -> bool:
        """Start the next task once every rank has finished the last. Return whether one is running."""
        if self.running and not trainer.hosts.all_done(self.running, block):
            return True
        if (task := next(self.tasks, None)) is None:
            self.tasks = self._tasks(trainer)
            task = next(self.tasks, None)
        self.running = self.background.submit(self._until_it_works, task) if task else None
        return task is not None

    def _begin(self, trainer: "Trainer") -> None:
        if trainer.rank == 0:
            self.uploaded = self.mirror.begin(trainer.checkpoints.set_aside)

    def _until_it_works(self, task: Upload) -> None:
        while True:
            is_last_try = self.is_ending.is_set()
            try:
                return task()
            except (MindtrainError, OSError) as error:
                if is_last_try or self.mirror.bucket.closed.is_set():
                    raise MindtrainError(str(error)) from None
                logger.warning(f"{error} Training goes on, and the upload will be tried again.")
                self.is_ending.wait(min(_PAUSE_SECONDS, self.mirror.bucket.patience))

    def _tasks(self, trainer: "Trainer") -> Iterator[Upload]:
        """Yield the tasks for the newest checkpoint that the bucket lacks, or else for the other files if due."""
        if self.seen is None:
            self.seen = set(trainer.hosts.gather(self.uploaded)[0])
        for series in trainer.callbacks.series:
            earlier = (series.root / name for name in self.earlier if _is_of(series, name))
            for folder in reversed([*earlier, *series.complete]):
                if folder.name in self.seen:
                    continue
                self.seen.add(folder.name)
                if trainer.hosts.any(trainer.checkpoints.disks.is_leader and not store.is_complete(folder)):
                    continue  # It has already been pruned in favour of a newer one.
                if folder not in series.complete and self._lacks_a_shard(trainer, folder):
                    continue  # It was on the disk of a node that has been replaced.
                series.spared = folder
                yield partial(self._upload_shards, trainer, self._own_files(trainer, folder))
                yield partial(self._publish, trainer, series, folder) if trainer.rank == 0 else lambda: None
                series.spared = None
                series.prune(trainer)
                return
        if self.records_are_due:
            self.records_are_due = False
            yield partial(self._upload_shards, trainer, [])

    def _lacks_a_shard(self, trainer: "Trainer", folder: Path) -> bool:
        disks, shards = trainer.checkpoints.disks, []
        with contextlib.suppress(InputError):  # A damaged manifest then leaves the list empty.
            if disks.is_leader:
                shards = [f"{store.FOLDER}/{folder.name}/{file}" for file in Checkpoint(folder).files]
        found = disks.holders(shards)
        return trainer.hosts.any(disks.is_leader and not (shards and found.keys() >= set(shards)))

    def _own_files(self, trainer: "Trainer", folder: Path) -> list[Path]:
        disks = trainer.checkpoints.disks
        holders = disks.holders(files_of(folder, trainer.output_dir) if disks.is_leader else ())
        return [trainer.output_dir / name for name, ranks in holders.items() if one_of(ranks, name) == trainer.rank]

    def _upload_shards(self, trainer: "Trainer", files: list[Path]) -> None:
        """Upload the metrics too, so that those in the bucket reach as far as its newest checkpoint."""
        self.mirror.upload(files)
        if trainer.checkpoints.disks.is_leader:
            self.mirror.upload_records(with_run_files=trainer.rank == 0)

    def _publish(self, trainer: "Trainer", series: CheckpointSeries, folder: Path) -> None:
        self.mirror.upload([folder / MANIFEST])
        logger.info(f"Uploaded {folder.name} to {self.mirror.bucket.address}.")
        self.uploaded.append(folder.name)
        self._note_standings(trainer)
        self._prune(trainer, series)

    def _note_standings(self, trainer: "Trainer") -> None:
        if trainer.rank == 0:
            found = store.standings(trainer.output_dir / store.FOLDER)
            self.standings |= {folder.name: standing for folder, standing in found.items()}

    def _prune(self, trainer: "Trainer", series: CheckpointSeries) -> None:
        if self.prunes and trainer.rank == 0:
            known = ((name, self.standings[name]) for name in self.uploaded if name in self.standings)
            own = {name: each for name, each in known if name == store.checkpoint_name(series.prefix, each.step)}
            superseded = series.superseded(trainer, own)
            self.mirror.prune(series.prefix, superseded)
            self.uploaded = [name for name in self.uploaded if name not in superseded]
