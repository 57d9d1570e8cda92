"""AdamW: the 910B's fused kernel, and the operator that MindSpore's AdamWeightDecay becomes."""

import math
from typing import Annotated

import numpy as np

from mindtrain.rehearsal.card.device import CardError, require
from mindtrain.rehearsal.card.kernels.registry import Float32, Floats, FloatsInOut, Parameter, Stored, aclnn, aclop
from mindtrain.rehearsal.card.tensors import FLOAT32, INT64, Array

_Step = Annotated[Array, Parameter(dtypes=(INT64, FLOAT32))]


@aclnn("ApplyAdamWV2", needs_910b=True)
def adamw(
    weight: FloatsInOut, m: FloatsInOut, v: FloatsInOut, _max_v: Stored | None, grad: Floats, step: _Step,
    rate: Float32, beta1: Float32, beta2: Float32, decay: Float32, epsilon: Float32, amsgrad: bool, maximize: bool,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """`step` is the number of updates before this one: the kernel adds 1 to it."""
    require(weight.shape == m.shape == v.shape == grad.shape, "the weight, moments and gradient have one shape")
    require(step.size == 1 and step.item() >= 0, "step is one number, and not negative")
    if amsgrad or maximize:
        raise CardError("the virtual card has neither amsgrad nor maximize")
    count = step.item() + 1
    m *= beta1
    m += (1 - beta1) * grad
    v *= beta2
    v += (1 - beta2) * np.square(grad)
    spread = np.sqrt(v) / math.sqrt(1 - beta2**count) + epsilon
    weight *= 1 - rate * decay
    weight -= rate / (1 - beta1**count) * m / spread
    return weight, m, v


@aclop("AdamApplyOneWithDecayAssign")
def older_adamw(
    grad: Floats, v: FloatsInOut, m: FloatsInOut, weight: FloatsInOut, rate: Array,
    beta1: Array, one_minus_beta1: Array, beta2: Array, one_minus_beta2: Array, decay: Array, epsilon: Array,
) -> tuple[Array, Array, Array]:  # fmt: skip
    require(weight.shape == m.shape == v.shape == grad.shape, "the weight, moments and gradient have one shape")
    m, v = beta1 * m + one_minus_beta1 * grad, beta2 * v + one_minus_beta2 * np.square(grad)
    return v, m, weight - rate * (m / (np.sqrt(v) + epsilon) + decay * weight)
