"""How long MindSpore and HCCL wait for a late rank. Their own limits are as short as 30 seconds.

They are read from the environment, so importing the package sets them, whatever the entry point.
"""

import os
import sys

DEFAULT_SECONDS = {
    # For a CPU collective, for the first rank of a new group, and for a worker's heartbeat to the scheduler.
    "MS_NODE_TIMEOUT": 7200,
    # For one reply from the scheduler.
    "MS_RECEIVE_MSG_TIMEOUT": 300,
    # For a group's ranks to connect, which each does when it has compiled. HCCL allows no more.
    "HCCL_CONNECT_TIMEOUT": 7200,
    # For a group's ranks to reach a collective.
    "HCCL_EXEC_TIMEOUT": 7200,
}
JOIN_SECONDS = 7200
"""For all ranks to join. The launcher gives this to msrun, which overwrites MS_TOPO_TIMEOUT."""
# msrun exits only when its scheduler does, so this is how long it takes to report a dead rank. A slow rank is not
# affected, because a thread of its own sends its heartbeat. `mindtrain launch` sets the longer limit for the scheduler
# too, and watches the ranks itself.
_SCHEDULERS_SECONDS = 180
# MindSpore's documents ask for this in a larger job, whose scheduler falls behind with the heartbeats.
_BUSY_SCHEDULERS_SECONDS, _MOST_WORKERS_OF_AN_IDLE_SCHEDULER = 900, 128
_SET_BY_MINDSPORE = "HCCL_CONNECT_TIMEOUT", "600"


def raise_time_outs() -> None:
    """Set each limit that the user has not."""
    seconds = dict(DEFAULT_SECONDS)
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        is_busy = int(os.environ.get("MS_WORKER_NUM") or 1) > _MOST_WORKERS_OF_AN_IDLE_SCHEDULER
        seconds["MS_NODE_TIMEOUT"] = _BUSY_SCHEDULERS_SECONDS if is_busy else _SCHEDULERS_SECONDS
    for name, value in seconds.items():
        if not os.environ.get(name) or _is_mindspores_default(name):
            os.environ[name] = str(value)


def _is_mindspores_default(name: str) -> bool:
    """Importing MindSpore sets one limit, and msrun, which imports it too, passes that on to its workers.

    The user's own value is told apart by being in the environment that the program, or msrun, was started with.
    """
    is_under_msrun = "MS_ROLE" in os.environ
    if (name, os.environ[name]) != _SET_BY_MINDSPORE or not (is_under_msrun or "mindspore" in sys.modules):
        return False

    import psutil

    try:
        return name not in psutil.Process(os.getppid() if is_under_msrun else None).environ()
    except psutil.Error:
        return True  # Without --join, msrun has already exited.
