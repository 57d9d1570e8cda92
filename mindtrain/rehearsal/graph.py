"""Reading a rank's exported MindIR, and listing its operations in order, with its calls inlined."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindtrain.internals import AttributeProto, ModelProto, TensorProto

_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64"}
_ORDER = object()
"""Stands for the tokens that order side effects. Operations are not given them."""
_BYTES = {"bfloat16": 2}


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    """-1 where a size is known only as the step runs."""

    @property
    def nbytes(self) -> int:
        if min(self.shape, default=0) < 0:
            return 0
        return math.prod(self.shape) * (_BYTES.get(self.dtype) or np.dtype(self.dtype).itemsize)


@dataclass(frozen=True)
class Operation:
    name: str
    attributes: dict[str, Any]
    results: tuple[TensorType, ...]


@dataclass(frozen=True)
class _Closure:
    function: Any
    bound: tuple[Any, ...] = ()


Calls = Generator[tuple[Operation, list[Any]], None, Any]


def _tensor_type(tensor: Any) -> TensorType:
    name = TensorProto.DataType.Name(tensor.data_type)
    return TensorType(_DTYPES.get(name, name.lower()), tuple(tensor.dims))


def _tensor_types(attribute: Any) -> Iterator[TensorType]:
    yield from map(_tensor_type, attribute.tensors)
    for item in attribute.values:
        yield from _tensor_types(item)


def _value(attribute: Any) -> Any:
    """Return a constant as a Python value, or a tensor as its type. Types themselves become None."""
    kind = AttributeProto.AttributeType.Name(attribute.type)
    if "MONAD" in kind:
        return _ORDER
    if kind in ("TUPLE", "LIST"):
        return (tuple if kind == "TUPLE" else list)(map(_value, attribute.values))
    if attribute.tensors:
        tensor = attribute.tensors[0]
        return _tensor_type(tensor) if tensor.raw_data or 0 in tensor.dims else None
    for field in ("ints", "floats", "doubles", "strings"):
        if values := getattr(attribute, field):
            break
    else:
        values = [getattr(attribute, field) for field in "ifds" if attribute.HasField(field)]
    if not values:
        return None
    return bool(values[0]) if kind == "BOOL" else values[0].decode() if isinstance(values[0], bytes) else values[0]


class RankGraph:
    def __init__(self, path: Path) -> None:
        model = ModelProto.FromString(path.read_bytes())
        self._main = model.graph
        self._primitives = {
            primitive.name: (primitive.op_type, {item.name: _value(item) for item in primitive.attribute})
            for primitive in model.primitives
        }
        self._globals: dict[str, Any] = {function.name: _Closure(function) for function in model.functions}
        for function in (model.graph, *model.functions):
            constants = (node for node in function.node if node.op_type == "Constant")
            self._globals |= {node.output[0]: _value(node.attribute[0]) for node in constants}
        self._globals |= {entry.name: _tensor_type(entry) for entry in model.graph.parameter}

    def operations(self) -> Iterator[Operation]:
        """Yield what one step does. Of a branch, that is the side with more in it."""
        return (operation for operation, _ in self.typed_operations())

    def typed_operations(self) -> Iterator[tuple[Operation, list[Any]]]:
        """Yield each operation with its arguments, in which types stand for tensors."""
        return self._call(_Closure(self._main), [None] * len(self._main.input))

    def _call(self, closure: _Closure, arguments: list[Any]) -> Calls:
        values = dict(zip((entry.name for entry in closure.function.input), [*closure.bound, *arguments]))

        def find(reference: str) -> Any:
            name = reference.removeprefix("REF::")
            return values[name] if name in values else self._globals[name]

        for node in closure.function.node:
            if node.op_type == "Constant":
                continue
            given = [find(reference) for reference in node.input]
            name, attributes = self._primitives.get(node.op_type.removeprefix("REF::"), (None, {}))
            if name is None:
                result = yield from self._call(find(node.op_type), given)
            elif name in _STRUCTURE:
                result = _STRUCTURE[name](*given)
            else:
                types = [kind for item in node.attribute if item.name == "shape" for kind in _tensor_types(item)]
                yield Operation(name, attributes, tuple(types)), [each for each in given if each is not _ORDER]
                result = types[0] if len(types) == 1 else types or None
            values[node.output[0]] = result
        return find(closure.function.output[0].name)


def _size(branch: Any) -> int:
    return len(branch.function.node) if isinstance(branch, _Closure) else 0


def _item(items: Any, index: int) -> Any:
    if isinstance(items, TensorType):  # the type of a tuple of one
        return items
    return None if items is None else items[index]


_STRUCTURE: dict[str, Callable[..., Any]] = {
    "Depend": lambda value, *_: value,
    "UpdateState": lambda *_: _ORDER,
    "MakeTuple": lambda *items: items,
    "make_list": lambda *items: list(items),
    "TupleGetItem": _item,
    "list_getitem": _item,
    "Switch": lambda _, *branches: max(branches, key=_size),
    "Partial": lambda closure, *bound: _Closure(closure.function, (*closure.bound, *bound)),
}
