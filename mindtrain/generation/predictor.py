"""One rank's compiled prediction graphs. A run, `rehearse` and `verify` all use the ones built here."""

from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from mindtrain import internals
from mindtrain.generation.pictures import Pictures, with_images
from mindtrain.heartbeat import waiting_for_ranks
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.weights import Role
from mindtrain.models.base import Model
from mindtrain.parallel.device import compiled_splits, declare_inputs
from mindtrain.parallel.host_group import HostGroup
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.parallel.pipeline import keeping_sends
from mindtrain.rows import Prompts
from mindtrain.tasks.predicting import build_predictors, call_widths
from mindtrain.training.compile_cache import compiling
from mindtrain.training.job import Job
from mindtrain.training.state import State, held_weights

PREFILL, DECODE = 0, 1


class _Prediction(nn.Cell):
    def __init__(self, model: Model) -> None:
        super().__init__(auto_prefix=False)
        self.model = model

    def construct(self, *columns: Tensor) -> tuple[Tensor]:
        return keeping_sends(self.model.predict(*columns))


def _graph(model: Model, layout: Layout) -> nn.Cell:
    network = _Prediction(model)
    return (internals.with_split_inputs(network) if layout.partitioned else network).set_train(False)


def shard_of(layout: Layout, rank: int) -> slice:
    """Return which of a batch's prompts a rank computes."""
    first = layout.data_shard_of(rank) * layout.micro_rows
    return slice(first, first + layout.micro_rows)


def own_results(returned: Sequence[Tensor], layout: Layout, rank: int) -> np.ndarray:
    """Keep only this rank's rows, because the compiler may have given it those of every data shard."""
    results = returned[0].asnumpy()
    return results[shard_of(layout, rank)] if len(results) > layout.micro_rows else results


class Predictor:
    """With a KV cache, `graphs` holds prefill and decode. Without one, it holds a graph that takes whole texts."""

    def __init__(self, job: Job, rank: int, kernels: KernelChoice) -> None:
        self.job, self.rank, self.kernels = job, rank, kernels
        layout, mesh = job.layout, Mesh(job.layout, rank)
        models = build_predictors(job.recipe, job.choice, mesh, kernels, job.rows)
        self.widths = call_widths(job.choice, job.task, job.rows.seq_length)
        self.graphs = [_graph(model, layout) for model in models]
        self.own_rows = shard_of(layout, rank)
        self.has_results = mesh.stage == layout.loss_stage and mesh.row.index == 0
        """Whether this is the rank that reports its data shard's results."""
        self._weights = [weight for weight in models[0].weights_of(mesh.stage) if weight.spec.role is not Role.CACHE]

    def blank(self, graph: int) -> tuple[np.ndarray, ...]:
        job = self.job
        prompts = Prompts.of([[0]] * job.layout.global_batch, np.zeros(1, int), self.widths[graph], job.rows.seq_length)
        return with_images(
            prompts, Pictures(job).columns(job) if job.rows.images else None, has_pixels=graph == PREFILL
        )

    def compile(self) -> State:
        """Return this rank's weights, which are still all zero."""
        layout = self.job.layout
        is_compiled_whole = self.kernels.chip is not None and self.job.recipe.context.mode == ms.GRAPH_MODE
        with compiling(self.job, HostGroup(self.rank, layout.ranks), self.kernels):
            for number, graph in enumerate(self.graphs if is_compiled_whole else ()):
                blank = self.blank(number)
                if layout.partitioned:
                    internals.forget_accumulation()
                    declare_inputs([column.ndim for column in blank], layout)
                graph.compile(*self._passed(blank))
        self.graphs[0].init_parameters_data()
        splits = compiled_splits(self.graphs[0]) if layout.partitioned else None
        return State(held_weights(self._weights, splits, self.rank), {}, {})

    def warm_up(self) -> None:
        """Call each graph once. A CPU compiles a graph only then, and a card loads its kernels."""
        for number in range(len(self.graphs)):
            self(number, self.blank(number))

    def _passed(self, columns: Sequence[np.ndarray]) -> list[Tensor]:
        return [Tensor(column[self.own_rows]) for column in columns]

    def __call__(self, graph: int, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Take a whole batch, and return the results of `own_rows`. They mean nothing without `has_results`."""
        with waiting_for_ranks(computes=self.kernels.chip is None):
            return own_results(self.graphs[graph](*self._passed(columns)), self.job.layout, self.rank)
