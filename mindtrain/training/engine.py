"""One rank's model and compiled steps. Training, `rehearse` and `verify` all run the graphs built here."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from mindtrain import internals, registry
from mindtrain.checkpoint.sources import left_in_base
from mindtrain.config.schema import Component
from mindtrain.heartbeat import waiting_for_ranks
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.overflow import OverflowFlag
from mindtrain.parallel.device import compiled_splits, declare_inputs
from mindtrain.parallel.gradient_sums import sum_gradients_in_float32
from mindtrain.parallel.host_group import HostGroup
from mindtrain.parallel.mesh import Mesh
from mindtrain.tasks.building import build_network
from mindtrain.training.compile_cache import compiling
from mindtrain.training.evaluation import Evaluation, InterleavedEvaluation, calls_for, share_of_figures
from mindtrain.training.feed import Feed
from mindtrain.training.job import EVAL, TRAIN, Job
from mindtrain.training.layer_graphs import share_layer_graphs
from mindtrain.training.optimizers.building import build_optimizer
from mindtrain.training.state import Held, State, held_like, held_state, held_weights, placement_in_stage, placement_of
from mindtrain.training.step import StepParts
from mindtrain.training.tuning import configure_tuning, tuned_batches


def _rates_of(job: Job, given: np.ndarray | None, schedule: Component | None) -> np.ndarray:
    """Return a schedule's rate for each of the job's updates. Rates that are given stand in for every schedule."""
    if given is not None:
        return given
    return replace(job, recipe=job.recipe.model_copy(update={"lr_schedule": schedule})).rates()


class Engine:
    def __init__(self, job: Job, rank: int, kernels: KernelChoice, rates: np.ndarray | None = None) -> None:
        recipe, layout = job.recipe, job.layout
        self.job, self.rank, self.kernels = job, rank, kernels
        ms.set_seed(recipe.seed)
        self.mesh = Mesh(layout, rank, recompute_collectives=recipe.recompute_config.mp_comm_recompute)
        self.model = build_network(recipe, job.choice, self.mesh, kernels, job.rows)
        self.feeds = {
            key: Feed(dataset, job.samplers.get(key), layout, rank, key == TRAIN, self.model.inputs)
            for key, dataset in job.datasets.items()
        }
        if layout.partitioned:
            internals.forget_accumulation()
            sum_gradients_in_float32()
            blank = next(iter(self.feeds.values())).columns(None)
            declare_inputs([column.ndim for column in blank], layout)
        self.is_compiled_whole = kernels.chip is not None and recipe.context.mode == ms.GRAPH_MODE
        if self.is_compiled_whole and recipe.context.share_layer_graphs:
            share_layer_graphs(self.model, layout, kernels)
        self.sinks = self.is_compiled_whole and recipe.runner_config.sink_mode
        self._weights = self.model.weights_of(self.mesh.stage)
        self._trained = [weight for weight in self._weights if weight.requires_grad]
        self.optimizer: Any = None
        if recipe.trains:
            self.optimizer = build_optimizer(recipe.optimizer, self._trained, kernels, self.mesh)
            rates_of = functools.partial(_rates_of, job, rates)
            if settings := getattr(self.optimizer, "group_settings", None):
                settings.follow(recipe.lr_schedule, rates_of)
            parts = StepParts(self.model, self.optimizer, self.mesh, kernels, rates_of(recipe.lr_schedule))
            self.step = registry.build("wrapper", recipe.runner_wrapper, "runner_wrapper", parts=parts)
        self.evaluation: Evaluation | InterleavedEvaluation | None = None
        if recipe.evaluates:
            is_interleaved = layout.pp_chunks > 1
            self.evaluation = InterleavedEvaluation(self.step) if is_interleaved else Evaluation(self.model, layout)
        self._start_sending: Callable[[], None] | None = None
        self._is_sending = False
        self._overflow_flag = OverflowFlag() if kernels.saturates else None
        self._tuned_batches: Iterator[list[Tensor]] | None = None

    def compile(self, steps: range) -> State:
        """Compile for a run over `steps`, and return this rank's tensors, which are still all zero."""
        with compiling(self.job, HostGroup(self.rank, self.job.layout.ranks), self.kernels):
            self.graph = self._compile_step(steps) if self.job.recipe.trains else self._compile_evaluation()
            if self.job.recipe.trains and self.evaluation is not None:
                self._compile_evaluation()
        self.graph.init_parameters_data()
        return self._state()

    def _compile_step(self, steps: range) -> nn.Cell:
        feed, layout = self.feeds[TRAIN], self.job.layout
        graph, arguments = self.step, feed.passed(None)
        if self.job.recipe.auto_tune and not self.sinks:
            self._tuned_batches = tuned_batches(feed.pipeline(steps), self.job.recipe)
        if self.sinks:
            shards = layout.dp if layout.partitioned and not layout.full_batch else 1
            graph, self._start_sending = internals.fed_by_queue(
                self.step, feed.pipeline(steps), feed.columns(None), shards
            )
            # Collecting this stops the pipeline. That must wait for the end, yet precede MindSpore's own shutdown.
            atexit.register(setattr, self, "_start_sending", None)
            arguments = []
        graph.set_train()
        if self.is_compiled_whole:
            graph.compile(*arguments)
        return graph

    def _state(self) -> State:
        layout = self.job.layout
        splits = compiled_splits(self.graph) if layout.partitioned else None
        for weight in (weight for weight in self._weights if weight.spec.is_gathered):
            assert splits is not None
            splits[weight.name] = self.mesh.as_compiled(self.mesh.data_shards(weight.spec.split)[0])

        weights = held_weights(self._weights, splits, self.rank)
        if self.optimizer is None:
            return State(weights, {}, {})
        placements = [placement_of(weight, splits, self.rank) for weight in self._trained]
        for original, weight, where in zip(self.optimizer.weights, self._trained, placements):
            weights |= held_like(weight, (original,) if original is weight else (original, weight), where)
        for index, weight_slice in self.optimizer.weight_slices.items():
            weight_slice.locate(placement_in_stage(self._trained[index], splits, self.rank))
        state: dict[str, Held] = {}
        for name, tensor in self.optimizer.state_tensors.items():
            state |= held_state(name, tensor, splits, self.rank, layout)
        shares = [float(where.is_first_copy) for where in placements]
        internals.overwrite(self.step.update.norm_shares, np.array(shares))
        scalars = {parameter.name: parameter for parameter in self.step.update.scalars()}
        return State(weights, state, scalars | self.optimizer.own_scalars, left_in_base(self.model).keys())

    def train(self, step: int | None) -> Tensor:
        """Start a step, and return its report without waiting for it. Steps must come in order; None is a blank one."""
        feed = self.feeds[TRAIN]
        if self._overflow_flag is not None:
            self._overflow_flag.clear()
        if self.sinks:
            if self._start_sending and not self._is_sending and step is not None:
                configure_tuning(self.job.recipe)
                self._start_sending()
                self._is_sending = True
            if step is not None:
                feed.wait_for(step)
            with self.waiting():
                return self.graph()
        if self._tuned_batches and step is not None:
            batch = next(self._tuned_batches, [])
            feed.wait_for(step)
        else:
            batch = feed.passed(step)
        with self.waiting():
            if self.is_compiled_whole or self.job.layout.micro_batches == 1:
                return self.step(*batch)
            # Run the step's own loop in Python: each part compiles once, however many micro-batches there are.
            return self.step.construct(*batch)

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Mark a wait for the device. Where that is the CPU, a busy processor means that the step is moving on."""
        return waiting_for_ranks(computes=self.kernels.chip is None)

    def read_ahead(self, step: int) -> None:
        """Raise whatever would keep the next step from getting its rows."""
        feed = self.feeds[TRAIN]
        (feed.wait_for if self.sinks or self._tuned_batches else feed.read_ahead)(step)

    def _compile_evaluation(self) -> nn.Cell:
        assert self.evaluation is not None
        if self.is_compiled_whole:
            internals.forget_accumulation()
            blank = next(calls_for(self.feeds[EVAL].columns(None), self.job.layout))
            self.evaluation.compile_for(blank)
        return self.evaluation

    def evaluate(self, step: int | None) -> np.ndarray:
        """Return this rank's share of the model's figures on one batch of the evaluation data."""
        assert self.evaluation is not None
        layout = self.job.layout
        calls = calls_for(self.feeds[EVAL].take(step), layout)
        with self.waiting():
            results = [self.evaluation(*map(Tensor, call)) for call in calls]
            return share_of_figures(results, len(self.model.figures), layout, self.rank)
