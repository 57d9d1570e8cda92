"""Spreading work over threads or processes, with the results in order and only a few tasks in memory."""

import collections
import gc
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from mindtrain.background import on_main_thread
from mindtrain.errors import MindtrainError

Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_PER_PROCESS = 2
_inherited: list[Callable[[Any], Any]] = []


def _start_worker(work: Callable[[Any], Any]) -> None:
    _inherited.append(work)
    # The tokenizers library would wait for ever on threads that a fork does not copy.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Ctrl+C reaches every process, and the parent alone should answer it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()


def end_with_parent() -> None:
    """Make this worker process exit when its parent does. A pool's workers would wait for ever on a killed parent."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _call_inherited(task: Any) -> Any:
    return _inherited[-1](task)


def in_groups(items: Iterable[Task], size: int) -> Iterator[list[Task]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def map_in_order(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int, processes: bool
) -> Iterator[Result]:
    """Yield `work(task)` for each task, in order, from at most `workers` workers.

    If there are only a few tasks, they run in this process, which is quicker than starting a pool.
    """
    # A daemon, such as a worker of another pool, may have no children.
    processes = processes and not multiprocessing.current_process().daemon
    tasks, share = iter(tasks), _TASKS_PER_PROCESS if processes else 1
    if workers > 1:
        first = list(itertools.islice(tasks, workers * share))
        workers, tasks = len(first) // share, itertools.chain(first, tasks)
    if workers <= 1:
        yield from map(work, tasks)
        return
    pool: Executor = ThreadPoolExecutor(workers)
    if processes:
        # Unless this is set, the library prints a warning in every worker.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        # Forked workers inherit `work`, so a tokenizer is not pickled again for every task.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    pending: collections.deque[tuple[Task, Future[Result]]] = collections.deque()

    def next_result() -> Result:
        task, future = pending.popleft()
        try:
            return future.result()
        except RecursionError:
            # The task is nested too deeply to be sent to another process.
            return work(task)

    # Without this, the garbage collector would keep touching every imported object, and each forked worker would copy
    # them.
    gc.freeze()
    try:
        on_main_thread(lambda: pool.submit(int))  # A pool forks its workers when it is given its first task.
        for task in tasks:
            pending.append((task, pool.submit(_call_inherited if processes else work, task)))
            if len(pending) > 2 * workers:
                yield next_result()
        while pending:
            yield next_result()
    except BrokenExecutor:
        raise MindtrainError("A worker process died, perhaps for lack of memory. Try fewer workers.") from None
    finally:
        gc.unfreeze()
        pool.shutdown(cancel_futures=True)
