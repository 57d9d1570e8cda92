"""How a kernel is declared: a NumPy function, whose annotations say how each of CANN's arguments reaches it.

An aclnn kernel has CANN's parameters, outputs included, in CANN's order. What it returns is stored in its output
and InOut parameters, in order, and None leaves one unwritten. Only a parameter that allows None may be a null pointer.

An aclop kernel has the operator's inputs as parameters, and the attributes that it needs as keyword-only ones.
What it returns is stored in the operator's outputs, and in its InOut parameters too.

A plain `Array` arrives read-only, with 16-bit floats widened to float32. Two keyword-only names are special:
`device` is the card, and `attributes` is all of the attributes.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar, get_args, get_origin

import numpy as np

from mindtrain.rehearsal.card.tensors import FLOAT32, FLOATS, INT32, INT64, Array


@dataclass(frozen=True)
class Parameter:
    name: str = ""
    c_type: str = ""
    """For a plain C value, its `struct` format, because a register does not say how wide its value is."""
    is_widened: bool = True
    is_written: bool = False
    is_alike: bool = False
    """All of a kernel's tensors that are marked so must have one dtype."""
    dtypes: tuple[np.dtype, ...] = ()
    """The dtypes that are allowed. If there are none, all are."""
    is_optional: bool = False


Int8 = Annotated[int, Parameter(c_type="b")]
Int32 = Annotated[int, Parameter(c_type="i")]
Float32 = Annotated[float, Parameter(c_type="f")]
_C_TYPES = {int: "q", bool: "?", float: "d"}

Scalar = Annotated[float, Parameter()]
"""An aclScalar, which may also hold an integer or a bool."""
Ints = tuple[int, ...]
"""An aclIntArray."""

Alike = Annotated[Array, Parameter(is_alike=True)]
Floats = Annotated[Array, Parameter(is_alike=True, dtypes=FLOATS)]
"""Alike, and in one of the three dtypes that the fused kernels take."""
AnyFloats = Annotated[Array, Parameter(dtypes=FLOATS)]
Statistic = Annotated[Array, Parameter(dtypes=(FLOAT32,))]
Indices = Annotated[Array, Parameter(dtypes=(INT32, INT64))]

Stored = Annotated[Array, Parameter(is_widened=False)]
"""As it lies in memory, for a kernel that checks its dtype or needs only a part of it."""
Moved = Annotated[Array, Parameter(is_widened=False, is_alike=True)]
"""Alike and not widened, for data that is only moved."""
MovedList = Annotated[list[Array], Parameter(is_widened=False, is_alike=True)]

InOut = Annotated[Array, Parameter(is_written=True)]
AlikeInOut = Annotated[Array, Parameter(is_written=True, is_alike=True)]
FloatsInOut = Annotated[Array, Parameter(is_written=True, is_alike=True, dtypes=FLOATS)]

_OUT = Parameter(is_widened=False, is_written=True)
Out = Annotated[Array, _OUT]
AlikeOut = Annotated[Array, replace(_OUT, is_alike=True)]
AlikeOutList = Annotated[list[Array], replace(_OUT, is_alike=True)]
StatisticOut = Annotated[Array, replace(_OUT, dtypes=(FLOAT32,))]


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    repeats_last: bool
    keywords: tuple[str, ...]
    only_moves: bool
    """Whether it only moves or selects data, and so passes infinities on where arithmetic saturates."""
    needs_910b: bool


ACLNN: dict[str, Kernel] = {}
ACLOP: dict[str, Kernel] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def aclnn(*names: str, only_moves: bool = False, needs_910b: bool = False) -> Callable[[_Function], _Function]:
    """Register a kernel of CANN's prebuilt interface. Names have no `aclnn` in front."""
    return _registering(ACLNN, names, only_moves, needs_910b)


def aclop(*names: str, only_moves: bool = False, needs_910b: bool = False) -> Callable[[_Function], _Function]:
    """Register a kernel of CANN's older interface, by its names in the graph engine."""
    return _registering(ACLOP, names, only_moves, needs_910b)


def _registering(
    table: dict[str, Kernel], names: tuple[str, ...], only_moves: bool, needs_910b: bool
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        declared = inspect.signature(function).parameters.values()
        parameters = tuple(_parameter(each) for each in declared if each.kind != each.KEYWORD_ONLY)
        keywords = tuple(each.name for each in declared if each.kind == each.KEYWORD_ONLY)
        repeats_last = any(each.kind == each.VAR_POSITIONAL for each in declared)
        for name in names:
            assert name not in table, f"{name} is registered twice"
            table[name] = Kernel(function, parameters, repeats_last, keywords, only_moves, needs_910b)
        return function

    return register


def _parameter(declared: inspect.Parameter) -> Parameter:
    annotation = declared.annotation
    is_optional = type(None) in get_args(annotation)
    if is_optional:
        annotation = get_args(annotation)[0]
    is_marked = get_origin(annotation) is Annotated
    marker = get_args(annotation)[1] if is_marked else Parameter(c_type=_C_TYPES.get(annotation, ""))
    return replace(marker, name=declared.name.lstrip("_"), is_optional=is_optional)
