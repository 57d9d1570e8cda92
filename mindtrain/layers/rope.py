"""Rotary position embedding: the frequencies under each kind of scaling, and their application."""

import math
from typing import ClassVar, Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import model_validator

from mindtrain.config.schema import Count, NonNegative, Positive, Section
from mindtrain.kernels.rope import rope
from mindtrain.layers.setup import Setup
from mindtrain.operators import split


class RopeScaling(Section):
    """`rope_scaling`, as in a Hugging Face config.json.

    `dynamic` changes nothing up to the original length. Past it, transformers' angles depend on the longest text
    that it has lately seen, so there is no one function to match, and longer rows are refused.
    """

    spellings: ClassVar[dict[str, str]] = {"type": "rope_type"}

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"] = "default"
    """The method. `default` and `dynamic` stretch nothing, and `dynamic` refuses rows past the original length."""
    factor: Positive = 1.0
    """How many times the positions are stretched."""
    original_max_position_embeddings: Count | None = None
    """The length, in tokens, that the model was pretrained on."""
    low_freq_factor: Positive = 1.0
    """In `llama3`, a frequency with fewer turns than this over the original length is stretched in full."""
    high_freq_factor: Positive = 4.0
    """In `llama3`, a frequency with more turns than this over the original length is not stretched."""
    beta_fast: Positive = 32.0
    """In `yarn`, a frequency with more turns than this over the original length is not stretched."""
    beta_slow: Positive = 1.0
    """In `yarn`, a frequency with fewer turns than this over the original length is stretched in full."""
    attention_factor: Positive | None = None
    """In `yarn`, multiplies the rotated channels of q and k. Unset, it follows from `factor`."""
    mscale: NonNegative | None = None
    """In `yarn`, weighs the correction that `attention_factor` defaults to. It acts only with `mscale_all_dim`."""
    mscale_all_dim: NonNegative | None = None
    """Weighs the correction that the one of `mscale` is divided by. In DeepSeek-V3 it also scales the scores."""

    @model_validator(mode="after")
    def _has_original_length(self) -> "RopeScaling":
        if self.rope_type in ("dynamic", "llama3", "yarn") and self.original_max_position_embeddings is None:
            raise ValueError(f"{self.rope_type} scaling needs original_max_position_embeddings")
        return self

    @property
    def longest_exact(self) -> int | None:
        return self.original_max_position_embeddings if self.rope_type == "dynamic" else None

    def stretched(self, positions: int) -> int:
        """Return the positions that a model has under this scaling, given its `max_position_embeddings`."""
        original = self.original_max_position_embeddings or positions
        if self.rope_type == "linear":
            return max(positions, int(self.factor * positions))
        # Llama 3's configs state the stretched length, which is not their factor times the original one.
        if self.rope_type == "yarn" or (self.rope_type == "llama3" and positions <= original):
            return max(positions, int(self.factor * original))
        return positions

    def magnitude(self, weight: float = 1.0) -> float:
        """Return YaRN's correction to the size of q and of k."""
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        """What cos and sin are multiplied by."""
        if self.rope_type != "yarn":
            return 1.0
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self.magnitude(self.mscale) / self.magnitude(self.mscale_all_dim)
        return self.attention_factor or self.magnitude()

    def for_transformers(self) -> dict[str, object]:
        own_keys = {
            "llama3": {"original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
            "yarn": {"original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor"},
        }
        keys = {"rope_type", "factor", "mscale", "mscale_all_dim", *own_keys.get(self.rope_type, ())}
        return self.model_dump(include=keys, exclude_none=True)


def frequencies(head_dim: int, theta: float, scaling: RopeScaling) -> np.ndarray:
    """Return the angle per position of each pair of channels."""
    pairs = np.arange(head_dim // 2)
    base = theta ** (-2 * pairs / head_dim)
    original = scaling.original_max_position_embeddings or 0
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
    kept = np.clip(kept, 0, 1)
    return base * (kept + (1 - kept) / scaling.factor)


class Rotary(nn.Cell):
    """Per-rank code: rotates the first `width` channels of q and k, each [tokens, heads, D], by their positions."""

    def __init__(
        self, setup: Setup, heads: int, width: int, theta: float, scaling: RopeScaling, interleaved: bool = False
    ) -> None:
        super().__init__()
        per_pair, self.amplitude, self.width = frequencies(width, theta, scaling), scaling.amplitude, width
        per_channel = np.repeat(per_pair, 2) if interleaved else np.tile(per_pair, 2)
        self.frequencies = Tensor(per_channel.reshape(1, 1, -1), ms.float32)
        self.rotary_dtype = setup.precision.rotary
        self.kernel = rope(setup.kernels, heads, width, interleaved)

    def construct(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = ops.stop_gradient(ops.cast(positions, ms.float32).reshape(-1, 1, 1) * self.frequencies)
        cos, sin = ops.cos(angles), ops.sin(angles)
        if self.amplitude != 1:
            cos, sin = cos * self.amplitude, sin * self.amplitude
        cos, sin = ops.cast(cos, self.rotary_dtype), ops.cast(sin, self.rotary_dtype)
        return self.rotate(q, cos, sin), self.rotate(k, cos, sin)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        parts = (x,) if x.shape[2] == self.width else split(x, (self.width, x.shape[2] - self.width), 2)
        turned = ops.cast(self.kernel(ops.cast(parts[0], cos.dtype), cos, sin), x.dtype)
        return turned if len(parts) == 1 else ops.concat((turned, parts[1]), 2)
