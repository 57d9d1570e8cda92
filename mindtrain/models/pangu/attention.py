"""PanGu-alpha's attention. Chosen heads may be masked, and the top layer makes its queries from a second input."""

from dataclasses import dataclass

import numpy as np
from mindspore import Tensor

from mindtrain.layers.attention import AttentionSizes, SelfAttention
from mindtrain.layers.setup import Setup


@dataclass(frozen=True)
class PanguAttentionSizes(AttentionSizes):
    separate_queries: bool = False
    masked_heads: tuple[int, ...] = ()


class PanguAttention(SelfAttention):
    def __init__(self, setup: Setup, sizes: PanguAttentionSizes) -> None:
        mesh = setup.mesh
        super().__init__(setup, sizes, other_inputs=[mesh.hidden] * sizes.separate_queries)
        self.masks_heads = len(sizes.masked_heads) > 0
        if self.masks_heads:
            kept = np.isin(np.arange(sizes.heads), sizes.masked_heads, invert=True).reshape(mesh.layout.mp, 1, -1, 1)
            self.head_mask = Tensor(kept[mesh.tensor.index].astype(np.float32), setup.precision.compute)

    def query_states(self, x: Tensor, *others: Tensor) -> Tensor:
        return self.tokens.gather(others[0])

    def weigh_heads(self, mixed: Tensor) -> Tensor:
        return mixed * self.head_mask if self.masks_heads else mixed
