"""Giving each pair its log-probabilities under the reference model, before the first step.

They come from the run's checkpoint, or else from the cache of prepared data, or else from a pass over the data. A
checkpoint keeps them because a resumed run's recipe may no longer lead to the weights that the run started from.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import mindspore as ms
import numpy as np

from mindtrain.checkpoint.choosing import checkpoint_behind, starting_weights
from mindtrain.checkpoint.identity import fingerprint, share_of_total, total_of
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import ReferenceRecord
from mindtrain.checkpoint.saving import Slice
from mindtrain.checkpoint.sources import WeightSource, specs_of
from mindtrain.data.cache import row_cache
from mindtrain.data.digests import digest_of_files, digest_of_values
from mindtrain.data.pairs import PreferenceDataset
from mindtrain.errors import InputError, MindtrainError
from mindtrain.heartbeat import phase
from mindtrain.parallel.slices import Region, whole
from mindtrain.training.checkpoint_manager import CheckpointManager
from mindtrain.training.compile_cache import source_files
from mindtrain.training.engine import Engine
from mindtrain.training.reference_pass import ReferencePass, preference_datasets, rows_in_use
from mindtrain.training.reference_weights import KEY, aligned_checkpoint, named_reference, open_reference
from mindtrain.training.resume import fetch_shards
from mindtrain.training.state import State

logger = logging.getLogger(__name__)

_VALUES_A_READ = 2**26


def _tensor_name(dataset: PreferenceDataset) -> str:
    return f"reference/{dataset.contents}"


def _blocks(shape: tuple[int, ...]) -> list[Region]:
    """Cut a tensor along its first axis, so that no rank holds all of a large one."""
    rows = max(1, _VALUES_A_READ // math.prod(shape[1:]))
    return [((first, min(first + rows, shape[0])), *whole(shape[1:])) for first in range(0, shape[0], rows)]


class Reference:
    """Every rank builds this and calls `load`, and all of them decide alike whether to run the pass."""

    def __init__(self, engine: Engine, checkpoints: CheckpointManager) -> None:
        self.engine, self.checkpoints, self.hosts = engine, checkpoints, checkpoints.hosts
        self.job = job = engine.job
        self.datasets, self.name = preference_datasets(job.datasets.values()), named_reference(job.task)
        self.saved: Checkpoint | None = checkpoints.resumed
        """The checkpoint whose reference this run keeps, if any."""
        if not job.recipe.trains and not self.name:
            self.saved = aligned_checkpoint(job.recipe.load_checkpoint)
        if self.saved and not self.saved.manifest.reference and not self.name:
            raise InputError(f"{KEY}: {self.saved.folder} is from a run that had no reference. Name one.")
        if self.name and any(change.startswith((KEY, "task.type")) for change in job.accepted_changes):
            self.saved = None
        self.weights: WeightSource | None = None
        if self.saved and self.saved.manifest.reference:
            self.record = self.saved.manifest.reference
        else:
            self.weights = self.hosts.patiently(self._first_reference)
            self.record = ReferenceRecord(fingerprint=self._fingerprint(self.weights), place=self._place())

    def load(self, state: State, load_own_weights: Callable[[], None]) -> None:
        """Give the datasets their log-probabilities, and leave the run's own weights on the card."""
        lacking = {}
        for dataset, rows in rows_in_use(self.job).items():
            self._take_saved(dataset)
            if len(unknown := dataset.without_reference(rows)) and not self._take_cached(dataset):
                lacking[dataset] = unknown
        if not lacking:
            load_own_weights()
            return
        weights = self.weights or self._find_again()
        are_own = weights is self.job.weights and not self.checkpoints.resumed
        if are_own:
            load_own_weights()
        else:
            with phase("loading the reference model's weights"):
                self.hosts.patiently(lambda: state.load_weights(weights))
        forward = ReferencePass(self.engine)
        for dataset, rows in lacking.items():
            pairs = (
                "every pair" if len(rows) == len(dataset) else f"{dataset.count(rows)[0]:,} pair(s) that the run needs"
            )
            logger.info(f"{dataset.source.key}: running the reference, {weights.description}, on {pairs}.")
            with phase(f"running the reference model on {dataset.source.key}"):
                self._keep(dataset, rows, forward.run(dataset, self.hosts, rows))
        if not are_own:
            load_own_weights()

    def slices_to_save(self) -> dict[str, Slice]:
        known = {_tensor_name(dataset): dataset.reference for dataset in self.datasets if self.hosts.rank == 0}
        return {
            name: Slice(values.shape, whole(values.shape), values.copy)
            for name, values in known.items()
            if values is not None
        }

    def _first_reference(self) -> WeightSource:
        job = self.job
        if self.name:
            return self._open(self.name)
        return job.weights or starting_weights(job.recipe, job.choice, job.meta_model)

    def _open(self, name: str) -> WeightSource:
        return open_reference(name, self.job.recipe, self.job.choice, self.job.meta_model)

    def _open_if_there(self, name: str) -> WeightSource | None:
        with contextlib.suppress(InputError):
            return self._open(name)
        return None

    def _fingerprint(self, weights: WeightSource) -> str:
        """Two fine-tunes may differ in a few rows alone, so every value counts. The ranks share out the reading."""
        hosts, specs = self.hosts, specs_of(self.job.meta_model)

        def read_own_share() -> tuple[str, int]:
            own = sorted(specs)[hosts.rank :: hosts.ranks]
            blocks = ((name, region) for name in own for region in _blocks(specs[name].shape))
            share = sum(share_of_total(name, weights.read(name, region)) for name, region in blocks)
            return fingerprint(weights, specs) if hosts.rank == 0 else "", share

        with phase("identifying the reference model's weights"):
            samples, shares = zip(*hosts.gather(hosts.patiently(read_own_share)))
        return samples[0] + total_of(shares)

    def _place(self) -> str:
        """A run's output folder may gain newer checkpoints, so the one that was read is named in its place."""
        recipe, checkpoint = self.job.recipe, checkpoint_behind(self.weights)
        name = self.name or recipe.load_checkpoint or recipe.pretrained_model_dir
        path = checkpoint.folder if checkpoint else Path(name).expanduser()
        return str(path.resolve()) if name and path.exists() else name

    def _find_again(self) -> WeightSource:
        """Return the weights of the saved run's reference, for pairs that the run has not met."""
        for name in [self.name] if self.name else dict.fromkeys([self.record.place, ""]):
            weights = self.hosts.patiently(functools.partial(self._open_if_there, name))
            if (
                not self.hosts.any(weights is None)
                and weights
                and self._fingerprint(weights) == self.record.fingerprint
            ):
                return weights
        assert self.saved
        unknown = f"{KEY}: this data has pairs that {self.saved.folder} has no reference log-probabilities for, and its"
        if self.job.meta_model.adaptation.differences_from(self.saved.manifest.model.adaptation):
            raise InputError(
                f"{unknown} reference can be recognised only with the pet_config that it was trained with. "
                f"Give that, or name the reference here. It was at '{self.record.place}'."
            )
        raise InputError(
            f"{unknown} reference is no longer at '{self.name or self.record.place}'. Put those weights back, or name "
            f"them here{' with --accept_changes reference_model' * self.job.recipe.trains}."
        )

    def _take_saved(self, dataset: PreferenceDataset) -> None:
        name, shape = _tensor_name(dataset), (dataset.pair_count, 2)
        if not self.saved or name not in self.saved.manifest.tensors:
            return
        # One rank reads them, so that no other node has to fetch that rank's shard.
        regions = {name: whole(shape)} if self.hosts.rank == 0 else {}
        if self.saved is self.checkpoints.resumed:
            fetch_shards(self.saved, regions, self.checkpoints.disks)
        with self.hosts.together():
            own = self.saved.read(name, regions[name]) if regions else np.zeros(shape, np.float32)
        dataset.reference = self.hosts.sum(own)
        logger.info(f"{dataset.source.key}: using the reference log-probabilities in {self.saved.folder}.")

    def _take_cached(self, dataset: PreferenceDataset) -> bool:
        own = np.zeros(2 * dataset.pair_count, np.float32)
        found = row_cache.find_numbers(self._cache_key(dataset)) if self.hosts.rank == 0 else own
        if self.hosts.any(found is None):
            return False
        dataset.reference = self.hosts.sum(np.array(found)).reshape(-1, 2)
        logger.info(f"{dataset.source.key}: using the reference log-probabilities that were cached before.")
        return True

    def _keep(self, dataset: PreferenceDataset, rows: np.ndarray, values: np.ndarray) -> None:
        """`values` are NaN but for the pairs of `rows`. Only a whole dataset's are cached."""
        if bad := dataset.count(rows)[0] - int(np.isfinite(values).all(1).sum()):
            raise MindtrainError(
                f"{dataset.source.key}: the reference model's log-probabilities are not finite for {bad:,} "
                "pair(s). Look at its weights; or, if compute_dtype is float16, use bfloat16."
            )
        if dataset.reference is not None:
            values = np.where(np.isnan(values), dataset.reference, values)
        dataset.reference = values
        try:
            if self.hosts.rank == 0 and not np.isnan(values).any():
                row_cache.keep_numbers(self._cache_key(dataset), values)
        except OSError as error:
            logger.warning(f"The reference log-probabilities cannot be cached: {error.strerror or error}.")

    def _cache_key(self, dataset: PreferenceDataset) -> str:
        """The layout and the chip count too: in 16 bits they change the rounding, and a new run should start at 0."""
        job, kernels = self.job, self.engine.kernels
        config, layout = job.choice.config, replace(job.layout, global_batch=0, micro_batches=0)
        settings = config.model_dump_json(exclude=set(config.file_keys)), job.meta_model.adaptation.model_dump_json()
        code = digest_of_files(source_files()), ms.__version__, job.choice.model_class.__qualname__
        device = repr(layout), kernels.chip, kernels.saturates, job.recipe.context.device_target
        return digest_of_values("reference", self.record.fingerprint, dataset.contents, settings, code, device)
