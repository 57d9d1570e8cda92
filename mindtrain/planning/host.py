"""The memory of this machine, and how many of a job's workers share it."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def host_memory_mib() -> int:
    """Return the machine's memory, or the lowest limit of this process's control groups."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()]) // 2**20


def swap_mib() -> int:
    return psutil.swap_memory().total // 2**20


def _cgroup_limits() -> Iterator[int]:
    """A limit on any group above the process's own holds too. In a container, only the topmost may be visible."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 names its controllers, and version 2 does not.
        root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        group = PurePosixPath(path.lstrip("/"))
        texts = (_read(root / folder / name).strip() for folder in (group, *group.parents))
        yield from (int(text) for text in texts if text.isdecimal())


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def workers_known_here(ranks: int) -> int:
    """msrun does not say how many workers a node has. A scheduler on the loopback address serves only this one."""
    scheduler = os.environ.get("MS_SCHED_HOST", "")
    return ranks if scheduler.startswith("127.") or scheduler in ("localhost", "::1") else 1
