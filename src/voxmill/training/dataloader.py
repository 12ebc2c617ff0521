"""Loading batches in order, in this process or in worker processes.

Each worker has one buffer in shared memory, which it fills with a batch's arrays while it makes the next. A pipe
carries the rest of the batch, and the word that the buffer is free again.

torch's DataLoader is not used, for two reasons. It takes new shared memory for every batch, whose page faults cost
the trainer and the worker several times what the copy does (`benchmarks/feeding.py`). And it reports a dead worker by
raising from a signal handler, which may be in the middle of a step or a checkpoint. Here a worker's death is the end
of its pipe, which is met only when fetching.
"""

import itertools
import multiprocessing
import pickle
import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from voxmill.errors import UserError
from voxmill.sampling.batch import Batch, BatchSource
from voxmill.training.distributed import SIGNALS

# Forked workers share the training data with the trainer. Python 3.14 no longer forks by default, and on macOS it is
# not safe to.
PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
# A buffer is this many times as large as the first batch. An array that does not fit goes through the pipe.
HEADROOM = 1.25
ALIGNMENT = 64


class _Message(NamedTuple):
    """A batch as it goes through the pipe."""

    pickled: bytes
    spans: list[slice]
    """Where in the buffer the arrays lie that the pickle leaves out."""


def load_batches(
    source: BatchSource,
    iterations: range,
    workers: int,
    allocate: Callable[[int], np.ndarray] = lambda size: np.empty(size, np.uint8),
) -> Generator[Batch, None, None]:
    """Yield `source[iteration]` for each iteration. Closing the generator ends the workers.

    `allocate` gives an array of that many bytes, for the batches of workers to be received into.
    """
    if not workers or len(iterations) < 2:
        yield from (source[iteration] for iteration in iterations)
        return
    first = source[iterations[0]]
    later = iterations[1:]
    size = int(HEADROOM * sum(array.nbytes + ALIGNMENT for array in first.arrays.values()))
    pool = _MemoryPool(size, allocate)
    started: list[_Worker] = []
    receiver = ThreadPoolExecutor(1)
    try:
        for number in range(min(workers, len(later))):
            started.append(_Worker(source, later[number::workers], size, started))
        batch = first
        del first
        for worker in itertools.islice(itertools.cycle(started), len(later)):
            # A thread copies the next batch out of the worker's buffer while this one is trained on.
            arriving = receiver.submit(worker.receive, pool.take())
            yield batch
            batch = arriving.result()
        yield batch
    finally:
        for worker in started:
            worker.process.kill()
        receiver.shutdown()
        for worker in started:
            worker.process.join()


class _MemoryPool:
    """Memory for batches of up to `size` bytes. It is used again once nothing refers to a batch's arrays."""

    def __init__(self, size: int, allocate: Callable[[int], np.ndarray]) -> None:
        self.size = size
        self.allocate = allocate
        self.free: list[np.ndarray] = []

    def take(self) -> memoryview:
        """Return memory that no batch is in."""
        memory = self.free.pop() if self.free else self.allocate(self.size)
        lent = memory.view()
        weakref.finalize(lent, self.free.append, memory)
        return lent.data


class _Worker:
    """A process that makes the batches of some iterations, as the trainer sees it."""

    def __init__(self, source: BatchSource, iterations: range, size: int, others: Sequence["_Worker"]) -> None:
        self.shared = PROCESSES.RawArray("B", size)
        self.pipe, workers_end = PROCESSES.Pipe()
        trainers_ends = [worker.pipe for worker in (*others, self)]
        arguments = (source, iterations, self.shared, workers_end, trainers_ends)
        self.process = PROCESSES.Process(target=_make_batches, args=arguments, daemon=True)
        self.process.start()
        workers_end.close()

    def receive(self, memory: memoryview) -> Batch:
        """Return the next batch with its arrays in that memory, or raise a `UserError` if the worker failed or died."""
        try:
            message: _Message | str = self.pipe.recv()
        except (EOFError, OSError):
            raise self._cause_of_death() from None
        if isinstance(message, str):
            raise UserError(f"a data worker raised {message.strip().splitlines()[-1]}") from RuntimeError(message)
        used = slice(max((span.stop for span in message.spans), default=0))
        np.frombuffer(memory, np.uint8)[used] = np.frombuffer(self.shared, np.uint8)[used]
        # If the worker has died since, fetching its next batch will tell.
        with suppress(OSError):
            self.pipe.send("The buffer is free.")
        return pickle.loads(message.pickled, buffers=[memory[span] for span in message.spans])

    def _cause_of_death(self) -> UserError:
        self.process.join()
        status = self.process.exitcode or 0
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"left with status {status}"
        hint = " If memory ran out, ask for more, or lower training.workers." if status == -signal.SIGKILL else ""
        return UserError(f"a data worker (process {self.process.pid}) {cause}.{hint}")


def _make_batches(
    source: BatchSource, iterations: range, shared: Any, pipe: Connection, trainers_ends: Sequence[Connection]
) -> None:
    """Hand the batch of each iteration to the trainer, or the traceback if making it fails. This is a worker's life."""
    # Signals reach whole groups of processes, and the trainer needs this one's batch to finish its step.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # With the trainer alone at the other end, the pipe fails once it is gone.
    for end in trainers_ends:
        end.close()
    with suppress(EOFError, ConnectionError):
        for iteration in iterations:
            try:
                batch: Batch | str = source[iteration]
            except Exception:
                batch = traceback.format_exc()
            if iteration != iterations[0]:
                pipe.recv()
            pipe.send(batch if isinstance(batch, str) else _write(batch, np.frombuffer(shared, np.uint8)))
        pipe.recv()


def _write(batch: Batch, buffer: np.ndarray) -> _Message:
    """Write those arrays of a batch into the buffer that fit, and return the rest of the batch."""
    spans: list[slice] = []

    def must_be_pickled(array: pickle.PickleBuffer) -> bool:
        values = np.frombuffer(array.raw(), np.uint8)
        end_of_last = spans[-1].stop if spans else 0
        start = end_of_last + -end_of_last % ALIGNMENT
        span = slice(start, start + len(values))
        if span.stop > len(buffer):
            return True
        buffer[span] = values
        spans.append(span)
        return False

    return _Message(pickle.dumps(batch, protocol=5, buffer_callback=must_be_pickled), spans)
