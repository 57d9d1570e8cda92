"""An optimiser that needs each matrix whole, as Muon does. It takes one Newton-Schulz step on the momentum."""

from mindspore import ops

import mindtrain
from mindtrain.training.optimizers import Optimizer, each


@mindtrain.register("optimizer")
class Orthogonal(Optimizer):
    def __init__(self, weights, kernels, mesh):
        super().__init__(weights, kernels)
        self.matrices, self.vectors = self.make_groups(
            matrices=lambda name, spec: len(spec.shape) > 1, vectors=lambda name, spec: len(spec.shape) == 1
        )
        self.momenta = self.zeros("momentum", self.matrices)
        self.means = self.whole_zeros("mean", lambda shape: shape, self.vectors)
        self.matrix_slices, self.vector_slices = self.slices_of(mesh, self.matrices), self.slices_of(mesh, self.vectors)

    def update(self, grads, rate, count):
        matrices = self.matrix_slices, self.matrices.weights, self.matrices.pick(grads), self.momenta
        vectors = self.vector_slices, self.vectors.weights, self.vectors.pick(grads), self.means
        return each(ops.partial(self.matrix, rate), *matrices), each(ops.partial(self.vector, rate), *vectors)

    def matrix(self, rate, part, weight, grad, momentum):
        ops.assign(momentum, 0.9 * momentum + grad)
        x = part.gather(momentum).reshape(part.shape[0], -1) / (ops.sqrt(part.sum(grad * grad)) + 1e-8)
        x = 1.5 * x - 0.5 * ops.matmul(x, ops.matmul(x.T, x))
        return ops.assign(weight, weight - rate * part.own_part(x.reshape(part.shape)))

    def vector(self, rate, part, weight, grad, mean):
        # MindSpore would rewrite this sum of a product wrongly if it saw the AllReduce inside `gather`.
        ops.assign(mean, part.gather(grad) * rate + mean)
        return ops.assign(weight, weight - part.own_part(ops.sign(mean)) * rate)
