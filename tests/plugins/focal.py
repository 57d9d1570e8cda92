"""A task from outside the package: the focal loss, which counts a target for less the likelier it already is."""

import numpy as np
from mindspore import ops

import mindtrain
from mindtrain.tasks import Figure, Task


@mindtrain.register("task", "focal")
class Focal(Task):
    figures = (Figure("focal_loss", 1.0), Figure("target_probability", 0.0))
    columns = ("labels", "token_weights")

    def __init__(self, gamma: float = 2.0):
        self.gamma = gamma

    def make_columns(self, batch):
        return {"token_weights": ((batch["labels"] != -100) * batch["target_weights"]).astype(np.float32)}

    def loss(self, outputs, batch):
        probabilities, weights = ops.exp(outputs), batch["token_weights"]
        # The floor keeps the power's gradient finite where there is no target, and so the probability is 1.
        focus = ops.pow(ops.maximum(1 - probabilities, 1e-6), self.gamma)
        return (-focus * outputs * weights).sum(), (probabilities * weights).sum()
