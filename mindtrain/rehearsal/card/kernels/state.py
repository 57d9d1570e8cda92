"""Operators that change what a card keeps: its variables, and its overflow flag."""

import numpy as np

from mindtrain.rehearsal.card.device import Device, require
from mindtrain.rehearsal.card.kernels.registry import Alike, AlikeInOut, AlikeOut, Moved, Stored, aclop
from mindtrain.rehearsal.card.tensors import Array

_STATUS_WORDS = 8


@aclop("Assign", only_moves=True)
def assign(variable: AlikeOut, value: Moved) -> Array:
    return value


@aclop("AssignAdd")
def assign_add(variable: AlikeInOut, term: Alike) -> Array:
    """Some versions of CANN let a float32 sum take a 16-bit term, but not all do."""
    require(variable.shape == term.shape or variable.size == term.size == 1, "both have one shape")
    return variable + term


@aclop("NPUGetFloatStatusV2")
def read_overflow_flag(*_inputs: Stored | None, device: Device) -> Array:
    return np.full(_STATUS_WORDS, device.has_overflowed)


@aclop("NPUClearFloatStatusV2")
def clear_overflow_flag(*_inputs: Stored | None, device: Device) -> None:
    device.has_overflowed = False


@aclop("InitData")
def open_data_queue(*_inputs: Stored | None) -> None:
    """The virtual card's queues need no preparation."""
