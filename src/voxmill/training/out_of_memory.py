"""The message for a training that runs out of GPU memory, with the settings that will fit."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from voxmill.errors import UserError
from voxmill.gpus import is_out_of_memory
from voxmill.pipeline.context import JobContext
from voxmill.training.precision import autocast_dtype


@contextmanager
def explaining_out_of_memory(
    context: JobContext, device: torch.device, has_stepped: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Turn a lack of GPU memory into a `UserError` that says what to write.

    `has_stepped` tells whether this process has completed a step, in which case the settings may not be at fault.
    """
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(_explain(context, device, has_stepped())) from error


def available_mib(device: torch.device) -> float:
    """Return the memory of a GPU that is free or that torch holds for this process, or infinity if that is unknown."""
    if device.type == "cuda":
        # On a card that is full, even asking can fail.
        with suppress(RuntimeError):
            free, _ = torch.cuda.mem_get_info(device)
            return (free + torch.cuda.memory_reserved(device)) / 2**20
    return math.inf


def _explain(context: JobContext, device: torch.device, has_stepped: bool) -> str:
    available = available_mib(device)
    precision = autocast_dtype(context.settings.training.precision, device) or torch.float32
    smaller = context.suggest_smaller_step(available, precision.itemsize)
    sentences = [f"{device} ran out of memory."]
    if math.isfinite(available):
        sentences.append(f"It has {available:,.0f} MiB for this job, beside what other programs hold.")
    if has_stepped:
        sentences.append(
            "Earlier steps fitted. If another program has taken memory since, the same command carries on."
        )
    if smaller:
        settings = ", ".join(f"{name}: {json.dumps(value)}" for name, value in smaller.items())
        sentences.append(f"For a new run with smaller steps, write `training: {{{settings}}}`.")
    else:
        sentences.append("No smaller step is expected to fit. Choose a smaller model, or a GPU with more free memory.")
    return " ".join(sentences)
