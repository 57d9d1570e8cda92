"""Kills random ranks of a job on four virtual cards, under one launcher that restarts it each time.

    python benchmarks/kill_virtual_ranks.py [--kills 50]

The job has tensor parallelism, a sharded optimiser, dropout and shuffled data, and uses the compile cache. Its end is
compared with an unbroken run's, bit for bit. Two kills in five are aimed at a checkpoint that is being written, two
come at a random moment of training, and one at a random moment of the start.
"""

import argparse
import collections
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from faulty_jobs import compare, finish, launcher, recipe, start

RANKS, STEPS_A_KILL, STEPS_AN_EPOCH = 4, 5, 10
_MOMENTS = ("save", "training", "save", "training", "start")


class Victim:
    def __init__(self, command: list[str], folder: Path) -> None:
        self.job, self.folder, self.random = start(command, folder), folder, random.Random(0)
        self.attempts: set[Path] = set()

    def wait_until(self, condition: Callable[[], object], pause: float = 0.05) -> None:
        while not condition():
            if self.job.poll() is not None:
                finish(self.job, self.folder)
                raise RuntimeError("The job finished before it could be killed.")
            time.sleep(pause)

    def new_attempts(self) -> set[Path]:
        return set(self.folder.glob("out/msrun_log/attempt_*")) - self.attempts

    def is_saving(self) -> bool:
        return any(not (each / "manifest.json").exists() for each in self.folder.glob("out/checkpoint/*[0-9]"))

    def kill(self, moment: str) -> tuple[int, bool]:
        """Kill one rank of the next attempt. Return which, and whether that left a checkpoint half written."""
        self.wait_until(self.new_attempts)
        (attempt,) = self.new_attempts()
        self.attempts.add(attempt)
        rank = self.random.randrange(RANKS)
        self.wait_until((started := attempt / f".{rank}.started").exists)
        worker = psutil.Process(int(started.read_text().split()[1]))
        if moment == "start":
            time.sleep(self.random.uniform(0, 20))
        else:
            steps = self.random.randint(1, 4)
            self.wait_until(lambda: (attempt / "worker_0.log").read_text().count("{ Epoch:") >= steps)
            if moment == "save":
                self.wait_until(self.is_saving, 0.001)
            else:
                time.sleep(self.random.uniform(0, 0.5))
        worker.kill()
        self.wait_until(self.new_attempts)
        return rank, moment != "start" and self.is_saving()


def kill_ranks(scratch: Path, kills: int) -> dict:
    epochs = STEPS_A_KILL * (kills + 2) // STEPS_AN_EPOCH + 1
    flags = recipe("shard mp", True, {"epochs": epochs, "num_samples": 80})
    broken, unbroken = scratch / "broken", scratch / "unbroken"
    victim = Victim(
        [*launcher(RANKS, f"--max_restarts={kills}"), *flags, "--context.enable_compile_cache=True"], broken
    )
    try:
        results = [victim.kill(_MOMENTS[number % len(_MOMENTS)]) for number in range(kills)]
        printed = finish(victim.job, broken)
    finally:
        victim.job.terminate()
    finish(start([*launcher(RANKS), *flags], unbroken), unbroken)
    killed = [rank for rank, _ in results]
    return {
        "kills_by_rank": dict(sorted(collections.Counter(killed).items())),
        "mid_save": sum(was_saving for _, was_saving in results),
        "each_was_named": killed == list(map(int, re.findall(r"warning: Rank (\d+) was killed by SIGKILL", printed))),
        **compare(broken, unbroken),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--keep", type=Path, help="a new folder for the jobs' files, which are otherwise deleted")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        result = kill_ranks((options.keep or Path(name)).absolute(), options.kills)
    print(json.dumps(result))
    sys.exit(not (result["each_was_named"] and result["same_metrics"] and result["same_state"]))
