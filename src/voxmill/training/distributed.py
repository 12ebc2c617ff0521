"""The processes that train one run together, and how they agree to stop at a signal."""

import signal
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from types import FrameType
from typing import Any, Self, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from voxmill.errors import Interrupted, UserError
from voxmill.training.callback import Callback, Step

T = TypeVar("T")

# The others wait this long while rank 0 validates or writes. A rank that dies is noticed at once, and not by this.
TIMEOUT = timedelta(hours=2)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class ProcessGroup:
    """The collective operations of training. This class stands for a single process, where they do nothing."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Return each rank's value, to every rank."""
        return [value]

    def barrier(self) -> None:
        """Wait for the other ranks. This fails if one is gone, where NCCL would wait on."""
        self.gather(None)

    def broadcast(self, value: T) -> T:
        """Return rank 0's value, to every rank."""
        return self.gather(value)[0]

    def wrap_ddp(self, module: nn.Module) -> nn.Module:
        """Return the module with gradients that are the mean over all ranks."""
        return module

    def no_sync(self, wrapped: nn.Module) -> AbstractContextManager:
        """Return a context within which the gradients of a wrapped module only add up, and are not exchanged."""
        return nullcontext()

    def part_of(self, batch_size: int) -> range:
        """Return the positions of this rank's samples in a batch."""
        return range(batch_size * self.rank // self.size, batch_size * (self.rank + 1) // self.size)


class DistributedGroup(ProcessGroup):
    """Several processes, which meet in a file.

    Gradients travel by NCCL between GPUs. All else travels by gloo, which fails when a rank is gone.
    """

    def __init__(self, rendezvous_file: str, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = distributed.FileStore(rendezvous_file, size)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        self.gloo_group = distributed.new_group(backend="gloo", timeout=TIMEOUT)

    def gather(self, value: T) -> list[T]:
        """Return each rank's value, to every rank."""
        values: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(values, value, self.gloo_group)
        except RuntimeError as error:
            raise UserError("another of the run's processes has ended. The run's train.log says why.") from error
        return values

    def wrap_ddp(self, module: nn.Module) -> nn.Module:
        """Return the module with gradients that are the mean over all ranks."""
        return DistributedDataParallel(module, find_unused_parameters=True)

    def no_sync(self, wrapped: nn.Module) -> AbstractContextManager:
        """Return a context within which the gradients of a wrapped module only add up, and are not exchanged."""
        assert isinstance(wrapped, DistributedDataParallel)
        return wrapped.no_sync()


class SignalHandler(Callback):
    """Ends a run between two steps, and never within one. While it is entered, a signal is only noted.

    As the last callback on every rank, it lets all of them end at the same step.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.received = 0

    def __enter__(self) -> Self:
        # `nohup` asks that SIGHUP be ignored.
        heeded = [number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
        self.earlier_handlers = {number: signal.signal(number, self._note) for number in heeded}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self.earlier_handlers.items():
            signal.signal(number, handler)

    def needs_weights(self, step: Step) -> bool:
        """Tell whether a signal has come, after which the weights must be saved."""
        return bool(self.received)

    def on_step_end(self, step: Step) -> None:
        """Make the step the last on all ranks if it is on any, and raise `Interrupted` if any has had a signal."""
        lasts, received = zip(*self.group.gather((step.last, self.received)))
        step.last = any(lasts)
        if any(received) and not (step.last or step.next_step_queued):
            raise Interrupted(max(received))

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait for the step.
            signal.signal(number, signal.SIG_DFL)
