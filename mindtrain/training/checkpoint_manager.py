"""Where a run's state comes from and where it is kept: the output folder, each node's disk, and a bucket.

The trainer calls this on every rank, in the order `holding_folder`, `resume`, `load`, `begin`. The last three are
collective. Saving and uploading happen between steps, so callbacks do those, with what they find here.
"""

import contextlib
import functools
import logging
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindtrain.checkpoint import run_files, store
from mindtrain.checkpoint.adapted import require_same_base
from mindtrain.checkpoint.choosing import checkpoint_behind, starting_weights
from mindtrain.checkpoint.identity import fingerprint, total_of
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import BaseRecord, Health
from mindtrain.checkpoint.mirror import Mirror
from mindtrain.checkpoint.outcome import Outcome
from mindtrain.checkpoint.sources import left_in_base
from mindtrain.config.sections import Recipe
from mindtrain.heartbeat import phase
from mindtrain.parallel.host_group import HostGroup
from mindtrain.parallel.slices import whole
from mindtrain.training.best import BestWatch, keep_best_of
from mindtrain.training.disks import Disks
from mindtrain.training.job import EVAL, Job
from mindtrain.training.resume import fetch_shards, newest_that_verifies, pooled_candidates
from mindtrain.training.run_folder import RunFolder, as_json
from mindtrain.training.run_record import sizes_record
from mindtrain.training.same_run import resumed_from
from mindtrain.training.state import State

logger = logging.getLogger(__name__)


class CheckpointManager:
    def __init__(self, recipe: Recipe, hosts: HostGroup) -> None:
        self.recipe, self.hosts = recipe, hosts
        self.folder, self.mirror = RunFolder(recipe), Mirror.of(recipe)
        self.run_id = self.folder.last_run or ""
        """The id of the run that owns the output folder. `begin` makes that this run."""
        self.set_aside: list[str] = []
        """The names of the checkpoints that stopped counting when this run began."""
        self.base: BaseRecord | None = None
        """What `load` found out about the weights that this run's checkpoints leave out."""
        self.resumed: Checkpoint | None = None
        self._rejected: list[Path] = []
        self._sizes: dict[str, Any] = {}

    @functools.cached_property
    def disks(self) -> Disks:
        """The first use is collective. It is put off until `resume`, because only a run that trains needs it."""
        return Disks(self.folder.path, self.hosts, self.mirror)

    @property
    def first_step(self) -> int:
        """The number of steps that were trained before this process started."""
        return self.resumed.manifest.progress.step if self.resumed else 0

    @property
    def first_health(self) -> Health:
        """What was known of the loss at `first_step`."""
        return self.resumed.manifest.progress.health if self.resumed else Health()

    @contextlib.contextmanager
    def holding_folder(self) -> Iterator[None]:
        """Keep other runs out of the output folder. On leaving, stop any transfer that is still being retried."""
        with contextlib.ExitStack() as held:
            if self.mirror:
                held.callback(self.mirror.bucket.closed.set)
            if self.hosts.rank == 0 and self.recipe.trains:
                held.enter_context(self.folder.locked())
            yield

    def resume(self, job: Job) -> Job:
        """Return the job as it goes on from the newest checkpoint that verifies, or as it is if there is none."""
        if not self.recipe.trains or self.recipe.only_save_strategy:
            return job
        with phase("looking for a checkpoint to resume from, and verifying it"):
            candidates = tuple(pooled_candidates(self.recipe, job.resume_candidates, self.disks))
            job = replace(job, resume_candidates=candidates)
            if not candidates:
                return job
            checkpoint = newest_that_verifies(candidates, self.disks)
        job = resumed_from(job, checkpoint.folder, checkpoint.manifest)
        checkpoint.require_weights_of(job.meta_model)
        self.resumed, self._rejected = checkpoint, list(candidates[: candidates.index(checkpoint.folder)])
        for change in job.accepted_changes:
            logger.info(f"As accept_changes allows, {change}")
        logger.info(f"Resuming from {checkpoint.folder}, after step {self.first_step} of {job.total_steps}.")
        return job

    def load(self, job: Job, state: State) -> None:
        """Fill this rank's tensors from the checkpoint that `resume` found, or else from the starting weights."""
        hosts, self._sizes = self.hosts, sizes_record(job, state)
        with phase("loading the weights"):
            if self.resumed:
                regions = {name: held.placement.region for name, held in state.saved_tensors.items()}
                fetch_shards(self.resumed, regions, self.disks)
                hosts.patiently(functools.partial(state.resume_from, self.resumed))
                if not state.left_in_base:
                    return
            weights = hosts.patiently(lambda: job.weights or starting_weights(self.recipe, job.choice, job.meta_model))
            if not self.resumed:
                logger.info(f"Weights: {weights.description}.")
            share = hosts.patiently(lambda: state.load_weights(weights, only_base=self.resumed is not None))
            if state.left_in_base:
                self._identify_base(job, weights, total_of(hosts.gather(share)))

    def _identify_base(self, job: Job, weights: Any, total: str) -> None:
        """Refuse a base that differs in any value from the one that the adapter was trained on."""
        hosts, base = self.hosts, left_in_base(job.meta_model)
        sampled = hosts.patiently(lambda: fingerprint(weights, base) if hosts.rank == 0 else None)
        self.base = BaseRecord(origin=weights.origin, fingerprint=hosts.gather(sampled)[0], total=total)
        if (adapter := self.resumed or checkpoint_behind(weights)) and (saved := adapter.manifest.base):
            require_same_base(saved, total, saved.total, weights.origin, adapter.folder)

    def begin(self) -> None:
        """Make the output folder this run's, and set aside whatever in it the run is going to replace."""
        hosts, resumed, is_leader = self.hosts, self.resumed, self.disks.is_leader
        with phase("making room in the output folder"):
            self.run_id = resumed.manifest.run if resumed else hosts.first_ranks(uuid.uuid4().bytes).hex()
            hosts.wait_for_all()  # Nothing may be moved while a rank is still reading it.
            hosts.patiently(self._take_over_disk if is_leader else lambda: None)

    def _take_over_disk(self) -> None:
        root = self.folder.path / store.FOLDER
        self.set_aside = store.make_room(root, self.run_id, self.first_step, self._rejected)
        if self.hosts.rank == 0:
            self.folder.begin(self.run_id, self.first_step, self._sizes)
        else:
            self.folder.name_run(self.run_id)

    def record(self, metrics: dict[str, Any]) -> None:
        """Add a step's line to metrics.jsonl."""
        if self.hosts.rank == 0:
            self.folder.append(metrics)

    def record_first_evaluation(self, figures: dict[str, float]) -> None:
        if self.hosts.rank == 0:
            self.folder.write(run_files.FIRST_EVALUATION, as_json(figures))

    def record_outcome(self, outcome: Outcome) -> None:
        """This is also called on the way out of an error, such as a full disk, which it must not hide."""
        try:
            if self.hosts.rank == 0:
                self.folder.write(run_files.OUTCOME, outcome.model_dump_json())
        except OSError as error:
            logger.warning(f"Cannot write {self.folder.path / run_files.OUTCOME}: {error.strerror}.")

    def best_watch(self, job: Job) -> BestWatch:
        """Take up the ranking of the checkpoint that the run resumes from. This is collective."""
        if not keep_best_of(self.recipe):
            return BestWatch(self.recipe)
        with phase("taking the fingerprint of the evaluation data"):
            data = self.hosts.patiently(job.datasets[EVAL].fingerprint)
        saved = self.resumed.manifest.progress.ranking if self.resumed else None
        if saved and saved.best:
            is_here = store.saved_at_step(self.folder.path, self.run_id, saved.best.step) is not None
            if not self.hosts.any(is_here):
                logger.warning(
                    f"keep_best: the best checkpoint so far, that of step {saved.best.step}, is not in "
                    f"{self.folder.path}. So only later evaluations compete."
                )
                saved = None
        return BestWatch(self.recipe, data, self.first_step, saved)

    def fetch_best(self, step: int) -> None:
        """A run that resumed from a bucket may have only the manifest of an earlier best. This is collective."""
        if not (self.mirror and self.disks.is_shared and step < self.first_step):
            return
        with phase("fetching the best checkpoint"):
            folder = store.saved_at_step(self.folder.path, self.run_id, step)
            if not self.hosts.any(folder is None) and folder:
                best = Checkpoint(folder)
                regions = {name: whole(entry.shape) for name, entry in best.manifest.tensors.items()}
                fetch_shards(best, regions, self.disks)

    def last_good(self) -> str:
        """Return a sentence that names the run's newest healthy checkpoint, or says that it has none."""
        return store.last_good(self.folder.path, self.run_id)
