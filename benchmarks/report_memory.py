"""Measures the peak resident memory of `mindtrain report` on made-up runs of several lengths.

    python benchmarks/report_memory.py

It exits with 1 if the longest takes more than 200 MiB.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

LENGTHS = (1_000, 100_000, 500_000)
MOST_MIB = 200
VARYING = ("loss", "lr", "grad_norm", "step_seconds", "tokens_per_second", "tflops_per_device", "mfu")
STEADY = {"epoch": 1, "loss_scale": 1.0, "overflow": False, "tokens": 65536, "targets": 40000}


def peak_mib(steps: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "metrics.jsonl").open("w") as file:
            for step in range(1, steps + 1):
                print(json.dumps({"step": step} | STEADY | {name: random.random() for name in VARYING}), file=file)
        report = subprocess.Popen([sys.executable, "-m", "mindtrain", "report", folder], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(report.pid, 0)
    if status:
        sys.exit("The report failed.")
    return usage.ru_maxrss // 1024


if __name__ == "__main__":
    for length in LENGTHS:
        peak = peak_mib(length)
        print(f"{length:>7,} steps: {peak} MiB", flush=True)
    sys.exit(peak > MOST_MIB)
