"""One optimiser step: gradients, their global norm, the overflow test, clipping and the update.

The rate comes from a table on the device, indexed by the number of updates so far, so a skipped step leaves the
schedule where it was. The host waits for the card once, to learn the rate and whether to skip.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.config.schema import Positive
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.each import as_float32, copy_into, each, l2_norm
from mindtrain.kernels.overflow import OverflowFlag
from mindtrain.layers.weights import stored_name
from mindtrain.operators import narrow, split, stack, total
from mindtrain.parallel.mesh import Mesh
from mindtrain.registry import register
from mindtrain.tasks.network import Network
from mindtrain.training.gradients import MicroBatchGradients, PartitionedGradients, Tensors, running_sums
from mindtrain.training.loss_scale import LossScale, ScaleSetting
from mindtrain.training.model_state import StateUpdate
from mindtrain.training.optimizers import Optimizer
from mindtrain.training.optimizers.rates import rate_at

REPORT = ("grad_norm", "lr", "loss_scale")
"""A step returns the model's figures, and then these."""
_SATURATED = 3e38
"""The sum over ranks comes after the flag is read, so an overflow there shows only as float32's largest number."""
_multiply = ops.Mul()


@dataclass(frozen=True)
class StepParts:
    model: Network
    optimizer: Optimizer
    mesh: Mesh
    kernels: KernelChoice
    rates: np.ndarray


def _scaled(factor: Tensor, grad: Tensor) -> Tensor:
    """The factor must come first, so that an optimiser can reshape what it makes of a gradient.

    The compiler follows the first inputs of each Reshape. If they lead to a gradient, it imposes the slice's shape.
    """
    return _multiply(factor, grad)


class Update(nn.Cell):
    """Takes this rank's figures and scaled gradients. With no gradients, it takes them from `sums`."""

    def __init__(self, parts: StepParts, scale: LossScale, sums: ms.ParameterTuple, max_norm: float | None) -> None:
        super().__init__(auto_prefix=False)
        layout = parts.mesh.layout
        self.optimizer, self.scale, self.sums, self.max_norm = parts.optimizer, scale, sums, max_norm
        # The compiler wants to see every stage's sums in the graph. It drops these when it cuts the pipeline.
        here = set(map(id, parts.optimizer.working))
        elsewhere = [weight for weight in parts.model.trainable_params() if id(weight) not in here]
        self.sums_of_other_stages = running_sums(elsewhere, layout)
        self.world = parts.mesh.group(layout.ranks)
        self.saturates, self.overflow_flag = parts.kernels.saturates, OverflowFlag()
        self.infinity = Tensor(np.inf, ms.float32)
        self.is_fused = parts.kernels.fuses("The update")
        self.rates = ms.Parameter(Tensor(parts.rates, ms.float32), name="rates", requires_grad=False)
        self.count = ms.Parameter(Tensor(0, ms.int32), name="update_count", requires_grad=False)
        # 0 where another rank counts the same slice in the norm. Which those are is known only after compiling.
        shares = np.ones(len(parts.optimizer.weights), np.float32)
        self.norm_shares = ms.Parameter(Tensor(shares), name="norm_shares", requires_grad=False)
        self.sums_over_ranks = layout.ranks > 1 and not layout.partitioned
        self.update_state = StateUpdate(parts.model, parts.mesh.stage)
        tied = parts.model.tied_across_stages()
        self.shared = tuple(index for index, own in enumerate(parts.optimizer.working) if stored_name(own) in tied)
        if self.shared:
            self.pipeline_ends = parts.mesh.group(2, stride=layout.ranks - layout.stage_ranks)
        if self.sums_over_ranks:
            self.all_reduce = ops.AllReduce()

    def construct(self, figures: Tensor, scaled: Tensors) -> Tensor:
        grads = each(as_float32, scaled if len(scaled) > 0 else self.sums)
        if self.sums_over_ranks:
            grads = each(self.all_reduce, grads)
        for index in self.shared:
            grads = grads[:index] + (self.pipeline_ends.sum(grads[index]),) + grads[index + 1 :]
        scale = self.scale.value * 1.0
        # The strategy search may hand each rank the rows of several. Over all ranks, their mean sums to the same.
        figures, norm, finite = self.over_all_ranks(internals.MeanExt()(figures, (0,)), grads, scale)
        rate = rate_at(self.rates, self.count)
        report = ops.concat((figures, stack((norm, rate, scale))))

        factor = 1 / scale
        if self.max_norm is not None:
            factor = factor * ops.minimum(self.max_norm / (norm + 1e-6), 1.0)
        if finite:
            count = self.count
            if self.is_fused:
                # The fused update reads its rate on the host. That costs no second wait if nothing is launched first.
                factor, count = ops.depend((factor, count), float(rate))
            updated = self.optimizer(each(ops.partial(_scaled, factor), grads), rate, count * 1)
            copy_into(self.count, self.update_state(figures, updated) + 1)
        done = ops.depend(report, (self.scale(finite), self.count * 1))
        # The compiler neither orders nor keeps an in-place operator unless it is told to.
        if self.sums:
            done = ops.depend(done, each(ops.partial(self.clear, done), self.sums))
        if self.sums_of_other_stages:
            each(copy_into, self.sums_of_other_stages, self.sums_of_other_stages)
        return done

    def over_all_ranks(self, figures: Tensor, grads: Tensors, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the step's figures, its gradient norm, and whether nothing overflowed."""
        squares = total(ops.square(stack(each(l2_norm, grads))) * self.norm_shares, 0, True)
        own = ops.concat((figures, squares))
        if not self.saturates:
            figures, squares = split(self.world.sum(own), (figures.shape[0], 1), 0)
            norm = ops.sqrt(squares.reshape(())) / scale
            return figures, norm, ops.isfinite(norm)
        # The flag travels as a count of its own, because saturating arithmetic turns an infinity into a number.
        totals = self.world.sum(ops.concat((own, self.overflow_flag(own))))
        figures, squares, flags = split(totals, (figures.shape[0], 1, 1), 0)
        finite = ops.logical_and(flags == 0, squares < _SATURATED).reshape(())
        return figures, ops.select(finite, ops.sqrt(squares.reshape(())) / scale, self.infinity), finite

    def clear(self, after: Tensor, running_sum: Tensor) -> Tensor:
        if self.is_fused:
            return ops.Depend()(running_sum, after).zero_()
        # Zeros that the compiler cannot fold into a weight-sized constant. Times 0 would keep a NaN.
        return copy_into(running_sum, ops.Less()(ops.Depend()(running_sum, after), running_sum))

    def scalars(self) -> list[ms.Parameter]:
        """Return what a checkpoint must hold of this cell."""
        return [self.count, *(self.scale.get_parameters() if self.scale.is_dynamic else ())]


@register("wrapper", "MFTrainOneStepCell", "MFPipelineWithLossScaleCell")
class MFTrainOneStepCell(nn.Cell):
    """One training step: the gradients of its micro-batches, and then the update.

    Args:
        scale_sense: The loss scale, which keeps small float16 gradients from rounding to 0: a fixed number, or a
            mapping whose `type` says whether it adapts.
        use_clip_grad: Scales the gradients down whenever their global norm is above `max_grad_norm`.
        max_grad_norm: The largest global norm that `use_clip_grad` lets through.
    """

    def __init__(
        self,
        parts: StepParts,
        scale_sense: ScaleSetting = 1.0,
        use_clip_grad: bool = False,
        max_grad_norm: Positive = 1.0,
    ) -> None:
        super().__init__(auto_prefix=False)
        layout, weights = parts.mesh.layout, parts.optimizer.working
        scale, sums = LossScale(scale_sense), running_sums(weights, layout)
        if layout.partitioned:
            self.gradients = PartitionedGradients(parts.model, weights, scale.value, sums, parts.mesh)
        else:
            calls_in_graph = layout.micro_batches if parts.kernels.chip else 1
            self.gradients = MicroBatchGradients(parts.model, weights, scale.value, sums, calls_in_graph)
        self.update = Update(parts, scale, sums, max_grad_norm if use_clip_grad else None)
        self.passes = 1 if layout.partitioned else layout.micro_batches

    def construct(self, *batch: Tensor) -> Tensor:
        figures, grads = self.gradients(*self.micro_batch(batch, 0))
        for index in range(1, self.passes):
            figures = figures + self.gradients(*self.micro_batch(batch, index))[0]
        return self.update(figures, grads)

    def micro_batch(self, batch: Sequence[Tensor], index: int) -> Sequence[Tensor]:
        if self.passes == 1:
            return batch
        rows = batch[0].shape[0] // self.passes
        return [narrow(column, 0, index * rows, rows) for column in batch]
