"""An optimiser from outside the package, after NovoGrad.

Matrices have momentum, and a second moment for each row. Gains and biases have one second moment each.
"""

from mindspore import ops

import mindtrain
from mindtrain.training.optimizers import DECAYED_ROLES, Optimizer, Role, each


@mindtrain.register("optimizer")
class RowNovoGrad(Optimizer):
    def __init__(self, weights, kernels, mesh, beta1: float = 0.9, beta2: float = 0.5, weight_decay: float = 0.0):
        super().__init__(weights, kernels)
        self.beta1, self.beta2, self.decay = beta1, beta2, weight_decay
        self.matrices, self.vectors = self.make_groups(matrices=DECAYED_ROLES, vectors=(Role.GAIN, Role.BIAS))
        self.momenta = self.zeros("momentum", self.matrices)
        self.rows = self.whole_zeros("row_squares", lambda shape: shape[:-1] + (1,), self.matrices)
        self.totals = self.whole_zeros("squares", lambda shape: (1,), self.vectors)
        self.matrix_slices, self.vector_slices = self.slices_of(mesh, self.matrices), self.slices_of(mesh, self.vectors)

    def update(self, grads, rate, count):
        matrices = self.matrix_slices, self.matrices.weights, self.matrices.pick(grads), self.momenta, self.rows
        vectors = self.vector_slices, self.vectors.weights, self.vectors.pick(grads), self.totals
        return each(ops.partial(self.matrix, rate), *matrices), each(ops.partial(self.vector, rate), *vectors)

    def matrix(self, rate, part, weight, grad, momentum, rows):
        ops.assign(rows, self.beta2 * rows + (1 - self.beta2) * part.sum(grad * grad, -1))
        scaled = grad / (part.own_part(ops.sqrt(rows)) + 1e-8)
        ops.assign(momentum, self.beta1 * momentum + scaled + self.decay * weight)
        return ops.assign(weight, weight - rate * momentum)

    def vector(self, rate, part, weight, grad, total):
        ops.assign(total, self.beta2 * total + (1 - self.beta2) * part.sum(grad * grad))
        return ops.assign(weight, weight - rate * grad / (ops.sqrt(total) + 1e-8))
