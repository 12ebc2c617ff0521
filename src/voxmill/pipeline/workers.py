"""Spreading independent pieces of work over the cores of one machine."""

import contextvars
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from voxmill.errors import UserError

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")
_work: Callable[[Any], Any]
"""In a forked worker, the function that it calls."""


def spread(
    work: Callable[[Task], Outcome], tasks: Sequence[Task], workers: int, forked: bool
) -> Generator[Outcome, None, None]:
    """Yield the outcome of each task as it is done, by so many forked processes or else threads.

    Forked workers inherit all that `work` needs. They end at once with the generator, or with this process.
    """
    if workers < 2:
        yield from map(work, tasks)
        return
    others = set(multiprocessing.active_children())
    pool: Executor
    if forked:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    else:
        pool = ThreadPoolExecutor(workers)
    try:
        if forked:
            futures = (pool.submit(_call_work, task) for task in tasks)
        else:
            futures = (pool.submit(contextvars.copy_context().run, work, task) for task in tasks)
        for future in as_completed(futures):
            yield future.result()
    except BrokenExecutor:
        raise UserError(
            "A worker was killed, perhaps for lack of memory. The same command carries on. With OMP_NUM_THREADS=1 in "
            "front of it, that takes one image at a time."
        ) from None
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    # Ctrl-C reaches all processes, and the parent decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _call_work(task: Any) -> Any:
    return _work(task)
