"""Turning a launch, as the driver sends it, into a call of a kernel. kernels/registry.py says how one is declared.

An aclnn launch is the caller's registers. `words` has [value, handle] for each integer register, where a handle is
null, or one of {"tensor": [address, dtype, shape, strides, offset, ...]}, {"scalar": [dtype, hexadecimal]},
{"array": [...]}, {"list": [handles]} and {"text": ...}. `floats` is the floating-point registers, in hexadecimal.
An aclop operand is null, or [address, dtype, shape, its bytes in hexadecimal if it is on the host, name].
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from mindtrain.rehearsal.card.device import CardError, Device
from mindtrain.rehearsal.card.kernels.registry import ACLNN, ACLOP, Kernel, Parameter
from mindtrain.rehearsal.card.tensors import (
    BFLOAT16,
    DTYPES,
    Array,
    dtype_name,
    dtype_of,
    narrowed,
    on_card,
    on_host,
    saturated,
    widened,
)

_FLOAT_TYPES = ("f", "d")
_REGISTER_BYTES = 8
_LONGEST_SHOWN = 60


class _Call:
    """Collects and checks one launch's arguments, and then runs it."""

    def __init__(self, device: Device, kernels: dict[str, Kernel], name: str) -> None:
        if name not in kernels:
            raise CardError(f"the virtual card has no such kernel: {name}")
        self.device, self.kernel = device, kernels[name]
        self.is_first_generation = device.is_first_generation
        if self.kernel.needs_910b and self.is_first_generation:
            raise CardError(f"a first-generation card ({device.chip}) has no {name}")
        self.arguments: list[Any] = []
        self.written: list[Any] = []
        self.first_alike: tuple[str, np.dtype] | None = None

    def dtype(self, code: int) -> np.dtype:
        dtype = dtype_of(code)
        if self.is_first_generation and dtype == BFLOAT16:
            raise CardError(f"a first-generation card ({self.device.chip}) has no bfloat16")
        return dtype

    def handle(self, described: dict[str, Any] | None) -> Any:
        if described is None:
            return None
        ((kind, value),) = described.items()
        if kind == "tensor":
            address, code, shape, strides, offset = value[:5]
            dtype = self.dtype(code)
            return on_card(self.device, address + offset * dtype.itemsize, dtype, shape, strides)
        if kind == "scalar":
            return widened(on_host(value[1], self.dtype(value[0]), ())).item()
        if kind == "list":
            return [self.handle(item) for item in value]
        return tuple(value) if kind == "array" else value

    def operand(self, described: Sequence[Any] | None) -> Array | None:
        if described is None:
            return None
        address, code, shape, host = described[:4]
        dtype = self.dtype(code)
        return on_card(self.device, address, dtype, shape) if host is None else on_host(host, dtype, shape)

    def add(self, parameter: Parameter, value: Any) -> None:
        if value is None and not parameter.is_optional:
            raise CardError(f"it requires that {parameter.name} is given")
        if parameter.is_written:
            self.written.append(value)
        self.arguments.append(self._received(parameter, value))

    def _received(self, parameter: Parameter, value: Any) -> Any:
        if isinstance(value, list):
            return [self._received(parameter, item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        name, dtype = parameter.name, value.dtype
        if parameter.dtypes and dtype not in parameter.dtypes:
            allowed = " or ".join(map(dtype_name, parameter.dtypes))
            raise CardError(f"it requires that {name} is {allowed}, not {dtype_name(dtype)}")
        if parameter.is_alike:
            other, expected = self.first_alike = self.first_alike or (name, dtype)
            if dtype != expected:
                given = f"{dtype_name(expected)} and {dtype_name(dtype)}"
                raise CardError(f"it requires that {other} and {name} have one dtype, not {given}")
        if not parameter.is_written:
            value.setflags(write=False)
        return widened(value) if parameter.is_widened else value

    def run(self, attributes: dict[str, Any], outputs: list[Array | None]) -> None:
        available = {**attributes, "attributes": attributes, "device": self.device}
        keywords = {name: available[name] for name in self.kernel.keywords if name in available}
        saturates = not self.kernel.only_moves and self.device.saturates
        with np.errstate(all="ignore"):
            try:
                results = self.kernel.function(*self.arguments, **keywords)
            except (ValueError, IndexError) as error:  # These are how NumPy refuses shapes and axes.
                raise CardError(f"its arguments do not fit together: {error}") from error
            if results is None:
                return
            results = results if isinstance(results, tuple) else (results,)
            for targets in (self.written, outputs):
                if targets:
                    self._store(targets, results, saturates)

    def _store(self, target: Any, result: Any, saturates: bool) -> None:
        if target is None or result is None:
            return
        if isinstance(target, list):
            if len(target) != len(result):
                raise CardError(f"it requires that there are {len(result)} outputs, not {len(target)}")
            for each_target, each_result in zip(target, result):
                self._store(each_target, each_result, saturates)
            return
        stored = narrowed(result, target.dtype)
        if stored.shape != target.shape:
            # MindSpore does not tell a scalar from a tensor of one element.
            if not stored.size == target.size == 1:
                raise CardError(f"it requires that an output has shape {list(stored.shape)}, not {list(target.shape)}")
            stored = stored.reshape(target.shape)
        target[...] = saturated(stored, self.device) if saturates else stored


def run_aclnn(device: Device, name: str, words: Sequence[Any], floats: str) -> None:
    _aclnn_call(device, name, words, floats).run({}, [])


def run_aclnn_together(name: str, launches: Sequence[tuple[Device, Sequence[Any], str]]) -> None:
    """Run a kernel that communicates. `launches` has each member's card and registers, by rank in the group."""
    calls = [_aclnn_call(device, name, words, floats) for device, words, floats in launches]
    members = [call.arguments for call in calls]
    for rank, call in enumerate(calls):
        call.run({"members": members, "rank": rank}, [])


def _aclnn_call(device: Device, name: str, words: Sequence[Any], floats: str) -> _Call:
    call = _Call(device, ACLNN, name)
    parameters = call.kernel.parameters
    expected = sum(parameter.c_type not in _FLOAT_TYPES for parameter in parameters)
    if expected != len(words):
        raise CardError(f"it requires that there are {expected} arguments other than floats, not {len(words)}")
    unread_words, float_offset = iter(words), 0
    for parameter in parameters:
        if parameter.c_type in _FLOAT_TYPES:
            call.arguments += struct.unpack_from(parameter.c_type, bytes.fromhex(floats), float_offset)
            float_offset += _REGISTER_BYTES
            continue
        word, described = next(unread_words)
        if parameter.c_type:
            call.arguments += struct.unpack_from(parameter.c_type, struct.pack("Q", word % 2**64))
        elif word and described is None:
            raise CardError(f"it requires that {parameter.name} is a live handle")
        else:
            call.add(parameter, call.handle(described))
    return call


def run_aclop(
    device: Device, name: str, inputs: Sequence[Any], outputs: Sequence[Any], attributes: dict[str, Any]
) -> None:
    call = _Call(device, ACLOP, name)
    parameters = call.kernel.parameters
    if call.kernel.repeats_last:
        parameters = parameters[:-1] + parameters[-1:] * (len(inputs) - len(parameters) + 1)
    if any(extra is not None for extra in inputs[len(parameters) :]):
        raise CardError(f"it requires that there are at most {len(parameters)} inputs, not {len(inputs)}")
    for index, parameter in enumerate(parameters):
        call.add(parameter, call.operand(inputs[index]) if index < len(inputs) else None)
    call.run(attributes, [call.operand(output) for output in outputs])


def describe_aclnn(device: Device, words: Sequence[Any], floats: str) -> str:
    """Describe a launch for a message or the trace.

    Floats are left out, because only the kernel knows their number and width.
    """
    return f"({', '.join(_shown_handle(described) if described else str(word) for word, described in words)})"


def describe_aclop(device: Device, inputs: Sequence[Any], outputs: Sequence[Any], attributes: dict[str, Any]) -> str:
    def shown(operands: Sequence[Any]) -> str:
        return ", ".join(_shown_tensor(*operand[1:3]) if operand else "None" for operand in operands)

    settings = "".join(f" {name}={_shortened(value)}" for name, value in attributes.items())
    return f"({shown(inputs)}) -> ({shown(outputs)}){settings}"


def _shown_handle(described: dict[str, Any] | None) -> str:
    if described is None:
        return "None"
    ((kind, value),) = described.items()
    if kind == "tensor":
        return _shown_tensor(*value[1:3])
    if kind == "list":
        return f"[{_shortened(', '.join(map(_shown_handle, value)))}]"
    if kind == "scalar" and value[0] in DTYPES and len(value[1]) == 2 * DTYPES[value[0]].itemsize:
        return str(widened(on_host(value[1], DTYPES[value[0]], ())))
    return _shortened(value)


def _shown_tensor(code: int, shape: Sequence[int]) -> str:
    return f"{dtype_name(DTYPES[code]) if code in DTYPES else f'dtype {code} '}{list(shape)}"


def _shortened(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
