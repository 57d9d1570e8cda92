"""One layer's keys and values for the text so far. Slot i of a row holds position i.

Each is a tensor of [rows, KV heads, slots, width], which is how the attention kernels read it.
"""

import mindspore as ms
from mindspore import nn

from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec

KEYS, VALUES = "cached_keys", "cached_values"


def cache_slots(setup: Setup) -> int:
    """Return how many slots a row has for its text, or 0 if the model keeps no cache."""
    return setup.generation.cache_length if setup.generation else 0


def cache_tensors(setup: Setup, heads: int, slots: int, kernel: nn.Cell) -> tuple[ms.Parameter, ms.Parameter]:
    """Return the keys and the values that `kernel` reads, of which each tensor-parallel rank has `heads` heads."""
    layout = setup.mesh.layout
    # Where the compiler splits nothing, each rank has a whole cache of its own.
    shards, by_shard = (layout.dp, "dp") if layout.partitioned else (1, None)
    shape, split = (shards * setup.micro_rows, heads * layout.mp, slots), (by_shard, "mp", None, None)
    keys, values = (
        setup.weight(WeightSpec((*shape, width), split, 0.0, 0.0, Role.CACHE, name), setup.precision.compute)
        for name, width in ((KEYS, kernel.width), (VALUES, kernel.value_width))
    )
    return keys, values
