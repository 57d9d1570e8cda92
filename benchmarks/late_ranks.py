"""Makes one of two ranks late, or stops it for good, and compares the job's end with an unbroken run's, bit for bit.

    python benchmarks/late_ranks.py [--virtual] [--seconds 75] [CASE ...]

`late`        Rank 1 is late before it joins, as it prepares, as it loads, between two steps and in a save. It is also
              suspended for as long, which stops its heartbeat too.
`late_msrun`  The same under a bare msrun.
`stopped`     Rank 1 never comes back from a save, then loops for ever between two steps, and then is suspended.
              Each time the launcher must name it, show its stack and restart.
"""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faulty_jobs import bare_msrun, compare, finish, launcher, recipe, start

CASES = ("late", "late_msrun", "stopped")
HANG_SECONDS = 20
_NAMED = re.compile(r"warning: (Rank \d+) has made no progress for \d+ s\. It (.*?)\. If .*?\n((?:    .*\n)*)")


def late(command: list[str], folder: Path, seconds: float) -> dict:
    points = dict.fromkeys(("start", "prepare", "load", "step", "save"), seconds) | {"later_step": "suspend"}
    job, marker = start(command, folder, {"rank": 1, "at": points}), folder / "fault_later_step"
    while job.poll() is None and not marker.exists():
        time.sleep(0.5)
    if job.poll() is None:
        time.sleep(seconds + 1)
        os.kill(int(marker.read_text()), signal.SIGCONT)
    finish(job, folder)
    return {"as_planned": len(list(folder.glob("fault_*"))) == len(points)}


def stopped(command: list[str], folder: Path) -> dict:
    points = {"save": 10**6, "step": "spin", "later_step": "suspend"}
    named = _NAMED.findall(finish(start(command, folder, {"rank": 1, "at": points}), folder))
    return {
        "named": [f"{who} {doing}" for who, doing, _ in named],
        "as_planned": [(who, "in hold_up" in stack) for who, _, stack in named] == [("Rank 1", True)] * len(points),
    }


def run_cases(scratch: Path, cases: list[str], on_cards: bool, seconds: float) -> dict[str, dict]:
    flags = recipe("shard", on_cards, {"num_samples": 96})
    restarting = launcher(2, "--max_restarts=3", f"--hang_time_out={HANG_SECONDS}")
    runs = {
        "late": lambda folder: late([*launcher(2), *flags], folder, seconds),
        "late_msrun": lambda folder: late([*bare_msrun(2), *flags], folder, seconds),
        "stopped": lambda folder: stopped([*restarting, *flags], folder),
    }
    unbroken = scratch / "unbroken"
    with ThreadPoolExecutor(len(cases)) as pool:  # The jobs spend most of their time asleep.
        results = pool.map(lambda case: runs[case](scratch / case), cases)
        finish(start([*launcher(2), *flags], unbroken), unbroken)
        return {case: result | compare(scratch / case, unbroken) for case, result in zip(cases, results)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--virtual", action="store_true", help="on virtual cards, and not CPU workers")
    parser.add_argument("--seconds", type=float, default=75)
    parser.add_argument("--keep", type=Path, help="a new folder for the jobs' files, which are otherwise deleted")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        found = run_cases((options.keep or Path(name)).absolute(), options.cases, options.virtual, options.seconds)
    print(json.dumps(found, indent=1))
    sys.exit(not all(each["as_planned"] and each["same_metrics"] and each["same_state"] for each in found.values()))
