"""Making the compiler sum a 16-bit weight's gradients in float32: over ranks, and over micro-batches.

The compiler puts an operator behind each weight, whose gradient rule does the summing. MindSpore's rules work in
the dtype that they are given, so they are wrapped or replaced here.
"""

import functools
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindtrain import internals
from mindtrain.config.parallelism import ZERO_BUBBLE_V

Rule = Callable[..., Any]
_cast = ops.Cast()


def _over_copies(_: ops.Primitive, stock: Rule) -> Rule:
    def bprop(weight: Tensor, out: Tensor, dout: Tensor) -> Any:
        return stock(weight, out, _cast(dout, ms.float32))

    return bprop


def _over_optimizer_shards(gather: ops.Primitive, stock: Rule) -> Rule:
    """A layer's own gathers are of activations, whose gradients stay in the compute dtype."""
    return _over_copies(gather, stock) if internals.gathers_a_weight(gather) else stock


def _add_postponably(running_sum: Tensor, term: Tensor) -> Tensor:
    """The zero-bubble schedule finds the weights' gradients by AssignAdd. The Depend saves the cast from removal."""
    return ops.AssignAdd()(running_sum, ops.depend(_cast(term, ms.float32), running_sum))


def _over_micro_batches(accumulate: ops.Primitive, stock: Rule) -> Rule:
    """MindSpore's rule gives AssignAdd two dtypes, which only some versions of CANN accept.

    The compiler removes a cast that is put before it. CANN documents that its in-place Add widens the term.
    """
    if accumulate.get_attr_dict().get("group"):
        return stock  # With sharded sums, it widens the gradient to reduce it over ranks first.
    is_zero_bubble = ms.get_auto_parallel_context("pipeline_scheduler") == ZERO_BUBBLE_V
    add, placeholder = _add_postponably if is_zero_bubble else internals.InplaceAddExt(), Tensor(0.0, ms.float16)

    def bprop(weight: Tensor, running_sum: Tensor, out: Tensor, dout: Tensor) -> Any:
        unused = _cast(placeholder, weight.dtype), _cast(placeholder, running_sum.dtype)
        return ops.depend(unused, add(running_sum, dout))

    return bprop


@functools.cache
def sum_gradients_in_float32() -> None:
    internals.wrap_gradient_rule("_MirrorOperator", _over_copies)
    internals.wrap_gradient_rule("AllGather", _over_optimizer_shards)
    internals.wrap_gradient_rule("_VirtualAssignAdd", _over_micro_batches)
