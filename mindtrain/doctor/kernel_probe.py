"""A program that runs both forms of the named kernels on an Ascend card, and records their relative differences."""

import sys
from collections.abc import Callable, Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain import internals
from mindtrain.doctor.child import record
from mindtrain.doctor.kernel_cases import CASES, Case
from mindtrain.kernels.choice import KernelChoice


def _results(form: Callable[..., Tensor], case: Case) -> list[np.ndarray]:
    """Return the output, and then the gradient of each varying input."""
    inputs = *case.varying, *case.fixed
    output = form(*inputs)
    direction = Tensor(np.random.default_rng(1).normal(size=output.shape).astype("f"), output.dtype)
    grads = ops.GradOperation(get_all=True, sens_param=True)(form)(*inputs, direction) if case.varying else ()
    return [tensor.float().asnumpy() for tensor in (output, *grads[: len(case.varying)])]


def _differences(case: Case) -> list[float]:
    pairs = zip(_results(case.fused, case), _results(case.portable, case))
    errors = [float(np.linalg.norm(fused - portable) / np.linalg.norm(portable)) for fused, portable in pairs]
    # JSON has no NaN, and a NaN would pass for small in a comparison.
    return [error if np.isfinite(error) else sys.float_info.max for error in errors]


def main(names: Sequence[str]) -> None:
    ms.set_device("Ascend", 0)
    ms.set_context(mode=ms.GRAPH_MODE)
    chip = internals.ascend_chip()
    has_fused_kernels = not KernelChoice(chip).first_generation
    record(has_fused_kernels=has_fused_kernels)
    for name in names if has_fused_kernels else ():
        np.random.seed(0)  # A kernel's inputs must not depend on which others are compared.
        try:
            record(**{name: {"differences": _differences(CASES[name]())}})
        except Exception as error:
            record(**{name: {"raised": f"{type(error).__name__}: {error}"}})
            return  # A stream that has failed would fail the later kernels too.


if __name__ == "__main__":
    main(sys.argv[1:])
