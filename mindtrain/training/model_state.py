"""Changing what a model holds that no gradient changes, such as a router's balancing bias."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain.layers.base import stated
from mindtrain.operators import look_up
from mindtrain.tasks.network import Network


class StateUpdate(nn.Cell):
    """Calls `update_state` on each layer of this stage that has state."""

    def __init__(self, network: Network, stage: int) -> None:
        super().__init__(auto_prefix=False)
        cells = [cell for cell, place in network.places() if place.stage == stage]
        layers = [inner for cell in cells for _, inner in cell.cells_and_names() if stated(inner, "state_figures")]
        numbers = {figure.name: number for number, figure in enumerate(network.figures)}
        self.updates = tuple(layer.update_state for layer in layers)
        self.wanted = tuple(Tensor([numbers[name] for name in layer.state_figures], ms.int32) for layer in layers)

    def construct(self, figures: Tensor, result: Tensor) -> Tensor:
        """Take the whole step's figures. Return `result`, which then waits for the changes."""
        for update, wanted in zip(self.updates, self.wanted):
            result = ops.depend(result, update(look_up(figures, wanted)))
        return result
