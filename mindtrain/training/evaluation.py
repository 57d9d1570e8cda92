"""The forward pass alone, over one batch of the evaluation data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from mindspore import Tensor, nn

from mindtrain.parallel.layout import Layout
from mindtrain.parallel.pipeline import keeping_sends
from mindtrain.tasks.network import Network
from mindtrain.training.feed import Columns
from mindtrain.training.gradients import partitioned_network


class Evaluation(nn.Cell):
    def __init__(self, model: Network, layout: Layout) -> None:
        super().__init__(auto_prefix=False)
        in_graph = replace(layout, micro_batches=layout.micro_batches // _passes(layout))
        self.network = partitioned_network(model, in_graph) if layout.partitioned else model

    def construct(self, *batch: Tensor) -> tuple[Tensor]:
        return keeping_sends(self.network(*batch))


def _passes(layout: Layout) -> int:
    """Outside a pipeline, the compiler schedules micro-batches only for training."""
    return 1 if layout.pp > 1 else layout.micro_batches


def calls_for(batch: Columns, layout: Layout) -> Iterator[Columns]:
    return zip(*(np.split(column, _passes(layout)) for column in batch))


def share_of_figures(results: Iterable[Sequence[Tensor]], figures: int, layout: Layout, rank: int) -> np.ndarray:
    """Return what this rank adds to each of a batch's figures. The compiler may have handed it several ranks' rows."""
    arrays = [result.asnumpy() for (result,) in results]
    if layout.stage_of(rank) != layout.pp - 1:
        return np.zeros(figures)
    return np.sum([array.mean(0, np.float64) for array in arrays], 0)
