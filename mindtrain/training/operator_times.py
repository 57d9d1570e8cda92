"""The time that each kind of operator took, from the tables that MindSpore's profiler writes."""

import contextlib
import csv
import math
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

SUMMARY = "operators.json"
TOP = 15
_NOT_COLLECTED = "N/A"
_COLLECTIVE = "hcom_"
_CARRIERS = ("AivKernel", "AicpuKernel")
"""How the names of the kernels end that carry a collective out. The collective has a row of its own."""


class Operator(BaseModel):
    type: str
    calls: int = 0
    milliseconds: float = 0


class Profile(BaseModel):
    run: str
    rank: int
    first_step: int
    last_step: int
    operators: list[Operator]
    """The slowest first."""

    def share(self, operator: Operator) -> float:
        return operator.milliseconds / (sum(other.milliseconds for other in self.operators) or 1)

    def table(self) -> str:
        top = self.operators[:TOP]
        width = max(len("Operator"), *(len(operator.type) for operator in top))
        rows = (f"{o.type:<{width}} {o.calls:>9,} {o.milliseconds:>12,.2f} {self.share(o):>7.1%}" for o in top)
        return "\n".join([f"{'Operator':<{width}} {'Calls':>9} {'Total ms':>12} {'Share':>7}", *rows])


def _rows(folder: Path, pattern: str) -> Iterator[dict[str, str]]:
    for path in folder.glob(pattern):
        with path.open(newline="", encoding="utf-8", errors="replace") as file:
            yield from csv.DictReader(file, restval="")


def _type_of(row: dict[str, str]) -> str:
    """Level 0 collects no types. A name is the launching node's path, and then the kernel's own name."""
    if (stated := row["Type"].strip()) not in ("", _NOT_COLLECTED):
        return stated
    kernel = row["Name"].rpartition("/")[2]
    if kernel.startswith("aclnn"):  # the call, the launcher and the type, as in aclnnMm_MatMulCommon_MatMulV2
        return kernel.rpartition("_")[2]
    return re.sub(r"-op\d+.*|(_\d+)+$", "", kernel) or _NOT_COLLECTED


def _launches(rows: Iterator[dict[str, str]]) -> Iterator[tuple[str, int, float]]:
    launches = []
    for row in rows:
        with contextlib.suppress(ValueError):  # a launch that was not timed, or a line that was cut off
            if math.isfinite(microseconds := float(row["Duration(us)"])):
                launches.append((_type_of(row), row["Name"].endswith(_CARRIERS), microseconds / 1000))
    has_collectives = any(kind.startswith(_COLLECTIVE) and not is_carrier for kind, is_carrier, _ in launches)
    return ((kind, 1, taken) for kind, is_carrier, taken in launches if not (is_carrier and has_collectives))


def read_operators(folder: Path, on_ascend: bool) -> list[Operator]:
    """`folder` is one recording. Ascend's table has a row for each kernel launch, and the CPU's one for each type."""
    if on_ascend:
        timed = _launches(_rows(folder, "ASCEND_PROFILER_OUTPUT/kernel_details.csv"))
    else:
        rows = _rows(folder, "FRAMEWORK/cpu_op_type_info_*.csv")
        timed = ((row["op_type"], int(row["type_occurrences"]), float(row["total_compute_time"])) for row in rows)
    totals: dict[str, Operator] = {}
    for kind, calls, milliseconds in timed:
        total = totals.setdefault(kind, Operator(type=kind))
        total.calls, total.milliseconds = total.calls + calls, total.milliseconds + milliseconds
    return sorted(totals.values(), key=lambda operator: -operator.milliseconds)
