"""Rotary embedding: x is [tokens, heads, D], and cos and sin are [tokens, 1, D], equal within each pair of channels.

A channel's partner is half a head away or, if `interleaved`, its neighbour.
"""

from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.operators import split_evenly


class FusedRope(nn.Cell):
    """Its gradient turns back by the same angles. The stock one keeps x, for gradients of cos and sin."""

    def __init__(self, interleaved: bool = False) -> None:
        super().__init__()
        self.rotate, self.mode = internals.RotaryPositionEmbedding(), int(interleaved)

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # As one long row in the BSND layout, which keeps the batch under the kernel's limit of 1,000.
        table = (1,) + cos.shape
        turned = self.rotate(x.reshape((1,) + x.shape), cos.reshape(table), sin.reshape(table), self.mode)
        return turned.reshape(x.shape)

    def bprop(self, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        table = (1,) + cos.shape
        turned = self.rotate(dout.reshape((1,) + dout.shape), cos.reshape(table), (-sin).reshape(table), self.mode)
        return turned.reshape(dout.shape), cos, sin


class PortableRope(nn.Cell):
    def __init__(self, interleaved: bool = False) -> None:
        super().__init__()
        self.interleaved = interleaved

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs = x.reshape(x.shape[0], -1, 2) if self.interleaved else x
        first, second = split_evenly(pairs, 2, 2)
        return x * cos + ops.concat((-second, first), 2).reshape(x.shape) * sin


def rope(choice: KernelChoice, heads: int, head_dim: int, interleaved: bool = False) -> nn.Cell:
    limits = {
        f"head size {head_dim} is not below 896": head_dim >= 896,
        f"{heads} heads are not below 1,000": heads >= 1000,
    }
    return (FusedRope if choice.fuses("RoPE", limits) else PortableRope)(interleaved)
