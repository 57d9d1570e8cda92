"""One layer's keys and values for the text so far. Slot i of a row holds position i.

A data shard's keys are followed by its values in one tensor: MindSpore 2.9 takes two parameters of one shape
for the same when one function reads both.
"""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import Role, WeightSpec

CACHE = "cache"


def cache_tensor(setup: Setup, length: int, *width: int) -> ms.Parameter:
    """`width` is a slot's shape. Tensor parallelism splits its first axis."""
    layout = setup.mesh.layout
    # Where the compiler splits nothing, each rank has a whole cache of its own.
    shards, by_shard = (layout.dp, "dp") if layout.partitioned else (1, None)
    slots, split = shards * 2 * setup.micro_rows * length, (by_shard, "mp", None)[: 1 + len(width)]
    return setup.weight(WeightSpec((slots, *width), split, 0.0, 0.0, Role.CACHE, CACHE), setup.precision.compute)


def halves(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Return a rank's keys and its values."""
    slots = cache.shape[0] // 2
    return ops.narrow(cache, 0, 0, slots), ops.narrow(cache, 0, slots, slots)


class CacheWriter(nn.Cell):
    """Per-rank code: writes k and v, each [tokens, heads, D], in place at their positions."""

    def __init__(self) -> None:
        super().__init__()
        self.write = ops.ScatterUpdate()

    def construct(self, cache: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        new, places = ops.concat((k, v)), ops.concat((positions, positions))
        if new.shape[2] < cache.shape[2]:
            new = ops.concat((new, ops.zeros(new.shape[:2] + (cache.shape[2] - new.shape[2],), new.dtype)), 2)
        starts = ops.arange(0, cache.shape[0], cache.shape[0] // places.shape[0], dtype=ms.int32)
        self.write(cache, (places + starts.reshape(-1, 1)).reshape(-1), new)
        return halves(cache)
