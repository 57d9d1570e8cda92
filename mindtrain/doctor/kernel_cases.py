"""For each kernel, the form that runs on a card, a form to compare it with, and inputs for both."""

from collections.abc import Callable
from typing import NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain.kernels import (
    adamw,
    attention,
    cache_write,
    cached_attention,
    dropout,
    gelu,
    grouped_matmul,
    layer_norm,
    rms_norm,
    rope,
    swiglu,
    token_permutation,
)
from mindtrain.kernels.attention_masks import CachedMask, CausalMask
from mindtrain.kernels.logits import LogitSummary
from mindtrain.rows import RowShape


class Case(NamedTuple):
    fused: Callable[..., Tensor]
    portable: Callable[..., Tensor]
    varying: tuple[Tensor, ...]
    """The first inputs, whose gradients are compared too."""
    fixed: tuple[Tensor, ...] = ()


def normal(*shape: int, dtype: ms.dtype.Type = ms.bfloat16) -> Tensor:
    return Tensor(np.random.normal(size=shape).astype("f"), dtype)


class Mixture(nn.Cell):
    def __init__(self, permutation: nn.Cell, matmul: nn.Cell) -> None:
        super().__init__()
        self.permutation, self.matmul = permutation, matmul

    def construct(self, tokens: Tensor, matrices: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        rows, groups, slots = self.permutation.permute(tokens, chosen)
        return self.permutation.unpermute(self.matmul(rows, matrices, groups), slots, weights)


class OneUpdate(nn.Cell):
    def __init__(self, kernel: nn.Cell) -> None:
        super().__init__()
        self.kernel = kernel
        self.weight, self.m, self.v = (ms.Parameter(ops.ones((64, 64)) * 0.1, name) for name in "wmv")

    def construct(self, grad: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        return ops.depend(self.weight, self.kernel((self.weight,), (self.m,), (self.v,), (grad,), (rate,), count)) - 0.1


def attention_case(head_dim: int, lengths: list[int]) -> Case:
    shape = attention.AttentionShape(8, head_dim, 2, 256, 256)
    mask = CausalMask(RowShape(256, len(lengths) + 2 if len(lengths) > 1 else 1))
    fused = attention.PackedFlashAttention(shape, mask) if mask.packed else attention.FlashAttention(shape, mask, None)
    positions = Tensor(np.tile(np.concatenate([np.arange(n) for n in lengths]), (2, 1)), ms.int32)
    inputs = normal(512, 8, head_dim), normal(512, 2, head_dim), normal(512, 2, head_dim)
    portable = attention.PortableAttention(shape, mask, ms.float32, None)
    return Case(fused, portable, inputs, (ops.zeros((2, 1), ms.int32), positions))


def mixture_case() -> Case:
    chosen = Tensor(np.argsort(np.random.random((256, 8)))[:, :2], ms.int32)
    fused = Mixture(token_permutation.FusedPermutation(8), grouped_matmul.FusedGroupedMatmul())
    portable = Mixture(token_permutation.PortablePermutation(8, 512), grouped_matmul.PortableGroupedMatmul())
    return Case(fused, portable, (normal(256, 64), normal(8, 64, 32), normal(256, 2, dtype=ms.float32)), (chosen,))


def rope_case() -> Case:
    angles = normal(256, 1, 32, dtype=ms.float32).tile((1, 1, 2))
    return Case(
        rope.FusedRope(), rope.PortableRope(), (normal(256, 4, 64, dtype=ms.float32),), (angles.cos(), angles.sin())
    )


def adamw_case() -> Case:
    settings = adamw.AdamSettings(0.9, 0.99, 1e-8, (0.1,), bias_correction=True)
    inputs = normal(64, 64, dtype=ms.float32), Tensor(0.01), Tensor(2, ms.int32)
    return Case(OneUpdate(adamw.FusedAdamW(settings)), OneUpdate(adamw.PortableAdamW(settings)), (), inputs)


class ExactDropout:
    """The hash in NumPy's exact integers. A card that divides integers in float32 must still make the same mask."""

    def __init__(self, kernel: nn.Cell) -> None:
        self.kernel = kernel

    def __call__(self, x: Tensor, seeds: Tensor) -> Tensor:
        lines, columns = self.kernel.line_noise.asnumpy(), self.kernel.column_noise.asnumpy()
        z = ((lines ^ seeds.asnumpy()) * np.int32(73244475)).reshape(-1, 1) + columns
        entries = ((z ^ (z >> 16)) * np.int32(73244475) >> 18) + 3 * 2**13
        return Tensor(x.asnumpy() * self.kernel.factors.asnumpy()[entries].reshape(x.shape))


def dropout_case() -> Case:
    kernel = dropout.HashedDropout(0.5, 0, range(512), 512, ms.float32)
    return Case(kernel, ExactDropout(kernel), (), (normal(1024, 512, dtype=ms.float32), Tensor([[5], [77]], ms.int32)))


class Losses(nn.Cell):
    """Each token's cross-entropy, from the logits in their own dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.summary = LogitSummary()

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        picked, others = self.summary(logits, labels)[0].chunk(2, 1)
        return ops.log1p(ops.exp(others - picked))


class WideLosses(nn.Cell):
    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -ops.gather_elements(ops.LogSoftmax()(logits.float()), 1, labels)


def loss_case(lead: float) -> Case:
    """The label's logit is `lead` above the rest. From 15 on, its probability rounds to 1 in bfloat16."""
    logits, labels = np.random.normal(size=(64, 1000)).astype("f"), np.random.randint(0, 1000, (64, 1))
    np.put_along_axis(logits, labels, lead, 1)
    return Case(Losses(), WideLosses(), (Tensor(logits, ms.bfloat16),), (Tensor(labels, ms.int32),))


class WrittenCache(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.write = cache_write.AscendCacheWrite()
        self.cache = ms.Parameter(Tensor(np.ones((2, 2, 64, 64), np.float16)), "cache")

    def construct(self, new: Tensor, starts: Tensor) -> Tensor:
        return ops.depend(self.cache, self.write(self.cache, new, starts)) - 1


def written_on_host(new: Tensor, starts: Tensor) -> Tensor:
    """The portable writer is only for CPUs, and a virtual card does not have its operator."""
    cache = np.ones((2, 2, 64, 64), np.float16)
    for row, start in enumerate(starts.asnumpy()):
        cache[row, :, start : start + new.shape[2]] = new.asnumpy()[row]
    return Tensor(cache - 1)


def cache_write_case() -> Case:
    return Case(
        WrittenCache(), written_on_host, (), (normal(2, 2, 16, 64, dtype=ms.float16), Tensor([0, 37], ms.int32))
    )


def cached_attention_case(queries: int) -> Case:
    shape, mask = attention.AttentionShape(8, 64, 2, queries, 128), CachedMask(128)
    fused = cached_attention.FusedCachedAttention(shape, 2, mask, ms.bfloat16)
    portable = cached_attention.PortableCachedAttention(shape, mask, ms.float32)
    positions = Tensor(np.add.outer([16, 75], np.arange(queries)), ms.int32)
    return Case(
        fused, portable, (), (normal(2 * queries, 8, 64), normal(2, 2, 128, 64), normal(2, 2, 128, 64), positions)
    )


def rms_norm_case() -> Case:
    inputs = normal(256, 64), normal(64, dtype=ms.float32)
    return Case(rms_norm.FusedRmsNorm(1e-6), rms_norm.PortableRmsNorm(1e-6), inputs)


def layer_norm_case() -> Case:
    inputs = normal(256, 64), normal(64, dtype=ms.float32), normal(64, dtype=ms.float32)
    return Case(layer_norm.FusedLayerNorm(1e-5), layer_norm.PortableLayerNorm(1e-5, on_card=True), inputs)


CASES: dict[str, Callable[[], Case]] = {
    "attention": lambda: attention_case(64, [256]),
    "packed_attention": lambda: attention_case(64, [100, 1, 155]),
    "padded_attention": lambda: attention_case(40, [256]),
    "prefill_attention": lambda: cached_attention_case(16),
    "decode_attention": lambda: cached_attention_case(1),
    "cache_write": cache_write_case,
    "rms_norm": rms_norm_case,
    "layer_norm": layer_norm_case,
    "rope": rope_case,
    "swiglu": lambda: Case(swiglu.FusedSwiglu(), swiglu.PortableSwiglu(), (normal(256, 128),)),
    "gelu": lambda: Case(gelu.FusedErfGelu(), gelu.PortableErfGelu(), (normal(256, 64),)),
    "experts": mixture_case,
    "loss": lambda: loss_case(0),
    "confident_loss": lambda: loss_case(15),
    "adamw": adamw_case,
    "dropout": dropout_case,
}
