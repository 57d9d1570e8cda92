"""The one loop."""

import contextlib
import logging
import math
import signal
import time
import uuid
from dataclasses import replace
from typing import Any

import numpy as np

from mindtrain import registry
from mindtrain.checkpoint import store
from mindtrain.checkpoint.choosing import starting_weights
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import Health
from mindtrain.checkpoint.mirror import Mirror
from mindtrain.errors import MindtrainError
from mindtrain.heartbeat import phase
from mindtrain.parallel.cards import on_virtual_cards
from mindtrain.parallel.device import start_device
from mindtrain.parallel.host_group import HostGroup
from mindtrain.stop_signals import handling_stop_signals
from mindtrain.training import resume
from mindtrain.training.callbacks import Callback, MFLossMonitor, ObsMonitor
from mindtrain.training.callbacks.checkpoint_series import CheckpointSeries, with_series
from mindtrain.training.callbacks.tensorboard import TensorBoardWriter
from mindtrain.training.disks import Disks
from mindtrain.training.divergence import DivergenceWatch
from mindtrain.training.engine import Engine
from mindtrain.training.failures import HeldFailure
from mindtrain.training.figures import named_figures
from mindtrain.training.job import EVAL, TRAIN, Job
from mindtrain.training.profiling import StepProfiler
from mindtrain.training.run_folder import RunFolder, as_json, make_output_dir
from mindtrain.training.same_run import resumed_from
from mindtrain.training.step import REPORT
from mindtrain.training.throughput import Throughput

logger = logging.getLogger(__name__)


@registry.register("trainer", "CausalLanguageModelingTrainer", "ContrastiveLanguageImagePretrainTrainer")
class Trainer:
    """Callbacks are given this object: `job`, `engine`, `state`, `rank`, `step` and `output_dir` are theirs to read."""

    def __init__(self, job: Job) -> None:
        self.job, self.recipe = job, job.recipe
        self.folder = RunFolder(self.recipe)
        self.step = 0
        """The number of steps that the weights have been through."""
        self.set_aside: list[str] = []
        """The checkpoints that stopped counting as this run began."""
        self.callbacks: list[Callback] = [
            registry.build("callback", component, f"callbacks.{index}")
            for index, component in enumerate(self.recipe.callbacks)
        ]
        if not self._has(MFLossMonitor):
            self.callbacks.insert(0, MFLossMonitor())
        self.callbacks = with_series(self.callbacks)
        self.series = [callback for callback in self.callbacks if isinstance(callback, CheckpointSeries)]
        self.mirror = Mirror.of(self.recipe)
        if self.mirror and not self._has(ObsMonitor):
            self.callbacks.append(ObsMonitor())

    def _has(self, kind: type[Callback]) -> bool:
        return any(isinstance(callback, kind) for callback in self.callbacks)

    def _add(self, *callbacks: Callback) -> None:
        # Uploading comes last, so that it finds what the others have written.
        self.callbacks = sorted([*self.callbacks, *callbacks], key=lambda callback: isinstance(callback, ObsMonitor))

    def run(self) -> None:
        job, recipe = self.job, self.recipe
        self.output_dir = make_output_dir(recipe)
        with phase("waiting for the other ranks to join" if job.layout.ranks > 1 else "starting the device"):
            self.rank, chip = start_device(recipe, job.layout)
        self.hosts = HostGroup(self.rank, job.layout.ranks)
        with contextlib.ExitStack() as held:
            if self.mirror:
                held.callback(self.mirror.bucket.closed.set)
            if self.rank == 0 and recipe.trains:
                held.enter_context(self.folder.locked())
            resumed = self._find_checkpoint() if recipe.trains and not recipe.only_save_strategy else None
            job = self.job
            total = job.total_steps if recipe.trains else job.samplers[EVAL].steps_per_epoch
            self.profiler = StepProfiler(job, self.rank, self.step, total)
            held.enter_context(self.profiler.from_start_up())
            with phase("compiling"):
                self.engine = Engine(job, self.rank, job.kernels(chip))
                logger.info(f"Compiling for {chip or 'the CPU'}: {job.layout}.")
                self.state = self.engine.compile(range(self.step, max(job.total_steps, self.step + 1)))
            if recipe.only_save_strategy:
                saved = f"Saved {self.output_dir / 'strategy'}" if job.layout.partitioned else "Nothing is split here"
                logger.info(f"{saved}; stopping, as only_save_strategy asks.")
            elif recipe.trains:
                self.throughput = Throughput(job, on_ascend=chip is not None)
                self._begin(resumed)
                self.train()
            else:
                self._only_evaluate()

    def _only_evaluate(self) -> None:
        self._load(None)
        figures = self.evaluate()
        self.profiler.summarise(self.folder.last_run or "")
        if self.rank == 0:
            marks = {"virtual": True} if self.engine.kernels.chip and on_virtual_cards() else {}
            (self.output_dir / "eval.json").write_text(as_json(figures | marks) + "\n")

    def _find_checkpoint(self) -> Checkpoint | None:
        job = self.job
        with phase("looking for a checkpoint to resume from, and verifying it"):
            self.disks = Disks(self.output_dir, self.hosts, self.mirror)
            found = resume.pooled_candidates(self.recipe, job.resume_candidates, self.disks)
            self.job = job = replace(job, resume_candidates=tuple(found))
            if not job.resume_candidates:
                return None
            checkpoint = resume.newest_that_verifies(job.resume_candidates, self.disks)
        self.job = job = resumed_from(job, checkpoint.folder, checkpoint.manifest)
        checkpoint.require_weights_of(job.meta_model)
        self.step = checkpoint.manifest.progress.step
        for change in job.accepted_changes:
            logger.info(f"As accept_changes allows, {change}")
        logger.info(f"Resuming from {checkpoint.folder}, after step {self.step} of {job.total_steps}.")
        return checkpoint

    def _load(self, resumed: Checkpoint | None) -> None:
        job = self.job
        with phase("loading the weights"):
            if resumed:
                regions = {name: held.placement.region for name, held in self.state.tensors.items()}
                resume.fetch_shards(resumed, regions, self.disks)
                self.state.resume_from(resumed)
            else:
                weights = job.weights or starting_weights(self.recipe, job.choice.config, job.meta_model)
                logger.info(f"Weights: {weights.description}.")
                self.state.load_weights(weights)

    def _begin(self, resumed: Checkpoint | None) -> None:
        self._load(resumed)
        health = resumed.manifest.progress.health if resumed else Health()
        limit = self.recipe.runner_config.max_non_finite_steps
        self.watch = DivergenceWatch(limit, self.job.choice.config.vocab_size, health)
        with phase("waiting for the other ranks to load their weights"):
            self.run_id = resumed.manifest.run if resumed else self.hosts.first_ranks(uuid.uuid4().bytes).hex()
            self.hosts.wait_for_all()  # nothing is moved while a rank may still be reading it
        if self.disks.is_leader:
            candidates = self.job.resume_candidates
            rejected = candidates[: candidates.index(resumed.folder)] if resumed else ()
            self.set_aside = store.make_room(self.output_dir / store.FOLDER, self.run_id, self.step, list(rejected))
            if self.rank == 0:
                self.folder.begin(self.run_id, self.step)
            else:
                self.folder.name_run(self.run_id)
        self.hosts.wait_for_all()

    def train(self) -> None:
        self._add(*[TensorBoardWriter()] * (self.rank == 0 and self.recipe.tensorboard.enabled))
        self.failure = HeldFailure(self.hosts)
        self._signals: list[signal.Signals] = []
        with handling_stop_signals(self._note_signal) as renew_signal_handlers, contextlib.ExitStack() as held:
            for callback in self.callbacks:
                held.callback(callback.close)
                callback.on_train_begin(self)
            self._first_step, is_asked_to_stop, has_failed = self.step, False, False
            while self.step < self.job.total_steps and not (is_asked_to_stop or has_failed or self.watch.is_hopeless):
                with phase(self._doing()):
                    self._report(self._run_steps(range(self.step, self._next_pause())))
                    renew_signal_handlers()
                    flags = bool(self._signals), self.failure.error is not None, self._is_time_to_save()
                    is_asked_to_stop, has_failed, is_time_to_save = self.hosts.sum(np.array(flags, float)) > 0
                    if is_time_to_save and not (is_asked_to_stop or has_failed) and self.step < self.job.total_steps:
                        with self.failure.holding():
                            self.series[0].save(self, is_interim=True)
            with phase("finishing"):
                self._end(has_failed)

    def _note_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)

    def _is_time_to_save(self) -> bool:
        since_last = time.monotonic() - max(series.saved_at for series in self.series)
        return since_last >= min(series.seconds for series in self.series)

    def _doing(self) -> str:
        is_compiling = self.step == self._first_step and not self.engine.is_compiled_whole
        return f"{'compiling and ' * is_compiling}running step {self.step + 1} of {self.job.total_steps}"

    def _run_steps(self, steps: range) -> list[dict[str, Any]]:
        with self.profiler.around(steps.stop):
            started = time.perf_counter()
            queued = [self.engine.train(step) for step in steps]
            if steps.stop < self.job.total_steps:
                with self.failure.holding():
                    self.engine.read_ahead(steps.stop)
            reports = [report.asnumpy() for report in queued]
            seconds = (time.perf_counter() - started) / len(steps)
        results = [self._metrics(step, report, seconds) for step, report in zip(steps, reports)]
        self.step = steps.stop
        if self._evaluates_at(self.step):
            # After any other error, the other ranks may be waiting inside a collective.
            with self.failure.holding(MindtrainError if self.job.layout.ranks > 1 else None):
                results[-1] |= self.evaluate()
        return results

    def _report(self, results: list[dict[str, Any]]) -> None:
        for metrics in results:
            self.watch.see(metrics)
            if self.rank == 0:
                with self.failure.holding():
                    self.folder.append(metrics)
            for callback in self.callbacks:
                with self.failure.holding():
                    callback.on_step_end(self, metrics)

    def _end(self, has_failed: bool) -> None:
        """However the loop ended, save and upload. The other callbacks hear only of an end without an error."""
        if not has_failed:
            with self.failure.holding():
                self.profiler.summarise(self.run_id)
        for callback in self.callbacks:
            if isinstance(callback, CheckpointSeries | ObsMonitor) or not (has_failed or self.watch.has_diverged):
                with self.failure.holding():
                    callback.on_train_end(self)
        is_cut_short = self.step < self.job.total_steps
        if has_failed or self.watch.has_diverged or is_cut_short:
            self.failure.raise_on_every_rank()
        if self.failure.error:
            raise self.failure.error
        if self.watch.has_diverged:
            raise MindtrainError(
                f"The run has diverged by step {self.step}: {self.watch.cause}. "
                f"{store.last_good(self.output_dir, self.run_id)} "
                "Lower the learning rate, or look at the data and the loss scale."
            )
        if is_cut_short:
            # The launcher quotes whichever rank ends first, which may not be the one that got the signal.
            names = self.hosts.gather([number.name for number in self._signals])
            cause = next((own[0] for own in names if own), "a signal")
            raise MindtrainError(
                f"Stopped by {cause}, and saved after step {self.step}. Go on with --resume_training True."
            )

    def _next_pause(self) -> int:
        """With data sinking, up to `sink_size` steps are queued before the host waits for their results."""
        # Where any step's files may be bad, the ranks must be able to stop together before each.
        queues_steps = self.engine.sinks and not self.engine.feeds[TRAIN].reads_files
        sink_size = self.recipe.runner_config.sink_size if queues_steps else 1
        stride = self.job.samplers[TRAIN].steps_per_epoch if sink_size == -1 else sink_size
        last = min(self.step + stride, self.job.total_steps)
        for step in range(self.step + 1, last):
            is_wanted = any(callback.needs_state_at(step) for callback in self.callbacks)
            if is_wanted or self._evaluates_at(step) or self.profiler.needs_pause_at(step):
                return step
        return last

    def _evaluates_at(self, step: int) -> bool:
        recipe, epoch = self.recipe, self.job.samplers[TRAIN].steps_per_epoch
        intervals = (recipe.eval_step_interval, recipe.eval_epoch_interval * epoch, self.job.total_steps)
        return recipe.evaluates and any(interval > 0 and step % interval == 0 for interval in intervals)

    def _metrics(self, step: int, report: np.ndarray, seconds: float) -> dict[str, Any]:
        figures, sampler = self.engine.model.figures, self.job.samplers[TRAIN]
        values = report.tolist()
        of_step = dict(zip(REPORT, values[len(figures) :]))
        targets, tokens = self.job.datasets[TRAIN].count(rows := sampler.indices(step))
        return {
            "step": step + 1,
            "epoch": sampler.place_in_epoch(step)[0],
            **named_figures(figures, values, step + 1, self.job.total_steps),
            **of_step,
            "overflow": not math.isfinite(of_step["grad_norm"]),
            "tokens": tokens,
            "targets": targets,
            **self.throughput.figures(tokens, len(rows), seconds),
        }

    def _evaluate_batch(self, step: int, steps: int) -> np.ndarray:
        profiled = contextlib.nullcontext() if self.recipe.trains else self.profiler.around(step + 1)
        with phase(f"evaluating batch {step + 1} of {steps}"), profiled:
            with self.hosts.together():
                self.engine.feeds[EVAL].read_ahead(step)
            return self.engine.evaluate(step)

    def evaluate(self) -> dict[str, float]:
        """Return the model's figures as means over every target of the evaluation data, a short last batch included."""
        dataset, sampler = self.job.datasets[EVAL], self.job.samplers[EVAL]
        steps = range(sampler.steps_per_epoch)
        targets = [dataset.count(sampler.indices(step))[0] for step in steps]
        by_step = self.hosts.sum(np.array([self._evaluate_batch(step, len(steps)) for step in steps]))
        report = self.engine.model.evaluation_report(np.average(by_step, 0, targets).tolist())
        described = ", ".join(f"{name} {value:.6f}" for name, value in report.items())
        logger.info(f"Evaluation: {described}, over {sum(targets)} {self.job.task.target_name}.")
        return {f"eval_{name}": value for name, value in (report | {"targets": sum(targets)}).items()}
