"""The few things that the ranks' hosts must agree on. Every rank has to make the same calls in the same order."""

import contextlib
import json
import logging
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NoReturn, TypeVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain.background import BackgroundWork
from mindtrain.errors import InputError, MindtrainError
from mindtrain.heartbeat import polling, waiting_for_ranks

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_POLL_SECONDS = 1.0


def _as_words(data: bytes, length: int) -> Tensor:
    return Tensor(np.frombuffer(data.ljust(length + -length % 4, b"\0"), np.int32))


def _all_reduce(values: np.ndarray | list[float]) -> np.ndarray:
    return ops.AllReduce()(Tensor(np.asarray(values), ms.float32)).asnumpy()


class HostGroup:
    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks

    def sum(self, values: np.ndarray | list[float]) -> np.ndarray:
        """Return the sum over all ranks. It is in float32, because the CPU's AllReduce has no other dtype."""
        if self.ranks == 1:
            return np.asarray(values)
        with waiting_for_ranks():
            return _all_reduce(values)

    def any(self, flag: bool) -> bool:
        return bool(self.sum([float(flag)])[0])

    def wait_for_all(self) -> None:
        self.any(False)

    def first_ranks(self, data: bytes) -> bytes:
        """Return rank 0's `data`. It must be of one length on every rank."""
        return bytes(self.sum(np.frombuffer(data, np.uint8) * (self.rank == 0)).astype(np.uint8))

    def broadcast(self, data: bytes, length: int, source: int) -> bytes:
        """Return the `length` bytes that rank `source` gives."""
        with waiting_for_ranks():
            return ops.Broadcast(source)((_as_words(data, length),))[0].asnumpy().tobytes()[:length]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, which must be one that JSON can hold."""
        if self.ranks == 1:
            return [value]
        data = zlib.compress(json.dumps(value).encode())
        with waiting_for_ranks():
            longest = int(ops.AllGather()(Tensor([len(data)], ms.int32)).asnumpy().max())
            rows = ops.AllGather()(_as_words(data, longest)).asnumpy().reshape(self.ranks, -1)
        return [json.loads(zlib.decompressobj().decompress(row.tobytes())) for row in rows]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that has no collective. If it fails on any rank, it fails on all, and so they stay in step."""
        error = None
        try:
            yield
        except Exception as caught:
            if self.ranks == 1:
                raise
            error = self._as_shared(caught)
        if self.any(error is not None):
            self._raise_everywhere(error)

    def patiently(self, work: Callable[[], Result]) -> Result:
        """Do slow work that has no collective, as `together` would, however far apart the ranks finish it.

        One long collective would time out. So the work runs in the background, while the ranks meet in short ones.
        """
        if self.ranks == 1:
            return work()
        background = BackgroundWork(work)
        failure = self._outwait(background.serve, background.outcome)
        if failure is not None and not isinstance(failure, MindtrainError):
            logger.error(f"Rank {self.rank} has failed.", exc_info=failure)
        if self.any(failure is not None):
            self._raise_everywhere(failure and self._as_shared(failure))
        return background.outcome.result()

    def all_done(self, work: Future[Any], block: bool) -> bool:
        """Say whether every rank's background work has ended. If any has failed, every rank raises its error."""
        if block and self.ranks > 1:
            self._outwait(lambda seconds: bool(wait([work], seconds).done), work)
        elif block:
            wait([work])
        is_done = work.done()
        error = work.exception() if is_done else None
        running, failed = self.sum([float(not is_done), float(error is not None)])
        if failed:
            self._raise_everywhere(error)
        return not running

    def _outwait(self, ends_within: Callable[[float], bool], work: Future[Any]) -> BaseException | None:
        """Return this rank's error, if any, once the work has ended on every rank."""
        while not ends_within(_POLL_SECONDS):
            with polling():
                _all_reduce([1.0])
        with waiting_for_ranks():
            others_are_working = _all_reduce([0.0])[0]
            if others_are_working and (error := work.exception()):
                logger.error(f"{self._as_shared(error)} The run ends when the other ranks have caught up.")
            while others_are_working:
                others_are_working = _all_reduce([0.0])[0]
        return work.exception()

    def _as_shared(self, error: BaseException) -> MindtrainError:
        return error if isinstance(error, MindtrainError) else MindtrainError(f"Rank {self.rank}: {error!r}.")

    def _raise_everywhere(self, error: BaseException | None) -> NoReturn:
        problems = error.problems if isinstance(error, MindtrainError) else [str(error)]
        failures = self.gather(error and [problems, isinstance(error, InputError)])
        if error:
            raise error
        problems, is_of_input = next(filter(None, failures))
        raise (InputError if is_of_input else MindtrainError)(*problems)


ALONE = HostGroup(0, 1)
"""The group of a process that has no other rank to agree with."""
