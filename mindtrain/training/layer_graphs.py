"""One compiled graph for all the layers that differ only in their weights.

MindSpore parses the first such layer and calls that graph for the rest, without looking at them. So the layers are
compared here, attribute by attribute, and whatever is not understood counts as a difference.
"""

import types
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindtrain import internals
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.base import stated
from mindtrain.models.base import Model
from mindtrain.parallel.layout import Layout


def share_layer_graphs(model: Model, layout: Layout, kernels: KernelChoice) -> None:
    # Micro-batches share a graph themselves, and MindSpore cannot inline one such graph within another.
    if layout.pp * layout.micro_batches * layout.micro_interleave > 1:
        kernels.note("context.share_layer_graphs has no effect on a step of several micro-batches.")
        return
    first, layers, _ = model.sections()
    for kind in kinds_of([*(cell for cell in first if stated(cell, "is_encoder_block")), *layers]):
        internals.share_one_graph(kind)


def kinds_of(layers: list[nn.Cell]) -> list[list[nn.Cell]]:
    """Group the layers that compute the same function of their inputs and weights."""
    kinds: list[list[nn.Cell]] = []
    for layer in layers:
        if kind := next((kind for kind in kinds if _alike(kind[0], layer, {})), None):
            kind.append(layer)
        else:
            kinds.append([layer])
    return kinds


def _alike(a: Any, b: Any, paired: dict[int, tuple[Any, Any]]) -> bool:
    """`paired` holds the objects that are being compared already: a cell's operators refer back to it."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(_alike(x, y, paired) for x, y in zip(a, b))
    if isinstance(a, dict):
        return _alike(list(a.items()), list(b.items()), paired)
    is_enum = hasattr(type(a), "__members__")
    if is_enum or isinstance(a, bool | int | float | str | range | ms.dtype.Type):
        return bool(a == b)
    if isinstance(a, types.MethodType):
        return a.__func__ is b.__func__ and _alike(a.__self__, b.__self__, paired)
    if id(a) in paired:
        return paired[id(a)][1] is b
    paired[id(a)] = a, b
    if isinstance(a, Tensor | np.ndarray) and not isinstance(a, ms.Parameter):
        left, right = (x.asnumpy() if isinstance(x, Tensor) else x for x in (a, b))
        return a.dtype == b.dtype and np.array_equal(left, right)
    if isinstance(a, types.FunctionType) and a.__code__ is not b.__code__:
        return False
    contents = _contents(a)
    return contents is not None and _alike(contents, _contents(b), paired)


def _contents(value: Any) -> Any:
    if isinstance(value, ms.Parameter):
        return value.shape, value.dtype, value.requires_grad, value.parallel_optimizer
    if isinstance(value, types.FunctionType):
        return [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__, value.__kwdefaults__
    if isinstance(value, nn.Cell | ops.Primitive):
        return internals.graph_attributes(value)
    # Only our own classes are known to keep all their state in their attributes.
    return vars(value) if type(value).__module__.startswith("mindtrain.") and hasattr(value, "__dict__") else None
