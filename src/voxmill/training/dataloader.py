"""Loading batches in order, in this process or in worker processes.

torch's DataLoader reports a dead worker by raising from a signal handler, which may be in the middle of a step
or a checkpoint. Here each worker has a pipe of its own, so its death is an end of file, met only when fetching.
"""

import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import BinaryIO

from voxmill.errors import UserError
from voxmill.sampling.batch import Batch, BatchSource
from voxmill.training.distributed import SIGNALS


def load_batches(source: BatchSource, iterations: range, workers: int) -> Generator[Batch, None, None]:
    """Yield `source[iteration]` for each iteration. Closing the generator ends the workers."""
    if not workers:
        yield from (source[iteration] for iteration in iterations)
        return
    pipes: list[Connection] = []
    processes = []
    receiver = ThreadPoolExecutor(1)
    try:
        for number in range(workers):
            receiving, sending = multiprocessing.Pipe(duplex=False)
            pipes.append(receiving)
            process = multiprocessing.Process(
                target=_worker_loop, args=(source, iterations[number::workers], sending, pipes), daemon=True
            )
            process.start()
            processes.append(process)
            sending.close()
        streams = [open(pipe.fileno(), "rb", closefd=False) for pipe in pipes]  # noqa: SIM115
        # A large batch takes long to arrive, so a thread receives the next while this one is trained on.
        next_batch = receiver.submit(_receive, streams[0], processes[0])
        for count in range(1, len(iterations) + 1):
            batch = next_batch.result()
            next_batch = receiver.submit(_receive, streams[count % workers], processes[count % workers])
            yield batch
    finally:
        for process in processes:
            process.kill()
        receiver.shutdown()
        for process in processes:
            process.join()


def _receive(stream: BinaryIO, process: multiprocessing.Process) -> Batch:
    """Return a worker's next batch, or raise a `UserError` if the worker failed or died.

    Unlike a pipe's own `recv`, this reads arrays straight into their memory.
    """
    try:
        received = pickle.load(stream)
    except (EOFError, OSError, pickle.UnpicklingError):
        process.join()
        status = process.exitcode or 0
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"left with status {status}"
        hint = " If memory ran out, ask for more, or lower training.workers." if status == -signal.SIGKILL else ""
        raise UserError(f"a data worker (process {process.pid}) {cause}.{hint}") from None
    if isinstance(received, Batch):
        return received
    raise UserError(f"a data worker raised {received.strip().splitlines()[-1]}") from RuntimeError(received)


def _worker_loop(
    source: BatchSource, iterations: Sequence[int], pipe: Connection, inherited: Sequence[Connection]
) -> None:
    """Send the batch of each iteration through the pipe, or the traceback if making it fails."""
    # Signals reach whole groups of processes, and the trainer needs this one's batch to finish its step.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # With the trainer as the only reader, sending fails once it is gone.
    for end in inherited:
        end.close()
    with suppress(BrokenPipeError), open(pipe.fileno(), "wb", closefd=False) as stream:
        for iteration in iterations:
            try:
                message: Batch | str = source[iteration]
            except Exception:
                message = traceback.format_exc()
            pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
            stream.flush()
