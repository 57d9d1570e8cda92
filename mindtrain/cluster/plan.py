"""The settings of a launch, and the result of one attempt at it."""

import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    command: list[str]
    """What each worker runs."""
    workers: int
    local_workers: int
    node: int
    master_addr: str
    master_port: int
    """0 stands for any free port."""
    log_dir: Path
    cluster_time_out: float
    stop_time_out: float
    hang_time_out: float
    max_restarts: int
    shown_ranks: list[int]
    msrun_options: list[str]
    key: bytes = field(repr=False)
    """What the job's launchers sign their messages with."""
    shows_bar: bool = False
    """Whether a progress bar stands in for the log of the one shown rank."""

    @property
    def nodes(self) -> int:
        return self.workers // self.local_workers

    @property
    def local_ranks(self) -> range:
        return range(self.node * self.local_workers, (self.node + 1) * self.local_workers)


@dataclass(frozen=True)
class Ending:
    code: int
    """0 if all went well, 2 if the recipe or an input is wrong, and otherwise 1."""
    message: str = ""
    at: float = field(default_factory=time.time)
    """When it happened. One failure causes others, so the earliest is the one that is shown."""
