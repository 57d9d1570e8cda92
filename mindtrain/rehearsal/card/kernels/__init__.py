"""The card's operators. Importing these modules registers them; registry.py says how to declare one."""

from mindtrain.rehearsal.card.kernels import (  # noqa: F401
    activations,
    attention,
    elementwise,
    experts,
    fills,
    fused_collectives,
    indexing,
    inference,
    matrices,
    norms,
    optimizers,
    rearranging,
    reductions,
    rope,
    state,
)
