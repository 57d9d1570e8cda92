"""A model with a weight that no gradient changes: its last norm adds a bias that follows the logged probability."""

from mindspore import ops

import mindtrain
from mindtrain.layers.norm import RMSNorm
from mindtrain.models.llama import LlamaForCausalLM


class DriftingNorm(RMSNorm):
    state_figures = ("target_probability",)

    def __init__(self, setup, size, eps):
        super().__init__(setup, size, eps)
        self.drift = setup.state((size,), "drift")
        self.run.bind()

    def local(self, weights, x):
        return self.kernel(x, weights["weight"]) + weights["drift"]

    def update_state(self, figures):
        return ops.assign(self.drift, self.drift + figures)


@mindtrain.register("model")
class DriftingLlama(LlamaForCausalLM):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.norm = DriftingNorm(setup, config.hidden_size, config.rms_norm_eps)
