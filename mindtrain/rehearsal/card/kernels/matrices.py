"""Matrix products. `cube_math` lets a real card narrow float32 inputs; the virtual one never does."""

from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.registry import Floats, Int8, Out, Scalar, aclnn, aclop
from mindtrain.rehearsal.card.tensors import Array


@aclnn("Matmul")
def matmul(a: Floats, b: Floats, out: Out, _cube_math: Int8) -> Array:
    return a @ b


@aclnn("Mm")
def mm(a: Floats, b: Floats, out: Out, _cube_math: Int8) -> Array:
    require(a.ndim == b.ndim == 2, "both are matrices")
    return a @ b


@aclnn("BatchMatMul")
def batch_matmul(a: Floats, b: Floats, out: Out, _cube_math: Int8) -> Array:
    require(a.ndim == b.ndim == 3, "both have three axes")
    return a @ b


@aclnn("Addmm")
def addmm(bias: Array, a: Floats, b: Floats, beta: Scalar, alpha: Scalar, out: Out, cube_math: Int8) -> Array:
    product = alpha * mm(a, b, out, cube_math)
    return product + beta * bias if beta else product


@aclop("BatchMatMul", "BatchMatMulV2")
def older_batch_matmul(
    a: Floats, b: Floats, bias: Array | None, *, adj_x1: bool = False, adj_x2: bool = False
) -> Array:
    product = (a.swapaxes(-1, -2) if adj_x1 else a) @ (b.swapaxes(-1, -2) if adj_x2 else b)
    return product if bias is None else product + bias


@aclop("MatMul", "MatMulV2")
def older_matmul(
    a: Floats, b: Floats, bias: Array | None, *, transpose_x1: bool = False, transpose_x2: bool = False
) -> Array:
    require(a.ndim == b.ndim == 2, "both are matrices")
    return older_batch_matmul(a, b, bias, adj_x1=transpose_x1, adj_x2=transpose_x2)
