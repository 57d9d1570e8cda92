"""Having the host keep a tensor from the forward pass until the backward pass.

MindSpore does that for the result of a marked operator, within a lazily inlined subgraph, and only if the backward
pass reads that very result. What a kernel keeps is mostly its input, which has been reshaped, split or gathered by
operators that all layers share. So the kernel takes a copy, and the operator that makes it carries the mark.
"""

from mindspore import Tensor, nn

from mindtrain import internals


class Stashing(nn.Cell):
    """A cell that calls `stash` on each large tensor that its backward pass reads, and then uses only the result."""

    is_offloaded = False

    def keep_on_host(self, prefetch: int) -> None:
        """The tensors start on their way back `prefetch` operators before they are read."""
        self.is_offloaded, self.marked_copy = True, internals.offloaded_copy(prefetch)

    def stash(self, x: Tensor) -> Tensor:
        return self.marked_copy(x) if self.is_offloaded else x


def is_offloaded(cell: nn.Cell) -> bool:
    return isinstance(cell, Stashing) and cell.is_offloaded


def offloads_within(cell: nn.Cell) -> bool:
    return any(is_offloaded(inner) for _, inner in cell.cells_and_names())
