"""The one loop, for every model and task.

Every rank runs it. The ranks must make the same collective calls in the same order, so none of them leaves the loop
alone. An error or a signal on one rank is noted, all ranks hear of it at the next pause, and they save and stop
together.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from mindspore import Tensor

from mindtrain import registry
from mindtrain.checkpoint.outcome import Outcome
from mindtrain.errors import MindtrainError
from mindtrain.heartbeat import phase
from mindtrain.parallel.device import start_device
from mindtrain.parallel.host_group import HostGroup
from mindtrain.stop_signals import handling_stop_signals
from mindtrain.tasks.reference import needs_reference
from mindtrain.training.best import BestWatch
from mindtrain.training.callbacks.callback_list import CallbackList
from mindtrain.training.callbacks.obs_monitor import ObsMonitor
from mindtrain.training.checkpoint_manager import CheckpointManager
from mindtrain.training.divergence import DivergenceWatch
from mindtrain.training.ending import outcome_after_loop, outcome_now, outcome_of_error, raise_unless_complete
from mindtrain.training.engine import Engine
from mindtrain.training.eval_callbacks import EvalCallbacks, EvalRun
from mindtrain.training.evaluation import save_figures
from mindtrain.training.failures import HeldFailure, HeldSignals
from mindtrain.training.figures import named_figures
from mindtrain.training.job import EVAL, TRAIN, Job
from mindtrain.training.profiling import StepProfiler
from mindtrain.training.reference import Reference
from mindtrain.training.run_folder import make_output_dir
from mindtrain.training.state import State
from mindtrain.training.step import REPORT
from mindtrain.training.throughput import Throughput

logger = logging.getLogger(__name__)


class Answering(Protocol):
    """Scores generated answers at each evaluation. `generation`, which builds on this package, has the class."""

    def compile(self, hosts: HostGroup, chip: str | None) -> State: ...

    def copy_weights(self, state: State) -> None: ...

    def run(self, answers_file: Path) -> dict[str, float]: ...


@registry.register("trainer", "CausalLanguageModelingTrainer", "ContrastiveLanguageImagePretrainTrainer")
class Trainer:
    """Callbacks are given this object. They may read `job`, `engine`, `state`, `rank`, `step` and `output_dir`.

    The constructor touches no device, so that a subclass can still refuse a job cheaply. The parts that need a device
    are all built in `_build_parts`, before any weight is loaded or any callback is called.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.recipe, self.output_dir = job, job.recipe, job.recipe.output_path
        self.step = 0
        """The number of steps that the weights have been through."""
        self.callbacks = CallbackList(job.recipe)
        self.eval_callbacks = EvalCallbacks(job.recipe)
        self.best_watch = BestWatch(job.recipe)
        self.outcome = outcome_now(self, "running")
        """How the run stands. It is final by the time that callbacks are closed."""
        self.answering: Answering | None = None
        """The runner sets this before `run`, if a metric needs generated answers."""
        self.reference: Reference | None = None
        """For a task that has a reference model, what checkpoints must keep of it."""

    def run(self) -> None:
        """Train or evaluate, as the recipe says."""
        with contextlib.ExitStack() as held:
            self._build_parts(held)
            if self.recipe.only_save_strategy:
                is_split = self.job.layout.partitioned
                saved = f"Saved {self.output_dir / 'strategy'}" if is_split else "Nothing is split here"
                logger.info(f"{saved}; stopping, as only_save_strategy asks.")
                return
            self._load_weights()
            if self.recipe.trains:
                self.checkpoints.begin()
                self.train()
            else:
                self._only_evaluate()

    def _build_parts(self, held: contextlib.ExitStack) -> None:
        """Start the device, find where the run resumes, and compile. `held` releases what this takes hold of."""
        recipe, layout = self.recipe, self.job.layout
        make_output_dir(recipe)
        with phase("starting the device"):
            self.rank, chip = start_device(recipe, layout)
        self.hosts = HostGroup(self.rank, layout.ranks)
        self.failure = HeldFailure(self.hosts)

        self.checkpoints = CheckpointManager(recipe, self.hosts)
        held.enter_context(self.checkpoints.holding_folder())
        self.job = job = self.checkpoints.resume(self.job)
        self.step = self.checkpoints.first_step
        limit = recipe.runner_config.max_non_finite_steps
        self.watch = DivergenceWatch(limit, job.choice.config.vocab_size, self.checkpoints.first_health)

        total = job.total_steps if recipe.trains else job.samplers[EVAL].steps_per_epoch
        self.profiler = StepProfiler(job, self.rank, self.step, total)
        held.enter_context(self.profiler.from_start_up())
        with phase("compiling"):
            self.engine = Engine(job, self.rank, job.kernels(chip))
            logger.info(f"Compiling for {chip or 'the CPU'}: {layout}.")
            self.state = self.engine.compile(range(self.step, max(job.total_steps, self.step + 1)))
            if self.answering:
                self.answering.compile(self.hosts, chip)

    def _load_weights(self) -> None:
        load = functools.partial(self.checkpoints.load, self.job, self.state)
        if needs_reference(self.job.task):
            self.reference = Reference(self.engine, self.checkpoints)
            self.reference.load(self.state, load)
        else:
            load()

    @property
    def is_complete(self) -> bool:
        """Whether the run has nothing left to do: it has had its last step, or has stopped improving."""
        return self.step >= self.job.total_steps or self.best_watch.is_out_of_patience

    def train(self) -> None:
        signals = HeldSignals(self.hosts)
        if getattr(self.job.task, "disable_dropout", False):
            logger.info("Any dropout, LoRA's included, is off. To keep it, set task.disable_dropout to False.")
        self.best_watch = self.checkpoints.best_watch(self.job)
        self._note(outcome_now(self, "running"))
        with handling_stop_signals(signals.note) as renew_signal_handlers, contextlib.ExitStack() as held:
            try:
                for callback in self.callbacks:
                    held.callback(callback.close)
                    callback.on_train_begin(self)
                if self.step == 0 and self.recipe.evaluates and self.recipe.eval_on_start:
                    self._evaluate_first()
                has_failed = self._run_loop(signals, renew_signal_handlers)
                with phase("finishing"):
                    self._finish(has_failed)
                    raise_unless_complete(self, has_failed, signals)
            except BaseException as error:
                self._note(outcome_of_error(self, error))
                raise

    def _run_loop(self, signals: HeldSignals, renew_signal_handlers: Callable[[], object]) -> bool:
        """Train until there is a reason to stop. Return whether any rank has failed."""
        throughput = Throughput(self.job, on_ascend=self.engine.kernels.chip is not None)
        while not (self.is_complete or self.watch.is_hopeless):
            # A rank that keeps others waiting between steps is hung, however busy it is.
            with phase(self._activity(), computes=self.hosts.ranks == 1):
                steps = range(self.step, self._next_pause())
                results = self._run_steps(steps, throughput)
                self.step = steps.stop
                self._evaluate_and_report(results)

                # Each rank knows only its own signals, errors and clock, so they share those before deciding.
                renew_signal_handlers()
                own = bool(signals.received), self.failure.error is not None, self.callbacks.is_save_overdue()
                is_asked_to_stop, has_failed, is_save_overdue = self.hosts.sum(np.array(own, float)) > 0
                if is_asked_to_stop or has_failed:
                    return bool(has_failed)
                if (is_save_overdue or self.best_watch.is_best_at(self.step)) and not self.is_complete:
                    with self.failure.holding():
                        self.callbacks.save_interim(self)
        return False

    def _activity(self) -> str:
        is_compiling = self.step == self.checkpoints.first_step and not self.engine.is_compiled_whole
        return f"{'compiling and ' * is_compiling}running step {self.step + 1} of {self.job.total_steps}"

    def _next_pause(self) -> int:
        """Return the step after which the host next waits. With data sinking, up to `sink_size` are queued first."""
        # A dataset that reads files as it goes may fail at any step, so the ranks must be able to stop before each.
        queues_steps = self.engine.sinks and not self.engine.feeds[TRAIN].reads_files
        sink_size = self.recipe.runner_config.sink_size if queues_steps else 1
        stride = self.job.samplers[TRAIN].steps_per_epoch if sink_size == -1 else sink_size
        last = min(self.step + stride, self.job.total_steps)
        for step in range(self.step + 1, last):
            if self.callbacks.needs_state_at(step) or self._evaluates_at(step) or self.profiler.needs_pause_at(step):
                return step
        return last

    def _evaluates_at(self, step: int) -> bool:
        recipe, epoch = self.recipe, self.job.samplers[TRAIN].steps_per_epoch
        intervals = (recipe.eval_step_interval, recipe.eval_epoch_interval * epoch, self.job.scheduled_steps)
        return recipe.evaluates and any(interval > 0 and step % interval == 0 for interval in intervals)

    def _run_steps(self, steps: range, throughput: Throughput) -> list[dict[str, Any]]:
        """Queue the steps, read the next rows while the device works, and return each step's metrics."""
        with self.profiler.around(steps.stop):
            started = time.perf_counter()
            queued = [self.engine.train(step) for step in steps]
            if steps.stop < self.job.total_steps:
                with self.failure.holding():
                    self.engine.read_ahead(steps.stop)
            reports = list(map(self._awaited, queued))
            seconds = (time.perf_counter() - started) / len(steps)
        return [self._metrics(step, report, seconds, throughput) for step, report in zip(steps, reports)]

    def _awaited(self, report: Tensor) -> np.ndarray:
        with self.engine.waiting():
            return report.asnumpy()

    def _metrics(self, step: int, report: np.ndarray, seconds: float, throughput: Throughput) -> dict[str, Any]:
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
            **throughput.figures(tokens, len(rows), seconds),
        }

    def _holding_shared_errors(self) -> contextlib.AbstractContextManager[None]:
        """After any other kind of error, the other ranks may be waiting inside a collective."""
        return self.failure.holding(MindtrainError if self.hosts.ranks > 1 else None)

    def _evaluate_first(self) -> None:
        """Evaluate the starting weights. They are not worth a save, so an error here ends the run at once."""
        with phase("evaluating the starting weights"):
            figures = self._all_figures(run := EvalRun(self.job, self.rank, 0))
            self.best_watch.see_first(figures)
            with self.hosts.together():
                self.checkpoints.record_first_evaluation(figures)
            for callback in self.callbacks:
                with self.hosts.together():
                    callback.on_first_evaluation(self, figures)
            self.eval_callbacks.end(run, figures, self.hosts)

    def _evaluate_and_report(self, results: list[dict[str, Any]]) -> None:
        """Report the steps that have just run, with an evaluation after the last of them if one is due."""
        figures, run = {}, EvalRun(self.job, self.rank, self.step)
        if self._evaluates_at(self.step):
            with self._holding_shared_errors():
                figures = self._all_figures(run)
                if self.best_watch.ranking:
                    # A user's metric may differ from rank to rank, but all must agree on when to save and to stop.
                    self.best_watch.see(self.step, self.hosts.gather(figures)[0])
        for metrics in (*results[:-1], results[-1] | figures):
            self._report(metrics)
        if figures:
            with self._holding_shared_errors():
                self.eval_callbacks.end(run, figures, self.hosts)
            for callback in self.callbacks:
                if isinstance(callback, ObsMonitor):
                    callback.records_are_due |= self.eval_callbacks.uploads

    def _report(self, metrics: dict[str, Any]) -> None:
        self.watch.see(metrics)
        with self.failure.holding():
            self.checkpoints.record(metrics)
        for callback in self.callbacks:
            with self.failure.holding():
                callback.on_step_end(self, metrics)

    def _finish(self, has_failed: bool) -> None:
        """Keep the weights however the loop ended. The other callbacks hear only of an end without an error."""
        if not has_failed:
            with self.failure.holding():
                self.profiler.summarise(self.checkpoints.run_id)
        keeping_weights = self.callbacks.that_keep_weights()
        for callback in self.callbacks:
            # The last save may itself find that the weights have diverged, so this is asked anew for each callback.
            if callback in keeping_weights or not (has_failed or self.watch.has_diverged):
                if (outcome := outcome_after_loop(self, has_failed)) != self.outcome:
                    self._note(outcome)
                with self.failure.holding():
                    callback.on_train_end(self)
        if self.outcome.state == "stopped_early":
            logger.info(f"Stopped early, after step {self.step}: {self.outcome.reason}")
        if self.is_complete and not has_failed and (best := self.best_watch.best):
            self.best_watch.warn_if_no_gain()
            self.checkpoints.fetch_best(best.step)

    def _note(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.checkpoints.record_outcome(outcome)

    def _only_evaluate(self) -> None:
        figures = self._all_figures(run := EvalRun(self.job, self.rank, self.step))
        self.profiler.summarise(self.checkpoints.run_id)
        save_figures(run, figures, on_ascend=self.engine.kernels.chip is not None)
        self.eval_callbacks.end(run, figures, self.hosts)

    def _all_figures(self, run: EvalRun) -> dict[str, float]:
        self.eval_callbacks.begin(run, self.hosts)
        figures = self.evaluate()
        if self.answering is None:
            return figures
        self.answering.copy_weights(self.state)
        return figures | self.answering.run(run.answers_file)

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

    def _evaluate_batch(self, step: int, steps: int) -> np.ndarray:
        profiled = contextlib.nullcontext() if self.recipe.trains else self.profiler.around(step + 1)
        is_compiling = step == 0 and self.step == self.checkpoints.first_step and not self.engine.is_compiled_whole
        activity = f"{'compiling and ' * is_compiling}evaluating batch {step + 1} of {steps}"
        with phase(activity, computes=self.hosts.ranks == 1), profiled:
            with self.hosts.together():
                self.engine.feeds[EVAL].read_ahead(step)
            return self.engine.evaluate(step)
