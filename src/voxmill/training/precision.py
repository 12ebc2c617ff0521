"""Mixed precision: the type that a network computes in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def autocast_dtype(name: str, device: torch.device) -> torch.dtype | None:
    """Return the type that a precision computes in, or `None` for float32.

    `auto` is bf16 only where the device has instructions for it: emulated, it is slower than float32.
    """
    if name == "auto":
        is_native = (
            torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
        )
        name = "bf16" if is_native else "fp32"
    return {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[name]


@contextmanager
def autocast(device: torch.device, precision: torch.dtype | None) -> Iterator[None]:
    """Compute in mixed precision within the context, unless `precision` is `None`."""
    guard = _ThinVolumesInFloat32() if precision and device.type == "cpu" else nullcontext()
    with torch.autocast(device.type, precision, enabled=precision is not None), guard:
        yield


class _ThinVolumesInFloat32(TorchFunctionMode):
    """A mode that convolves in float32 where a kernel is deeper than its input.

    With AVX-512 BF16, oneDNN gives wrong gradients there.
    """

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is torch.conv3d and len(args) > 1 and args[0].shape[-3] < args[1].shape[-3]:
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})
