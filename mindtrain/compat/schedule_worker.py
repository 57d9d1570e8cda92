"""The child process that tabulates one of MindFormers' schedules on the CPU. It answers with rates, or a reason."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import mindspore as ms
import numpy as np

from mindtrain import registry
from mindtrain.compat.their_classes import usable_classes


def _unanimous(condition: ms.Tensor) -> bool:
    values = condition.asnumpy()
    if values.any() != values.all():
        raise ValueError("these steps take different branches")
    return bool(values.all())


def tabulate(schedule: Callable[[ms.Tensor], ms.Tensor], first: int, stop: int) -> np.ndarray:
    """A call a step would take minutes. Steps that take the same branches go in one call; other runs are halved."""

    def at(steps: np.ndarray | int) -> np.ndarray:
        return np.asarray(ms.Tensor(schedule(ms.Tensor(steps, ms.int32))).asnumpy(), np.float64).reshape(-1)

    if stop - first == 1:
        return at(first)
    try:
        rates = np.broadcast_to(at(np.arange(first, stop)), stop - first)
        if np.allclose(rates[[0, -1]], [*at(first), *at(stop - 1)], rtol=1e-5, atol=0):
            return rates
    except (ValueError, TypeError, RuntimeError):
        pass
    middle = (first + stop) // 2
    return np.concatenate([tabulate(schedule, first, middle), tabulate(schedule, middle, stop)])


def _find(name: str, module: str, folders: list[str]) -> type:
    """A folder is imported only if the class needs it, because it may be an earlier run's, and be gone by now."""
    if (built_in := usable_classes("schedule").get(name)) and built_in.__module__ == module:
        return built_in
    for folder in folders:
        registry.import_user_code(folder)
    if name not in (known := usable_classes("schedule")):
        raise LookupError("it must be registered by a file in register_path")
    return known[name]


def main() -> None:
    request = json.load(sys.stdin)
    ms.set_device("CPU")
    ms.Tensor.__bool__ = _unanimous
    answer: str | list[float]
    try:
        theirs = _find(request["name"], request["module"], request["folders"])
        answer = tabulate(theirs(**request["keys"]), 0, request["count"]).tolist()
    except Exception as error:
        answer = str(error).strip().partition("\n")[0] or type(error).__name__
    Path(sys.argv[1]).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
