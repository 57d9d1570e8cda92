"""A network's size and arithmetic, as far as they depend on which of its weights train."""

import itertools
import math

from mindspore import nn

from mindtrain.checkpoint.sources import specs_of
from mindtrain.layers.attention import SelfAttention
from mindtrain.layers.base import Flops, flops_of
from mindtrain.layers.weights import stored_specs
from mindtrain.tasks.network import Network


def parameter_count(network: Network) -> int:
    return sum(math.prod(spec.shape) for spec in specs_of(network).values())


def trainable_count(network: Network) -> int:
    specs = {name: spec for weight in network.trainable_params() for name, spec in stored_specs(weight).items()}
    return sum(math.prod(spec.shape) for spec in specs.values())


def score_flops(cell: nn.Cell) -> float:
    """Return what a token's attention scores add to a cell's FLOPs."""
    return sum(inner.score_flops.per_token for _, inner in cell.cells_and_names() if isinstance(inner, SelfAttention))


def training_flops(network: Network) -> Flops:
    """The backward pass ends at the first weight that trains, so the layers before that have none."""
    first, layers, _ = network.sections()
    total = flops_of(network.backbone)
    for cell in itertools.takewhile(lambda cell: not cell.trainable_params(), (*first, *layers)):
        scores = score_flops(cell)
        total += Flops(-(flops_of(cell).per_token - scores) / 2 - scores * 2 / 3)
    return total
