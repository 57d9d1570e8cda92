"""Decoding images in workers, a few steps before they are needed. Only those steps' images are ever held."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

from mindtrain.data.fields import BadRecord
from mindtrain.data.vision.loader import RecordImages
from mindtrain.data.vision.tiling import Tiles, Tiling
from mindtrain.data.workers import end_with_parent
from mindtrain.errors import InputError


def _read_all(tiling: Tiling, images: RecordImages) -> list[Tiles]:
    try:
        return [tiling.read(path) for path in images.paths]
    except BadRecord as error:
        raise InputError(f"{images.origin}: {error}.") from None


class Decoder:
    """Decodes images in a pool.

    Threads are usually enough, because Pillow releases the GIL while it decodes and resizes.
    """

    def __init__(self, tiling: Tiling, images_of: Callable[[int], RecordImages], workers: int, processes: bool) -> None:
        self._tiling, self._images_of = tiling, images_of
        # A forked copy of a process that holds a device is not safe to use.
        self._pool: Executor = (
            ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), end_with_parent)
            if processes
            else ThreadPoolExecutor(workers, "decoding")
        )
        self.expected: dict[int, Future[list[Tiles]]] = {}

    def _start(self, row: int) -> Future[list[Tiles]]:
        return self.expected.get(row) or self._pool.submit(_read_all, self._tiling, self._images_of(row))

    def expect(self, rows: Iterable[int]) -> None:
        """Start on these rows, in order, and forget all others."""
        self.expected = {row: self._start(row) for row in dict.fromkeys(rows)}

    def take(self, rows: Iterable[int]) -> dict[int, list[Tiles]]:
        started = {row: self._start(row) for row in rows}
        return {row: future.result() for row, future in started.items()}
