"""Tokens a second, and the share of the devices' peak that the model's own arithmetic takes.

As in the PaLM paper, a product with a weight costs 2 operations a token for each entry, attention is counted over
whole rows, the backward pass costs twice the forward one, and recomputation and padding count for nothing.
"""

import functools
import logging
import math
import re
import time

import numpy as np
from mindspore import Tensor, ops

from mindtrain.parallel.cards import on_virtual_cards
from mindtrain.parallel.device import ascend_name
from mindtrain.tasks.counting import training_flops
from mindtrain.training.job import Job

logger = logging.getLogger(__name__)

TIMED = ("step_seconds", "tokens_per_second", "tflops_per_device", "mfu")
"""The metrics that depend on the clock."""

# Dense 16-bit TFLOP/s of the matrix units: cores x clock x 8,192, from CANN's platform files. The first match wins.
_PEAKS = {
    "910B1|910_939": 364,
    "910B2|910_938": 354,
    "910B3|910_937": 295,
    "910B4|910_93": 246,
    "910PremiumA": 320,
    "910ProA": 288,
    "910ProB": 283,
    "910B$": 221,
    "910A?$": 262,
}


def quoted_peak(device_name: str) -> float | None:
    return next((peak for pattern, peak in _PEAKS.items() if re.search(pattern, device_name, re.IGNORECASE)), None)


@functools.cache
def _measured_cpu_peak() -> float:
    """No table knows a CPU's peak, so time the product that this worker's kernels are best at."""
    size, multiply, best = 768, ops.MatMul(), math.inf
    matrix = Tensor(np.ones((size, size), np.float32))
    for _ in range(8):
        started = time.perf_counter()
        multiply(matrix, matrix).asnumpy()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best / 1e12


class Throughput:
    def __init__(self, job: Job, on_ascend: bool) -> None:
        self.flops, self.devices = training_flops(job.meta_model), job.layout.ranks
        self.peak, self.is_virtual = job.recipe.peak_tflops, on_ascend and on_virtual_cards()
        if self.is_virtual:
            logger.info("The cards are virtual, so the metrics give no rate and no utilisation.")
            return
        if self.peak is None:
            self.peak = quoted_peak(ascend_name()) if on_ascend else _measured_cpu_peak()
        if self.peak is None:
            logger.warning("This chip's peak is not known, so the metrics have no mfu. Set peak_tflops.")
        else:
            logger.info(f"A token takes {self.flops.per_token:.3g} FLOPs; mfu is of {self.peak:.3g} TFLOP/s a device.")

    def figures(self, tokens: int, rows: int, seconds: float) -> dict[str, float]:
        if self.is_virtual:
            return {"step_seconds": seconds, "virtual": True}
        tflops = (tokens * self.flops.per_token + rows * self.flops.per_row) / seconds / self.devices / 1e12
        figures = {"step_seconds": seconds, "tokens_per_second": tokens / seconds, "tflops_per_device": tflops}
        return figures | ({"mfu": tflops / self.peak} if self.peak else {})
