"""Running all ranks of a small job on virtual cards, in float32, and comparing them with one CPU device."""

import math
from dataclasses import dataclass

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    step: int
    quantity: str
    error: float


def error_ratio(error: float, size: float) -> float:
    ratio = error / max(size, 1e-30)
    return math.inf if math.isnan(ratio) else ratio
