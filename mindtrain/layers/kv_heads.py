"""Getting each rank the KV heads that its queries attend to, where there are fewer heads than ranks."""

import math

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain.parallel.mesh import Mesh


@ms.jit_class
class KvHeads:
    """Per-rank code. No weight is copied: ranks that share a head each project a part of it, and swap the results."""

    def __init__(self, mesh: Mesh, kv_heads: int, head_dim: int) -> None:
        layout = mesh.layout
        self.own = max(kv_heads // layout.mp, 1)
        """How many heads a tensor-parallel rank needs."""
        self.head_dim, self.context = head_dim, mesh.context
        self.sharers = mesh.group(max(layout.mp // kv_heads, 1))
        self.copies = layout.cp // math.gcd(layout.cp, self.own)

    def whole(self, projected: Tensor) -> Tensor:
        """From this rank's columns of a projection, return [tokens, its heads, D]."""
        tokens = projected.shape[0]
        if self.sharers.size > 1:
            projected = ops.transpose(self.sharers.gather(projected).reshape(self.sharers.size, tokens, -1), (1, 0, 2))
        return projected.reshape(tokens, -1, self.head_dim)

    def of_whole_rows(self, heads: Tensor) -> Tensor:
        """Trade context parallelism's split of the tokens for one of the heads."""
        if self.copies > 1:
            heads = ops.tile(heads, (1, 1, self.copies)).reshape(heads.shape[0], -1, self.head_dim)
        return self.context.all_to_all(heads, 1, 0)
