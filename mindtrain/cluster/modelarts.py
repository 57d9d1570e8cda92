"""Reading this process's role and its job's size from ModelArts' variables. docs/modelarts.md says what is assumed."""

import enum
from collections.abc import Mapping

from mindtrain.errors import InputError


class Role(enum.Enum):
    LAUNCHER = "starts this node's workers"
    WORKER = "was started by the platform's own msrun"
    SPARE = "is one of the copies that a preset engine starts, one a card, and not the first"


def role(environment: Mapping[str, str]) -> Role:
    if "MS_ROLE" in environment:
        return Role.WORKER
    is_one_a_card = all(name in environment for name in ("ASCEND_DEVICE_ID", "RANK_ID", "RANK_SIZE"))
    return Role.SPARE if is_one_a_card and _number(environment, "ASCEND_DEVICE_ID") else Role.LAUNCHER


def _number(environment: Mapping[str, str], *names: str) -> int | None:
    """Return the first of these variables that is set."""
    for name in names:
        if text := environment.get(name, "").strip():
            if not text.isdecimal():
                raise InputError(f"{name}: should be a whole number, not '{text}'.")
            return int(text)
    return None


def launch_options(environment: Mapping[str, str]) -> dict[str, int | str]:
    """Return the options of `mindtrain launch` that describe the job."""
    listed = environment.get("VC_WORKER_HOSTS") or environment.get("BATCH_CUSTOM0_HOSTS", "")
    hosts = [host.strip() for host in listed.split(",") if host.strip()]
    nodes = _number(environment, "MA_NUM_HOSTS", "VC_WORKER_NUM", "DLS_TASK_NUMBER") or len(hosts) or 1
    cards = _number(environment, "MA_NUM_GPUS") or (_number(environment, "RANK_SIZE") or 0) // nodes or 1
    options: dict[str, int | str] = {"worker_num": nodes * cards, "local_worker_num": cards}
    if nodes == 1:
        return options
    if not hosts and (job := environment.get("MA_VJ_NAME")):
        hosts = [f"{job}-{environment.get('MA_TASK_NAME', 'worker')}-0.{job}"]
    node = _number(environment, "VC_TASK_INDEX", "DLS_TASK_INDEX")
    if not hosts or node is None:
        raise InputError(f"{'VC_TASK_INDEX' if hosts else 'VC_WORKER_HOSTS'}: a job of {nodes} nodes needs it set.")
    return options | {
        "node_rank": node,
        "master_addr": hosts[0].split(":")[0] if hosts[0].count(":") == 1 else hosts[0],
    }


def places(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `data_url` and `train_url` from the environment. A job may be set up to pass them there, or as options."""
    given = {name: environment.get(name) or environment.get(name.upper()) for name in ("data_url", "train_url")}
    return {name: place for name, place in given.items() if place}
