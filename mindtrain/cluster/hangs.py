"""Telling a hung job from a slow one, and the rank that holds it up from those that wait for that rank."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

_LONGEST_GAP_SECONDS = 5
_MOST_NAMED = 8
_LAG_WORTH_NAMING_SECONDS = 20


@dataclass(frozen=True)
class Status:
    """How one process that has not ended is getting on."""

    who: str
    doing: str
    quiet_seconds: float
    """The time since its last sign of progress."""
    is_waiting: bool
    waits: int
    """These two are as in `progress.Activity`."""
    suspended_seconds: float

    @property
    def is_suspended(self) -> bool:
        return self.suspended_seconds > 0


@dataclass(frozen=True)
class Hang:
    who: str
    """The process whose stack is to be shown."""
    account: str


class AwakeClock:
    """Counts the seconds in which the launcher was running. A job that is suspended whole has not hung meanwhile."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        earlier, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - earlier, _LONGEST_GAP_SECONDS)
        return self._seconds


def find_laggard(statuses: Sequence[Status]) -> Status | None:
    """Return the rank that the others may be waiting for. If one of them runs out of patience, it is the cause."""
    quiet = [status for status in statuses if status.quiet_seconds >= _LAG_WORTH_NAMING_SECONDS]
    return max(
        (status for status in quiet if status.is_suspended or not status.is_waiting),
        key=lambda status: status.quiet_seconds,
        default=None,
    )


def find_hang(statuses: Sequence[Status], limit: float) -> Hang | None:
    """A rank may wait on another in ways that it does not report, so while any makes progress, the job is alive.

    The exception is a rank that has been suspended for as long, since that needs no judgement.
    """
    quiet = [status for status in statuses if status.quiet_seconds >= limit]
    if not (quiet and (len(quiet) == len(statuses) or any(status.suspended_seconds >= limit for status in quiet))):
        return None
    suspended = [status for status in quiet if status.is_suspended]
    fewest_waits = min(status.waits for status in quiet)
    on_their_own = [status for status in quiet if not status.is_waiting]
    furthest_behind = [status for status in quiet if status.waits == fewest_waits]
    culprits = sorted(suspended or on_their_own or furthest_behind, key=lambda each: (each.waits, -each.quiet_seconds))
    first = culprits[0]
    if len(culprits) == len(statuses) > 1:
        awaited = "each other or for their cards" if first.is_waiting else "something that they share, such as a disk"
        return Hang(
            first.who,
            f"No rank has made progress for {limit:,.0f} s, so they may all be waiting for {awaited}. "
            f"{first.who} was {first.doing}.",
        )
    how = "was suspended by a signal" if first.is_suspended else "was stuck"
    account = f"{first.who} has made no progress for {first.quiet_seconds:,.0f} s. It {how} while {first.doing}."
    if others := [status.who.lower() for status in culprits[1:]]:
        more = f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        account += f" The same goes for {', '.join(others[:_MOST_NAMED])}{more}."
    return Hang(first.who, account)
