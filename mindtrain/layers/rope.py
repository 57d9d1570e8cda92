"""Rotary position embedding: the frequencies under each kind of scaling, and their application."""

import math
from typing import ClassVar, Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import model_validator

from mindtrain.config.schema import Count, Positive, Section
from mindtrain.kernels.rope import rope
from mindtrain.layers.setup import Setup


class RopeScaling(Section):
    """`rope_scaling`, as in a Hugging Face config.json.

    `dynamic` changes nothing up to the original length. Past it, transformers' angles depend on the longest text
    that it has lately seen, so there is no one function to match, and longer rows are refused.
    """

    spellings: ClassVar[dict[str, str]] = {"type": "rope_type"}

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"] = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None

    @model_validator(mode="after")
    def _has_original_length(self) -> "RopeScaling":
        if self.rope_type in ("dynamic", "llama3", "yarn") and self.original_max_position_embeddings is None:
            raise ValueError(f"{self.rope_type} scaling needs original_max_position_embeddings")
        return self

    @property
    def longest_exact(self) -> int | None:
        return self.original_max_position_embeddings if self.rope_type == "dynamic" else None

    def for_transformers(self) -> dict[str, object]:
        own_keys = {
            "llama3": {"original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
            "yarn": {"original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor"},
        }
        return self.model_dump(include={"rope_type", "factor", *own_keys.get(self.rope_type, ())}, exclude_none=True)


def frequencies(head_dim: int, theta: float, scaling: RopeScaling) -> tuple[np.ndarray, float]:
    """Return the angle per position of each pair of channels, and the amplitude of cos and sin."""
    pairs = np.arange(head_dim // 2)
    base = theta ** (-2 * pairs / head_dim)
    original = scaling.original_max_position_embeddings or 0
    amplitude = 1.0
    # `kept` is 1 where a frequency stays as it is, and 0 where it is divided by the factor.
    kept = np.full(len(pairs), float(scaling.rope_type in ("default", "dynamic")))
    if scaling.rope_type == "llama3":
        turns = original * base / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    elif scaling.rope_type == "yarn":
        fast, slow = (
            head_dim * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))
            for turns in (scaling.beta_fast, scaling.beta_slow)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
        kept = 1 - (pairs - first) / max(last - first, 1e-3)
        amplitude = scaling.attention_factor or 1 + 0.1 * math.log(max(scaling.factor, 1))
    kept = np.clip(kept, 0, 1)
    return base * (kept + (1 - kept) / scaling.factor), amplitude


class Rotary(nn.Cell):
    """Per-rank code: rotates q and k, each [tokens, heads, D], by their positions."""

    def __init__(self, setup: Setup, heads: int, head_dim: int, theta: float, scaling: RopeScaling) -> None:
        super().__init__()
        per_pair, self.amplitude = frequencies(head_dim, theta, scaling)
        self.frequencies = Tensor(np.tile(per_pair, 2).reshape(1, 1, -1), ms.float32)
        self.rotary_dtype = setup.precision.rotary
        self.kernel = rope(setup.kernels, heads, head_dim)

    def construct(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = ops.stop_gradient(ops.cast(positions, ms.float32).reshape(-1, 1, 1) * self.frequencies)
        cos, sin = ops.cos(angles), ops.sin(angles)
        if self.amplitude != 1:
            cos, sin = cos * self.amplitude, sin * self.amplitude
        cos, sin = ops.cast(cos, self.rotary_dtype), ops.cast(sin, self.rotary_dtype)
        return self.rotate(q, cos, sin), self.rotate(k, cos, sin)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return ops.cast(self.kernel(ops.cast(x, cos.dtype), cos, sin), x.dtype)
