"""Holds one rank up at chosen points of a run. A recipe names this folder as its `register_path`.

The variable RANK_FAULTS is JSON, such as {"rank": 1, "at": {"save": 75, "step": "suspend"}}. A number is the seconds to
sleep, "spin" loops for ever, and "suspend" stops the process. Each fault happens once, and leaves a file `fault_POINT`
in the working folder, which holds the process's id.
"""

import json
import os
import signal
import time
from pathlib import Path

from mindtrain import runner
from mindtrain.checkpoint import saving
from mindtrain.registry import register
from mindtrain.training.callbacks import Callback
from mindtrain.training.state import State

_FAULTS = json.loads(os.environ.get("RANK_FAULTS", "{}"))
LATE_STEP = 5


def hold_up(point):
    is_this_rank = os.environ.get("MS_ROLE") == "MS_WORKER" and os.environ["RANK_ID"] == str(_FAULTS.get("rank"))
    marker = Path(f"fault_{point}")
    if not is_this_rank or point not in _FAULTS["at"] or marker.exists():
        return
    marker.write_text(str(os.getpid()))
    fault = _FAULTS["at"][point]
    while fault == "spin":
        pass
    if fault == "suspend":
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        time.sleep(fault)


def _held_up_before(function, point):
    def held_up(*arguments, **options):
        hold_up(point)
        return function(*arguments, **options)

    return held_up


@register("callback")
class RankFaults(Callback):
    def on_step_end(self, trainer, metrics):
        if metrics["step"] >= LATE_STEP:
            hold_up("step")
        if metrics["step"] >= LATE_STEP + 4:
            hold_up("later_step")


if _FAULTS:
    hold_up("start")
    runner.prepare_job = _held_up_before(runner.prepare_job, "prepare")
    State.load_weights = _held_up_before(State.load_weights, "load")
    saving.write_own_shard = _held_up_before(saving.write_own_shard, "save")
