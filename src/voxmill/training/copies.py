"""Copies to and from a device. They are asynchronous: the host does not wait for a GPU, nor its work for a copy."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor


def to_device(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Return the arrays as tensors on a device. They are copies, since a model or loss may work in place.

    Ids of type uint64 keep their bits as int64, which torch can work with.
    """
    tensors = {
        name: torch.from_numpy(array.view(np.int64) if array.dtype == np.uint64 else array)
        for name, array in arrays.items()
    }
    if device.type != "cuda":
        return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
    computing = torch.cuda.current_stream(device)
    copying = _copying_stream(device)
    with torch.cuda.stream(copying):
        tensors = {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in tensors.items()}
    computing.wait_stream(copying)
    for tensor in tensors.values():
        tensor.record_stream(computing)
    return tensors


def host_memory(size: int, device: torch.device) -> np.ndarray:
    """Return an array of that many bytes, which is pinned for a GPU, so that `to_device` need not copy it first."""
    memory = torch.empty(size, dtype=torch.uint8)
    return (memory.pin_memory() if device.type == "cuda" else memory).numpy()


class AsyncHostCopy:
    """A tensor on its way to the host. Only `wait` blocks, and only for the work that was queued before."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
        self.event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Return the copy, once it has arrived."""
        if self.event:
            self.event.synchronize()
        return self.copy


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
