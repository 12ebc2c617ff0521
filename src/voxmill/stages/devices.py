"""Which devices a job runs on. Jobs on one machine take turns at its GPUs."""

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
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
log = logging.getLogger(__name__)


@contextmanager
def claimed_devices(wanted: str, count: int, present: int | None = None) -> Iterator[list[str]]:
    """GPUs that no other job holds, after waiting for them if need be. One that is named by number may be shared."""
    present = torch.cuda.device_count() if present is None else present
    first = int(wanted.partition(":")[2] or 0)
    if wanted == "cpu" or (wanted == "auto" and not present):
        if wanted == "auto":
            log.info("torch sees no CUDA GPU, so this runs on the CPU.")
        yield ["cpu"] * count
        return
    if not present:
        raise UserError("training.device: torch sees no CUDA GPU here. Write `auto` or `cpu`, or run where one is.")
    if first + count > present:
        raise UserError(
            f"training.device: {wanted} with devices: {count} needs GPUs up to cuda:{first + count - 1}, "
            f"and torch sees only {present} here. Ask for fewer, or run where there are more."
        )

    named, told = ":" in wanted, False
    while True:
        with ExitStack() as held:
            taken: list[int] = []
            for index in range(first, first + count) if named else range(present):
                with suppress(LockBusy):
                    if len(taken) < count:
                        held.enter_context(locked(_lock_of(index), "This GPU is taken"))
                        taken.append(index)
            if named or len(taken) == count:
                yield [f"cuda:{index}" for index in (range(first, first + count) if named else taken)]
                return
        if not told:
            log.info("waiting for a free GPU. To share one, name it, as in `device: cuda:0`.")
            told = True
        time.sleep(SECONDS_BETWEEN_TRIES)


def use_device(name: str, threads: int | None) -> torch.device:
    torch.set_num_threads(threads or torch.get_num_threads())
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def prepare_for_training() -> None:
    """Each step asks for the same memory and the same convolutions as the last."""
    torch.backends.cudnn.benchmark = True
    # glibc would give a step's activations back to the system, and fault them in again, page by page.
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(M_MMAP_THRESHOLD, 2**25)
        tune(M_TRIM_THRESHOLD, 2**30)


def _lock_of(index: int) -> Path:
    """Slurm numbers each job's GPUs from 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = f"{os.environ.get('SLURM_JOB_ID', 'local')}-{visible[index].strip() if any(visible) else index}"
    return Path(tempfile.gettempdir(), f"voxmill-gpus-{os.getuid()}", re.sub(r"[^\w-]", "_", name))
