"""The operations on the residual stream that treat each token alone."""

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.kernels.layer_norm import layer_norm
from mindtrain.kernels.rms_norm import rms_norm
from mindtrain.layers.base import Layer, Weights
from mindtrain.layers.setup import Setup
from mindtrain.parallel.mesh import Output


class _Norm(Layer):
    def __init__(self, setup: Setup, size: int, has_bias: bool, kept_dtype: ms.dtype.Type | None) -> None:
        super().__init__()
        mesh, precision = setup.mesh, setup.precision
        held = size / (mesh.layout.mp if mesh.layout.sequence_parallel else 1)
        self.input_bytes = setup.activation_bytes(held, precision.residual)
        self.kept_bytes, self.compute_dtype = (
            setup.activation_bytes(held, kept_dtype or precision.residual),
            precision.compute,
        )
        self.weight = setup.gain(size, "weight")
        if has_bias:
            self.bias = setup.bias((size,), (None,), precision.norm, "bias")
        self.run = self.per_rank(mesh, self.local, [mesh.hidden], Output(mesh.hidden, precision.compute))

    def construct(self, x: Tensor) -> Tensor:
        return self.run(x)


class RMSNorm(_Norm):
    def __init__(self, setup: Setup, size: int, eps: float) -> None:
        kernel = rms_norm(setup.kernels, eps)
        super().__init__(setup, size, has_bias=False, kept_dtype=kernel.kept_dtype)
        self.kernel = kernel

    def local(self, weights: Weights, x: Tensor) -> Tensor:
        return ops.cast(self.kernel(x, weights["weight"]), self.compute_dtype)


class LayerNorm(_Norm):
    def __init__(self, setup: Setup, size: int, eps: float) -> None:
        super().__init__(setup, size, has_bias=True, kept_dtype=setup.precision.norm)
        self.kernel = layer_norm(setup.kernels, eps)

    def local(self, weights: Weights, x: Tensor) -> Tensor:
        return ops.cast(self.kernel(x, weights["weight"], weights["bias"]), self.compute_dtype)


class Add(Layer):
    """`a + b` for tensors that are split alike. A bare `+` would let the compiler pick its own split."""

    def __init__(self, setup: Setup, like: Output | None = None) -> None:
        super().__init__()
        output = like or Output(setup.mesh.hidden, setup.precision.residual)
        self.result_dtype = output.dtype
        self.run = setup.mesh.per_rank(self.local, [output.split, output.split], output)

    def construct(self, a: Tensor, b: Tensor) -> Tensor:
        return self.run(a, b)

    def local(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.cast(a, self.result_dtype) + ops.cast(b, self.result_dtype)
