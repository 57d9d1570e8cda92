"""Runs each kernel's fused and portable forms on an Ascend card, and writes their relative differences to a file.

It is a script, because a process can use only one device type and the other tests have taken the CPU.
"""

import json
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.kernels import adamw, attention, dropout, grouped_matmul, rms_norm, rope, swiglu, token_permutation
from mindtrain.kernels.attention_masks import CausalMask
from mindtrain.kernels.logits import LogitSummary
from mindtrain.rows import RowShape

RNG = np.random.default_rng(0)


def normal(*shape, dtype=ms.bfloat16):
    return Tensor(RNG.normal(size=shape).astype("f"), dtype)


class Mixture(nn.Cell):
    def __init__(self, permutation, matmul):
        super().__init__()
        self.permutation, self.matmul = permutation, matmul

    def construct(self, tokens, matrices, weights, chosen):
        rows, groups, slots = self.permutation.permute(tokens, chosen)
        return self.permutation.unpermute(self.matmul(rows, matrices, groups), slots, weights)


class OneUpdate(nn.Cell):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        self.weight, self.m, self.v = (ms.Parameter(ops.ones((64, 64)) * 0.1, name) for name in "wmv")

    def construct(self, grad, rate, count):
        return ops.depend(self.weight, self.kernel((self.weight,), (self.m,), (self.v,), (grad,), rate, count)) - 0.1


def attention_case(head_dim, lengths):
    shape = attention.AttentionShape(8, head_dim, 2, 256, 256)
    mask = CausalMask(RowShape(256, len(lengths) + 2 if len(lengths) > 1 else 1))
    fused = attention.PackedFlashAttention(shape, mask) if mask.packed else attention.FlashAttention(shape, mask, None)
    positions = Tensor(np.tile(np.concatenate([np.arange(n) for n in lengths]), (2, 1)), ms.int32)
    inputs = normal(512, 8, head_dim), normal(512, 2, head_dim), normal(512, 2, head_dim)
    portable = attention.PortableAttention(shape, mask, ms.float32, None)
    return fused, portable, inputs, (ops.zeros((2, 1), ms.int32), positions)


def mixture_case():
    chosen = Tensor(np.argsort(RNG.random((256, 8)))[:, :2], ms.int32)
    fused = Mixture(token_permutation.FusedPermutation(8), grouped_matmul.FusedGroupedMatmul())
    portable = Mixture(token_permutation.PortablePermutation(8, 512), grouped_matmul.PortableGroupedMatmul())
    return fused, portable, (normal(256, 64), normal(8, 64, 32), normal(256, 2, dtype=ms.float32)), (chosen,)


def rope_case():
    angles = normal(256, 1, 32, dtype=ms.float32).tile((1, 1, 2))
    return rope.FusedRope(), rope.PortableRope(), (normal(256, 4, 64, dtype=ms.float32),), (angles.cos(), angles.sin())


def adamw_case():
    settings = adamw.AdamSettings(0.9, 0.99, 1e-8, (0.1,), bias_correction=True)
    inputs = normal(64, 64, dtype=ms.float32), Tensor(0.01), Tensor(2, ms.int32)
    return OneUpdate(adamw.FusedAdamW(settings)), OneUpdate(adamw.PortableAdamW(settings)), (), inputs


class ExactDropout:
    """The hash in NumPy's exact integers. A card that divides integers in float32 must still make the same mask."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __call__(self, x, seeds):
        lines, columns = self.kernel.line_noise.asnumpy(), self.kernel.column_noise.asnumpy()
        z = ((lines ^ seeds.asnumpy()) * np.int32(73244475)).reshape(-1, 1) + columns
        entries = ((z ^ (z >> 16)) * np.int32(73244475) >> 18) + 3 * 2**13
        return Tensor(x.asnumpy() * self.kernel.factors.asnumpy()[entries].reshape(x.shape))


def dropout_case():
    kernel = dropout.HashedDropout(0.5, 0, range(512), 512, ms.float32)
    return kernel, ExactDropout(kernel), (), (normal(1024, 512, dtype=ms.float32), Tensor([[5], [77]], ms.int32))


class Losses(nn.Cell):
    """Each token's cross-entropy, from the logits in their own dtype."""

    def __init__(self):
        super().__init__()
        self.summary = LogitSummary()

    def construct(self, logits, labels):
        picked, others = self.summary(logits, labels)[0].chunk(2, 1)
        return ops.log1p(ops.exp(others - picked))


class WideLosses(nn.Cell):
    def construct(self, logits, labels):
        return -ops.gather_elements(ops.LogSoftmax()(logits.float()), 1, labels)


def loss_case(lead):
    """The label's logit is `lead` above the rest. From 15 on, its probability rounds to 1 in bfloat16."""
    logits, labels = RNG.normal(size=(64, 1000)).astype("f"), RNG.integers(0, 1000, (64, 1))
    np.put_along_axis(logits, labels, lead, 1)
    return Losses(), WideLosses(), (Tensor(logits, ms.bfloat16),), (Tensor(labels, ms.int32),)


# Name -> (fused, portable, inputs that have gradients, other inputs)
CASES = {
    "attention": lambda: attention_case(64, [256]),
    "packed_attention": lambda: attention_case(64, [100, 1, 155]),
    "padded_attention": lambda: attention_case(40, [256]),
    "rms_norm": lambda: (
        rms_norm.FusedRmsNorm(1e-6),
        rms_norm.PortableRmsNorm(1e-6),
        (normal(256, 64), normal(64, dtype=ms.float32)),
        (),
    ),
    "rope": rope_case,
    "swiglu": lambda: (swiglu.FusedSwiglu(), swiglu.PortableSwiglu(), (normal(256, 128),), ()),
    "experts": mixture_case,
    "loss": lambda: loss_case(0),
    "confident_loss": lambda: loss_case(15),
    "adamw": adamw_case,
    "dropout": dropout_case,
}


def results(cell, varying, fixed):
    output = cell(*varying, *fixed)
    direction = Tensor(np.random.default_rng(1).normal(size=output.shape).astype("f"), output.dtype)
    grads = ops.GradOperation(get_all=True, sens_param=True)(cell)(*varying, *fixed, direction) if varying else ()
    return [tensor.float().asnumpy() for tensor in (output, *grads[: len(varying)])]


if __name__ == "__main__":
    ms.set_device("Ascend")
    ms.set_context(mode=ms.GRAPH_MODE)
    errors = {}
    for name, case in CASES.items():
        fused, portable, *inputs = case()
        pairs = zip(results(fused, *inputs), results(portable, *inputs))
        errors[name] = [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs]
    Path(sys.argv[1]).write_text(json.dumps(errors))
