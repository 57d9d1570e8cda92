"""A step's figures and gradients, summed over its micro-batches.

The cells here take a batch's columns. They return this rank's share of the model's figures, and
the gradient, times the loss scale, of each weight that the rank stores.
"""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.each import add_into, each
from mindtrain.kernels.stash import offloads_within
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.tasks.network import Network

Tensors = tuple[Tensor, ...]


def _loss_weights(model: Network, rows: int) -> Tensor:
    return Tensor(np.tile([figure.weight for figure in model.figures], (rows, 1)), ms.float32)


def running_sums(weights: Sequence[ms.Parameter], layout: Layout) -> ms.ParameterTuple:
    """Return the tensors that micro-batches add their gradients to. The compiler finds them by this name."""
    needed = weights if layout.micro_batches > 1 else ()
    return ms.ParameterTuple(internals.float32_twin(weight, "accu_grads") for weight in needed)


class _Subgraph(nn.Cell):
    """Compiled once and called for each micro-batch, rather than inlined into each."""

    @ms.lazy_inline
    def __init__(self, model: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.model = model

    def construct(self, *batch: Tensor) -> Tensor:
        return self.model(*batch)


def _callable(model: Network, calls: int) -> nn.Cell:
    # In an inlined graph MindSpore recomputes layers before their turn, which saves no memory at all.
    # It offloads nothing there either.
    placed = zip(model.sections()[1], model.plan.layers())
    sparing = [layer for layer, place in placed if place.is_recomputed or offloads_within(layer)]
    return model if calls == 1 and all(map(internals.has_shared_graph, sparing)) else _Subgraph(model)


class _ScaledLoss(nn.Cell):
    def __init__(self, model: Network, scale: ms.Parameter, calls: int) -> None:
        super().__init__(auto_prefix=False)
        self.model, self.scale = _callable(model, calls), scale
        self.loss_weights = _loss_weights(model, 1)

    def construct(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        figures = self.model(*batch)
        return (figures * self.loss_weights).sum() * self.scale, figures


class MicroBatchGradients(nn.Cell):
    """One micro-batch, on a rank that holds the whole model. With `sums`, it adds its gradients to them."""

    def __init__(
        self, model: Network, weights: ms.ParameterTuple, scale: ms.Parameter, sums: ms.ParameterTuple, calls: int
    ) -> None:
        super().__init__(auto_prefix=False)
        self.loss, self.sums = _ScaledLoss(model, scale, calls), sums
        self.differentiate = ms.value_and_grad(self.loss, None, weights, has_aux=True)

    def construct(self, *batch: Tensor) -> tuple[Tensor, Tensors]:
        (_, figures), grads = self.differentiate(*batch)
        if len(self.sums) == 0:
            return figures, grads
        return ops.depend(figures, each(add_into, self.sums, grads)), ()


def partitioned_network(model: Network, layout: Layout) -> nn.Cell:
    """Return the forward pass over all micro-batches, in the form that the compiler partitions."""
    network = _callable(model, layout.micro_batches)
    if layout.micro_interleave > 1:
        network = nn.MicroBatchInterleaved(network, layout.micro_interleave)
    if layout.pp > 1:
        network = nn.PipelineCell(network, layout.micro_batches)
    elif layout.micro_batches > 1:
        network = nn.GradAccumulationCell(network, layout.micro_batches)
    return internals.with_split_inputs(network)


class PartitionedGradients(nn.Cell):
    """All micro-batches, scheduled by the compiler, which also sums the gradients over each weight's copies."""

    def __init__(
        self, model: Network, weights: ms.ParameterTuple, scale: ms.Parameter, sums: ms.ParameterTuple, mesh: Mesh
    ) -> None:
        super().__init__(auto_prefix=False)
        layout = mesh.layout
        self.network = partitioned_network(model, layout)
        self.weights, self.scale, self.sums = weights, scale, sums
        self.grad = ops.GradOperation(get_by_list=True, sens_param=True)
        self.loss_weights = _loss_weights(model, layout.stage_ranks)
        self.has_loss = mesh.stage == layout.loss_stage
        self.no_figures = Tensor(np.zeros((1, len(model.figures)), np.float32))
        # Without optimiser sharding, the compiler leaves the result in the sums and returns placeholders.
        self.result_is_in_sums = len(sums) > 0 and not layout.sharded_optimizer

    def construct(self, *batch: Tensor) -> tuple[Tensor, Any]:
        figures = self.network(*batch)
        grads = self.grad(self.network, self.weights)(*batch, self.loss_weights * self.scale)
        if not self.has_loss:
            figures = ops.depend(self.no_figures, figures)
        if self.result_is_in_sums:
            return figures, each(ops.Depend(), self.sums, grads)
        return figures, grads
