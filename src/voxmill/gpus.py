"""Whether torch can run on this machine's GPUs, and why not if it cannot.

A card that is counted may still be of no use: the driver can be too old for torch, or the card itself.
Planning imports this module, so torch is imported only within its functions. As a script, it prints a `GpuProbe`.
"""

import json
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# The Snakefile changes `sys.executable` after it has imported this module.
PYTHON = sys.executable
DRIVER_FILE = Path("/dev/nvidiactl")
# Importing torch from a network file system can take a minute or two.
SECONDS_FOR_PROBE = 300
NO_CONVOLUTION = ("unable to find an engine to execute this computation", "Unable to find a valid cuDNN algorithm")
# cuDNN, cuBLAS and the driver allocate memory of their own, and torch reports their failures as a plain RuntimeError.
# cuDNN also finds no way to convolve if there is no room for a workspace.
ALLOCATION_FAILURES = (
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "CUDA error: out of memory",
    *NO_CONVOLUTION,
)


class GpuProbe(NamedTuple):
    """The outcome of trying this machine's GPUs."""

    usable: list[int]
    """The indices of the GPUs that torch can run on."""
    problem: str
    """Why it cannot run on the first of the others, or on any at all. It is empty if all are usable."""


def has_signs_of_gpu() -> bool:
    """Tell, without torch, whether this machine has NVIDIA's driver and does not hide all its GPUs."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return DRIVER_FILE.exists() or bool(shutil.which("nvidia-smi"))


def count_gpus() -> tuple[int, str]:
    """Return the number of GPUs that CUDA can start on, and the reason if there are none."""
    import torch

    # torch gives the cause, such as an old driver, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda.device_count(), ""
    if not has_signs_of_gpu():
        return 0, "torch sees no CUDA GPU"
    if not torch.backends.cuda.is_built():
        return 0, f"torch {torch.__version__} was built without CUDA"
    cause = f" ({_first_line(caught[0].message)})" if caught else ""
    return 0, f"torch {torch.__version__} cannot start CUDA with this machine's driver{cause}"


def find_gpu_problem(index: int) -> str:
    """Run a small convolution on a GPU. Return why that fails, or empty text if it works or the GPU is merely full."""
    import torch

    try:
        image = torch.ones(1, 1, 4, 4, device=torch.device("cuda", index))
        torch.nn.functional.conv2d(image, image).sum().item()
    except RuntimeError as error:
        # This needs no workspace, so if cuDNN finds no way to convolve, it does not know the card.
        if not is_out_of_memory(error) or any(words in str(error) for words in NO_CONVOLUTION):
            return f"torch {torch.__version__} cannot run on cuda:{index} ({_first_line(error)})"
    return ""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Tell whether an error, or one of its causes, says that a GPU's memory ran out."""
    import torch

    while error:
        if isinstance(error, torch.OutOfMemoryError):
            return True
        if isinstance(error, RuntimeError) and any(words in str(error) for words in ALLOCATION_FAILURES):
            return True
        error = error.__cause__
    return False


def probe(indices: Sequence[int] = ()) -> GpuProbe:
    """Try those GPUs, or all if none is given."""
    count, problem = count_gpus()
    problems = {index: find_gpu_problem(index) for index in indices or range(count)}
    usable = [index for index in problems if not problems[index]]
    return GpuProbe(usable, next(filter(None, problems.values()), problem))


def probe_in_subprocess(indices: Sequence[int] = ()) -> GpuProbe:
    """Do that in another process, so that this one neither imports torch nor holds memory on a GPU."""
    command = [PYTHON, "-P", __file__, *map(str, indices)]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_FOR_PROBE, check=True)
    except subprocess.TimeoutExpired:
        return GpuProbe([], f"torch did not get to run on a GPU within {SECONDS_FOR_PROBE} seconds")
    except subprocess.CalledProcessError as error:
        last_lines = error.stderr.strip().splitlines() or [f"exit status {error.returncode}"]
        return GpuProbe([], f"torch failed while it tried the GPUs ({last_lines[-1]})")
    return GpuProbe(*json.loads(process.stdout.splitlines()[-1]))


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0].partition(" (Triggered internally")[0].rstrip(".")


if __name__ == "__main__":
    print(json.dumps(probe([int(index) for index in sys.argv[1:]])))
