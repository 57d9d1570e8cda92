"""Keeping a pipeline whole where weights are frozen.

A stage always sends back the gradient of what it received. But the compiler drops the matching Receive if what was sent
depends on no trained weight, and a stage with no such weight has no backward pass at all. An anchor is a trained weight
of one element, whose gradient is 0 and which is never saved. Its layer's result is made to depend on it.
"""

from collections.abc import Sequence

import mindspore as ms
from mindspore import nn

from mindtrain.layers.base import ANCHOR, PerRank, stated
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec
from mindtrain.parallel.pipeline import Place


def anchor_stages(setup: Setup, first: list[nn.Cell], places: Sequence[tuple[nn.Cell, Place]]) -> None:
    """`first` are the cells that come before the layers."""
    # What an encoder makes goes through a later cell, so a frozen encoder still has no backward pass.
    encoder_ends = max((index + 1 for index, cell in enumerate(first) if stated(cell, "is_encoder_block")), default=0)
    for cell in first[encoder_ends:]:
        if not cell.trainable_params():
            _anchor_within([cell], setup)
    for stage in range(setup.mesh.layout.pp):
        own = [cell for cell, place in places if place.stage == stage]
        if not any(cell.trainable_params() for cell in own):
            _anchor_within(own, setup)


def _anchor_within(cells: list[nn.Cell], setup: Setup) -> None:
    """Give an anchor to the first layer that has per-rank code with weights, if any has."""
    for layer in (inner for cell in cells for _, inner in cell.cells_and_names()):
        if isinstance(getattr(layer, "run", None), PerRank):
            spec = WeightSpec((1,), (None,), 0.0, 0.0, Role.BIAS, ANCHOR, is_stored=False)
            layer.anchor = setup.weight(spec, ms.float32)
            return
