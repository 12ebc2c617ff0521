"""The devices that a job runs on. Jobs on one machine take turns at its GPUs."""

import ctypes
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from voxmill.errors import UserError
from voxmill.files import LockBusy, locked

SECONDS_BETWEEN_TRIES = 1
# The numbers of two parameters of glibc's `mallopt`.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
log = logging.getLogger(__name__)
# In prediction, one block is read, one is on the GPU, and one is written.
BLOCKS_IN_FLIGHT = 3


@contextmanager
def claimed_devices(wanted: str, count: int, present: int | None = None) -> Iterator[list[str]]:
    """Claim GPUs that no other job holds, waiting if need be, and yield their names, or else the CPU's.

    A GPU that is named by its number may be shared.
    """
    present = torch.cuda.device_count() if present is None else present
    first = int(wanted.partition(":")[2] or 0)
    if wanted == "cpu" or (wanted == "auto" and not present):
        if wanted == "auto":
            log.info("torch sees no CUDA GPU, so this runs on the CPU.")
        yield ["cpu"] * count
        return
    if not present:
        raise UserError(
            "torch sees no CUDA GPU here. Write `auto` or `cpu`, or run where one is.", key="training.device"
        )
    if first + count > present:
        raise UserError(
            f"{wanted} with devices: {count} needs GPUs up to cuda:{first + count - 1}, "
            f"and torch sees only {present} here. Ask for fewer, or run where there are more.",
            key="training.device",
        )

    named = ":" in wanted
    candidates = range(first, first + count) if named else range(present)
    told = False
    while True:
        with ExitStack() as held:
            taken: list[int] = []
            for index in candidates:
                with suppress(LockBusy):
                    if len(taken) < count:
                        held.enter_context(locked(_lock_of(index), "This GPU is taken"))
                        taken.append(index)
            if named or len(taken) == count:
                # The process may go on to other work, and must leave the memory to whoever takes the GPU next.
                held.callback(torch.cuda.empty_cache)
                yield [f"cuda:{index}" for index in (candidates if named else taken)]
                return
        if not told:
            log.info("waiting for a free GPU. To share one, name it, as in `device: cuda:0`.")
            told = True
        time.sleep(SECONDS_BETWEEN_TRIES)


def use_device(name: str, threads: int | None) -> torch.device:
    """Make a device the current one, set the number of CPU threads if it is given, and return the device."""
    torch.set_num_threads(threads or torch.get_num_threads())
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def prepare_for_training() -> None:
    """Tune cuDNN and the allocator for steps that each need the same memory and convolutions as the last."""
    torch.backends.cudnn.benchmark = True
    # glibc would give a step's activations back to the system, and fault them in again, page by page.
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(M_MMAP_THRESHOLD, 2**25)
        tune(M_TRIM_THRESHOLD, 2**30)


def _lock_of(index: int) -> Path:
    """Return the lock file of a GPU. Its name has the Slurm job in it, since Slurm numbers each job's GPUs from 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = f"{os.environ.get('SLURM_JOB_ID', 'local')}-{visible[index].strip() if any(visible) else index}"
    return Path(tempfile.gettempdir(), f"voxmill-gpus-{os.getuid()}", re.sub(r"[^\w-]", "_", name))


@contextmanager
def prediction_device(wanted: str, threads: int | None) -> Iterator[torch.device]:
    """Claim one device, as `training.device` names it, and use it with that many threads."""
    with claimed_devices(wanted, 1) as (device,):
        yield use_device(device, threads)
