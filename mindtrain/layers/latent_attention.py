"""Multi-head latent attention: q, k and v are expanded from narrow projections of a token, as in DeepSeek-V3.

Only the last channels of q and k are rotated, and every head shares those of k. The narrow projections are whole on
every rank, and come before sequence parallelism's gather, which then moves less.
"""

from dataclasses import dataclass

from mindspore import Tensor, ops

from mindtrain.kernels.rms_norm import rms_norm
from mindtrain.layers.attention import AttentionSizes, SelfAttention
from mindtrain.layers.base import Weights
from mindtrain.layers.linear import Linear
from mindtrain.layers.setup import Setup
from mindtrain.operators import split

_NORM_EPS = 1e-6
"""Fixed in the models' own code and in transformers, whatever `rms_norm_eps` says."""


@dataclass(frozen=True)
class LatentSizes(AttentionSizes):
    q_rank: int = 0
    """With 0, the queries are projected straight from the hidden states."""
    kv_rank: int = 0


class LatentAttention(SelfAttention):
    def add_projections(self, setup: Setup, sizes: LatentSizes) -> None:  # type: ignore[override]
        assert sizes.rotary_dim and sizes.value_dim
        hidden, q_size, unrotated = sizes.hidden_size, sizes.heads * sizes.head_dim, sizes.head_dim - sizes.rotary_dim
        self.q_widths, self.kv_widths = (unrotated, sizes.rotary_dim), (unrotated, sizes.value_dim)
        self.latent_widths, self.compresses_queries = (sizes.kv_rank, sizes.rotary_dim), sizes.q_rank > 0
        self.norm = rms_norm(setup.kernels, _NORM_EPS)
        if self.compresses_queries:
            self.q_down = Linear(setup, "q_down", hidden, sizes.q_rank, bias=sizes.bias)
            self.q_latent_norm = setup.gain(sizes.q_rank, "q_latent_norm")
        self.q = Linear(setup, "q_up" if sizes.q_rank else "q", sizes.q_rank or hidden, q_size, "column")
        self.kv_down = Linear(setup, "kv_down", hidden, sum(self.latent_widths), bias=sizes.bias)
        self.kv_latent_norm = setup.gain(sizes.kv_rank, "kv_latent_norm")
        self.kv_up = Linear(setup, "kv_up", sizes.kv_rank, sizes.heads * sum(self.kv_widths), "column")

        layout, latents = setup.mesh.layout, sizes.q_rank + sizes.kv_rank
        before_gathering = (hidden + latents) / (layout.mp if layout.sequence_parallel else 1)
        self.kept_bytes = setup.activation_bytes(before_gathering + (sizes.q_rank or hidden) + sizes.kv_rank)

    def project(self, weights: Weights, x: Tensor, positions: Tensor, *others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q_latent = self.norm(self.q_down(x, weights), weights["q_latent_norm"]) if self.compresses_queries else x
        kv_latent, k_rotated = split(self.kv_down(x, weights), self.latent_widths, 1)
        kv_latent = self.norm(kv_latent, weights["kv_latent_norm"])

        q, kv = self.q(self.tokens.gather(q_latent), weights), self.kv_up(self.tokens.gather(kv_latent), weights)
        tokens, heads = q.shape[0], self.kv_heads.own
        q_plain, q_rotated = split(q.reshape(tokens, heads, -1), self.q_widths, 2)
        k_plain, v = split(kv.reshape(tokens, heads, -1), self.kv_widths, 2)
        k_rotated = self.tokens.gather(k_rotated).reshape(tokens, 1, -1)
        q_rotated, k_rotated = self.rotary(q_rotated, k_rotated, self.context.own_part(positions.reshape(-1)))
        return ops.concat((q_plain, q_rotated), 2), ops.concat((k_plain, ops.tile(k_rotated, (1, heads, 1))), 2), v
