"""What a check found, and what to do about it."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "note", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    """Only an error changes the exit code. A warning may stop some jobs, and a note needs no action."""
    found: str
    advice: str = ""
    output: tuple[str, ...] = ()
    """The last lines of a program that failed."""
