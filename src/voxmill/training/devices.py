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

from voxmill import gpus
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
def claimed_devices(wanted: str, count: int) -> Iterator[list[str]]:
    """Claim GPUs that torch can run on and no other job holds, waiting if need be. Yield their names, or the CPU's.

    A GPU that is named by its number may be shared.
    """
    candidates, problem = _find_candidates(wanted, count)
    while len(candidates) >= count:
        with _locked_gpus(candidates, count, may_share=":" in wanted) as taken:
            # A GPU is tried only once it is claimed, since trying takes some of its memory.
            probe = _try_gpus(taken)
            if all(index in probe.usable for index in taken):
                try:
                    yield [f"cuda:{index}" for index in taken]
                finally:
                    # The process may go on to other work, and must leave the memory to whoever takes the GPU next.
                    torch.cuda.empty_cache()
                return
        candidates = [index for index in candidates if index in probe.usable or index not in taken]
        problem = probe.problem
    if wanted != "cpu":
        _allow_cpu(wanted, problem, has_some_gpus=bool(candidates))
    yield ["cpu"] * count


def unclaimed_device(wanted: str = "auto") -> torch.device:
    """Return the first wanted GPU that torch can run on, or else the CPU, for a model that may stay loaded for long."""
    candidates, problem = _find_candidates(wanted, 1)
    for index in candidates:
        problem = gpus.find_gpu_problem(index)
        if not problem:
            return torch.device("cuda", index)
    if wanted.startswith("cuda"):
        raise UserError(
            f'{problem}. Give "auto" or "cpu", or run where there is a GPU that torch can use.', key="device"
        )
    if wanted != "cpu":
        _log_fallback(problem)
    return torch.device("cpu")


def _find_candidates(wanted: str, count: int) -> tuple[list[int], str]:
    """Return the indices of the GPUs that a job may take, and the reason if there are none."""
    if wanted == "cpu":
        return [], ""
    present, problem = gpus.count_gpus()
    if not present:
        return [], problem
    first = int(wanted.partition(":")[2] or 0)
    if first + count > present:
        raise UserError(
            f"{wanted} with devices: {count} needs GPUs up to cuda:{first + count - 1}, "
            f"and torch sees only {present} here. Ask for fewer, or run where there are more.",
            key="training.device",
        )
    return list(range(first, first + count) if ":" in wanted else range(present)), ""


@contextmanager
def _locked_gpus(candidates: list[int], count: int, may_share: bool) -> Iterator[list[int]]:
    """Lock that many of the candidates, and yield their indices. With `may_share`, none is waited for."""
    told = False
    while True:
        with ExitStack() as held:
            taken: list[int] = []
            for index in candidates:
                with suppress(LockBusy):
                    if len(taken) < count:
                        held.enter_context(locked(_lock_of(index), "This GPU is taken"))
                        taken.append(index)
            if may_share or len(taken) == count:
                yield candidates if may_share else taken
                return
        if not told:
            log.info("waiting for a free GPU. To share one, name it, as in `device: cuda:0`.")
            told = True
        time.sleep(SECONDS_BETWEEN_TRIES)


def _try_gpus(indices: list[int]) -> gpus.GpuProbe:
    if len(indices) > 1:
        # This process only starts one for each GPU, and should hold memory on none.
        return gpus.probe_in_subprocess(indices)
    return gpus.probe(indices)


def _allow_cpu(wanted: str, problem: str, has_some_gpus: bool) -> None:
    """Say why a job runs on the CPU, or raise a `UserError` if it must not."""
    if has_some_gpus:
        raise UserError(f"{problem}, and the other GPUs are too few. Ask for fewer.", key="training.devices")
    if _holds_cluster_gpu():
        raise UserError(
            f"the cluster gave this job a GPU, but {problem}. Install a torch that suits the GPU and its driver; "
            "with conda, write `environment: cuda`. To do without a GPU, write `cpu` here.",
            key="training.device",
        )
    if wanted != "auto":
        raise UserError(
            f"{problem}. Write `auto` or `cpu`, or run where there is a GPU with a driver and a torch that suit it.",
            key="training.device",
        )
    _log_fallback(problem)


def _holds_cluster_gpu() -> bool:
    """Tell whether Slurm or LSF has set a GPU aside for this process."""
    by_slurm = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS")
    by_lsf = os.environ.get("LSB_JOBID") and os.environ.get("CUDA_VISIBLE_DEVICES")
    return bool(by_slurm or by_lsf)


def _log_fallback(problem: str) -> None:
    level = logging.WARNING if gpus.has_signs_of_gpu() else logging.INFO
    log.log(level, "%s, so this runs on the CPU.", problem)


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
    name = f"{os.environ.get('SLURM_JOB_ID', 'local')}-{_name_gpu(index)}"
    return Path(tempfile.gettempdir(), f"voxmill-gpus-{os.getuid()}", re.sub(r"[^\w-]", "_", name))


def _name_gpu(index: int) -> str:
    """Return a GPU's UUID, which is the same however `CUDA_VISIBLE_DEVICES` names it; failing that, its name there."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = visible[index].strip() if any(visible) else str(index)
    # The slices of a divided card may all report that card's UUID.
    if not name.startswith("MIG-"):
        with suppress(Exception):
            return f"GPU-{torch.cuda.get_device_properties(index).uuid}"
    return name


@contextmanager
def prediction_device(wanted: str, threads: int | None) -> Iterator[torch.device]:
    """Claim one device, as `training.device` names it, and use it with that many threads."""
    with claimed_devices(wanted, 1) as (device,):
        yield use_device(device, threads)
