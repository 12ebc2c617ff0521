"""The processes that train one run together."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from voxmill.errors import UserError

T = TypeVar("T")
# The others wait while rank 0 validates or writes. A rank that dies is noticed at once, not by this.
PATIENCE = timedelta(hours=2)


class ProcessGroup:
    """A team of one."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        """Each rank's value, for every rank."""
        return [value]

    def barrier(self) -> None:
        """Wait for the others. This fails if one is gone, where NCCL would wait on."""
        self.gather(None)

    def broadcast(self, value: T) -> T:
        """Rank 0's value, for every rank."""
        return self.gather(value)[0]

    def share(self, module: nn.Module) -> nn.Module:
        """The module, with gradients that are the mean over the team."""
        return module

    def no_sync(self, shared: nn.Module) -> AbstractContextManager:
        """Within this, gradients only add up."""
        return nullcontext()

    def part_of(self, batch_size: int) -> range:
        return range(batch_size * self.rank // self.size, batch_size * (self.rank + 1) // self.size)


class DistributedGroup(ProcessGroup):
    """Gradients travel by NCCL between GPUs. All else travels by gloo, which fails when a rank is gone."""

    def __init__(self, meeting: str, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size = rank, size
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = distributed.FileStore(meeting, size)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
        self.talk = distributed.new_group(backend="gloo", timeout=PATIENCE)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(values, value, self.talk)
        except RuntimeError as error:
            raise UserError("another of the run's processes has ended. The run's train.log says why.") from error
        return values

    def share(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(module, find_unused_parameters=True)

    def no_sync(self, shared: nn.Module) -> AbstractContextManager:
        assert isinstance(shared, DistributedDataParallel)
        return shared.no_sync()
