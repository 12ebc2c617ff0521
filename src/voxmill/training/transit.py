"""To a device and back, without the host waiting for a GPU or the GPU's work for a copy."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

# In prediction, one is read, one is on the GPU, and one is written.
BLOCKS_IN_FLIGHT = 3


def to_device(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Copies, since a model or loss may work in place. Ids keep their bits as int64, which torch can work with."""
    tensors = {name: torch.from_numpy(a.view(np.int64) if a.dtype == np.uint64 else a) for name, a in arrays.items()}
    if device.type != "cuda":
        return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        tensors = {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in tensors.items()}
    computing.wait_stream(copying)
    for tensor in tensors.values():
        tensor.record_stream(computing)
    return tensors


class AsyncHostCopy:
    """A tensor on its way to the host. Only `arrived` waits, and only for the work that was asked for before."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
        self.event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self.event:
            self.event.synchronize()
        return self.copy


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
