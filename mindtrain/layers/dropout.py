"""Dropout on the residual stream, and each layer's own seeds for it."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain.kernels.dropout import HashedDropout
from mindtrain.layers.base import Layer
from mindtrain.layers.setup import Setup
from mindtrain.parallel.mesh import ROWS, Output


class Dropout(Layer):
    def __init__(self, setup: Setup, size: int, rate: float) -> None:
        super().__init__()
        mesh, dtype = setup.mesh, setup.precision.compute
        self.drops = rate > 0
        if self.drops:
            lines = range(setup.rows.seq_length)
            self.kernel = HashedDropout(rate, next(setup.salts), lines, size, dtype, mesh.token_holders)
            self.kept_bytes = setup.activation_bytes(size / (mesh.layout.mp if mesh.layout.sequence_parallel else 1))
            self.run = mesh.per_rank(self.local, [mesh.hidden, ROWS], Output(mesh.hidden, dtype))

    def construct(self, x: Tensor, seeds: Tensor) -> Tensor:
        return self.run(x, seeds) if self.drops else x

    def local(self, x: Tensor, seeds: Tensor) -> Tensor:
        return self.kernel(x, seeds)


class Reseed(Layer):
    """Turns a batch's seeds into one layer's. An odd factor keeps them distinct, and 0 only where they were."""

    def __init__(self, setup: Setup, layer: int, drops: bool) -> None:
        super().__init__()
        self.drops = drops
        if drops:
            self.factor = Tensor(np.random.RandomState(layer).randint(0, 2**31, 1, np.int32) | 1)
            self.run = setup.mesh.per_rank(self.local, [ROWS], Output(ROWS, ms.int32))

    def construct(self, seeds: Tensor) -> Tensor:
        return self.run(seeds) if self.drops else seeds

    def local(self, seeds: Tensor) -> Tensor:
        return ops.stop_gradient(seeds * self.factor)
