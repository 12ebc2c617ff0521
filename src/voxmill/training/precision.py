"""Mixed precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def mixed(device: torch.device, precision: torch.dtype | None) -> Iterator[None]:
    guard = _ThinVolumesInFloat32() if precision and device.type == "cpu" else nullcontext()
    with torch.autocast(device.type, precision, enabled=precision is not None), guard:
        yield


class _ThinVolumesInFloat32(TorchFunctionMode):
    """With AVX-512 BF16, oneDNN gives wrong gradients for a kernel that is deeper than its input."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is torch.conv3d and len(args) > 1 and args[0].shape[-3] < args[1].shape[-3]:
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})
