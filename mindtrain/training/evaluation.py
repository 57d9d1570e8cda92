"""The figures of one batch of the evaluation data, from the forward pass alone wherever MindSpore allows that."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.kernels.each import copy_into, each
from mindtrain.models.base import Model
from mindtrain.parallel.cards import on_virtual_cards
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.pipeline import keeping_sends
from mindtrain.training.eval_callbacks import EvalRun
from mindtrain.training.feed import Columns
from mindtrain.training.gradients import partitioned_network
from mindtrain.training.run_folder import as_json
from mindtrain.training.step import MFTrainOneStepCell


class Evaluation(nn.Cell):
    def __init__(self, model: Model, layout: Layout) -> None:
        super().__init__(auto_prefix=False)
        in_graph = replace(layout, micro_batches=layout.micro_batches // _passes(layout))
        self.network = partitioned_network(model, in_graph) if layout.partitioned else model

    def compile_for(self, batch: Columns) -> None:
        self.set_train(False).compile(*map(Tensor, batch))

    def construct(self, *batch: Tensor) -> tuple[Tensor]:
        return keeping_sends(self.network(*batch))


class InterleavedEvaluation(nn.Cell):
    """A training step without its update, because the compiler crashes on an interleaved graph with no gradients.

    Nothing is dropped out, as the batch's seeds are 0.
    """

    def __init__(self, step: MFTrainOneStepCell, gradients: nn.Cell | None = None) -> None:
        """`gradients` takes the place of the step's own, to evaluate another network on the same weights."""
        super().__init__(auto_prefix=False)
        self.gradients, self.update = step.gradients if gradients is None else gradients, step.update

    def compile_for(self, batch: Columns) -> None:
        self.set_train().compile(*map(Tensor, batch))

    def construct(self, *batch: Tensor) -> tuple[Tensor]:
        figures, grads = self.gradients(*batch)
        done = ops.depend(figures, grads)
        # The next training step adds to the same sums.
        done = ops.depend(done, each(ops.partial(self.update.clear, done), self.update.sums))
        each(copy_into, self.update.sums_of_other_stages, self.update.sums_of_other_stages)
        return (done,)


def save_figures(run: EvalRun, figures: dict[str, float], on_ascend: bool) -> None:
    """Write eval.json, for a run that only evaluates."""
    if run.rank == 0:
        marks = {"virtual": True} if on_ascend and on_virtual_cards() else {}
        (run.output_dir / "eval.json").write_text(as_json(figures | marks) + "\n")


def _passes(layout: Layout) -> int:
    """Outside a pipeline, the compiler schedules micro-batches only for training."""
    return 1 if layout.pp > 1 else layout.micro_batches


def calls_for(batch: Columns, layout: Layout) -> Iterator[Columns]:
    return zip(*(np.split(column, _passes(layout)) for column in batch))


def share_of_figures(results: Iterable[Sequence[Tensor]], figures: int, layout: Layout, rank: int) -> np.ndarray:
    """Return what this rank adds to each of a batch's figures. The compiler may have handed it several ranks' rows."""
    arrays = [result.asnumpy() for (result,) in results]
    if layout.stage_of(rank) != layout.loss_stage:
        return np.zeros(figures)
    return np.sum([array.mean(0, np.float64) for array in arrays], 0)
