"""Exceptions and stop signals that arrive during training are held back until every rank has saved."""

import contextlib
import logging
import signal
import time
from collections.abc import Iterator

from mindtrain.errors import InputError, MindtrainError
from mindtrain.parallel.host_group import HostGroup

logger = logging.getLogger(__name__)

_HEAD_START_SECONDS = 5


class HeldFailure:
    def __init__(self, hosts: HostGroup) -> None:
        self.hosts = hosts
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def holding(self, kind: type[BaseException] | None = None) -> Iterator[None]:
        kinds = kind or (Exception, SystemExit)
        try:
            yield
        except kinds as error:
            logger.error(f"{described(error)} The run ends once its weights are safe.")
            self.error = self.error or error

    def raise_on_every_rank(self) -> None:
        """This waits for all ranks, because a launcher kills the others as soon as one has exited with an error."""
        own = self.error and [described(self.error), isinstance(self.error, InputError)]
        failures = [(rank, *failure) for rank, failure in enumerate(self.hosts.gather(own)) if failure]
        if self.error:
            raise self.error
        for rank, description, is_of_input in failures:
            time.sleep(_HEAD_START_SECONDS)  # A launcher shows the log of the rank that exits first.
            raise (InputError if is_of_input else MindtrainError)(f"Rank {rank} failed: {description}")


class HeldSignals:
    def __init__(self, hosts: HostGroup) -> None:
        self.hosts = hosts
        self.received: list[signal.Signals] = []

    def note(self, number: signal.Signals) -> None:
        """Remember a signal. A second Ctrl-C means that the user will not wait for a save."""
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)

    def first_name(self) -> str:
        """Ask every rank, because the launcher quotes whichever ends first, and that one may have had no signal."""
        names = self.hosts.gather([number.name for number in self.received])
        return next((own[0] for own in names if own), "a signal")


def described(error: BaseException) -> str:
    return str(error) if isinstance(error, MindtrainError) else f"{error!r}."
