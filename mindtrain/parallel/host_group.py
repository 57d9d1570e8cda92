"""The few things that the ranks' hosts must agree on. Every rank has to make the same calls in the same order."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any, NoReturn

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain.errors import MindtrainError


def _as_words(data: bytes, length: int) -> Tensor:
    return Tensor(np.frombuffer(data.ljust(length + -length % 4, b"\0"), np.int32))


class HostGroup:
    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks

    def sum(self, values: np.ndarray | list[float]) -> np.ndarray:
        """Return the sum over all ranks. It is in float32, because the CPU's AllReduce has no other dtype."""
        if self.ranks == 1:
            return np.asarray(values)
        return ops.AllReduce()(Tensor(np.asarray(values), ms.float32)).asnumpy()

    def any(self, flag: bool) -> bool:
        return bool(self.sum([float(flag)])[0])

    def wait_for_all(self) -> None:
        self.any(False)

    def first_ranks(self, data: bytes) -> bytes:
        """Return rank 0's `data`. It must be of one length on every rank."""
        return bytes(self.sum(np.frombuffer(data, np.uint8) * (self.rank == 0)).astype(np.uint8))

    def broadcast(self, data: bytes, length: int, source: int) -> bytes:
        """Return the `length` bytes that rank `source` gives."""
        return ops.Broadcast(source)((_as_words(data, length),))[0].asnumpy().tobytes()[:length]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, which must be one that JSON can hold."""
        if self.ranks == 1:
            return [value]
        data = zlib.compress(json.dumps(value).encode())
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
            error = caught if isinstance(caught, MindtrainError) else MindtrainError(f"Rank {self.rank}: {caught!r}.")
        if self.any(error is not None):
            self._raise_everywhere(error)

    def _raise_everywhere(self, error: BaseException | None) -> NoReturn:
        first = next(text for text in self.gather(error and str(error)) if text is not None)
        raise error or MindtrainError(first)

    def all_done(self, work: Future[Any], block: bool) -> bool:
        """Say whether every rank's background work has ended. If any failed, every rank raises its error.

        Blocking is a series of short collectives, because one long one would time out.
        """
        while True:
            if block:
                wait([work], 0.2)
            is_done = work.done()
            error = work.exception() if is_done else None
            running, failed = self.sum([float(not is_done), float(error is not None)])
            if failed:
                self._raise_everywhere(error)
            if not (running and block):
                return not running
