"""Try voxmill on this machine's GPU within ten minutes, and write what happened to one small file.

It runs the tests marked `gpu`, benchmarks/gpu.py, and the FIB-SEM neurons with the `gpu` preset, cut short. A part
whose packages are absent is passed over, and the file says so. `make gpu-check` calls this.
"""

import argparse
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
# It leaves time for a part that must be stopped.
TOTAL_SECONDS = 560
SECONDS_TO_STOP = 15
LINES_KEPT = 30
# What shows that all parts run, where there is no GPU.
TINY = ["--device=cpu", "--cores=2", "--side=8", "--width=2", "--depth=2", "--steps=1"]


class Part(NamedTuple):
    name: str
    needs: list[str]
    """The modules that it needs besides torch, numpy, scipy and numba."""
    seconds: int
    arguments: list[str]
    """The arguments of Python."""
    is_optional: bool = False


def parts(folder, on_gpu):
    benchmark = [str(ROOT / "benchmarks/gpu.py"), *([] if on_gpu else TINY)]
    marks = "gpu and not slow" if on_gpu else "not gpu and not slow"
    tests = ["-m", "pytest", "--noconftest", "-q", "-m", marks, str(ROOT / "tests/training/test_gpu.py")]
    workflow = ["-m", "snakemake", "--snakefile", str(ROOT / "Snakefile"), "--cores", "all", "--quiet", "all"]
    workflow += ["--configfile", str(write_example(folder, on_gpu))]
    return [
        Part("Tests", ["pytest"], 90, tests),
        Part("Training", [], 150, [*benchmark, "training"]),
        Part("Prediction", [], 60, [*benchmark, "prediction"]),
        Part("The example", ["snakemake", "mlflow", "zarr", "pydantic"], 240, workflow),
        *([Part("Compiling", ["triton"], 240, [*benchmark, "compiled"], is_optional=True)] if on_gpu else []),
    ]


def write_example(folder, on_gpu):
    """Write the FIB-SEM example with its data and task alone, so that the preset decides the rest."""
    data_and_task, _ = (ROOT / "config/examples/fibsem.yaml").read_text().split("\nmodel:")
    training = {"preset": "gpu", "device": "cuda", "iterations": 500}
    if not on_gpu:
        training |= {"device": "cpu", "iterations": 2, "budget_mib": 40, "precision": "fp32"}
    config = folder / "fibsem.yaml"
    config.write_text(f"{data_and_task}\ntraining: {json.dumps(training)}\n")
    return config


def run(part, folder, seconds):
    """Return how a part ended, and the last lines that it printed."""
    if absent := [name for name in part.needs if not importlib.util.find_spec(name)]:
        return f"not run, for want of {', '.join(absent)}", ""
    import_path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": import_path, "OPENBLAS_NUM_THREADS": "1"}
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, *part.arguments]
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output, process_group=0)
        try:
            outcome = "failed" if process.wait(max(seconds, 1)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            stop(process)
        output.seek(0)
        lines = [line[:200] for line in output.read().strip().splitlines()]
    return f"{outcome} after {time.monotonic() - started:.0f} s", "\n".join(lines[-LINES_KEPT:])


def stop(process):
    """End a part with the processes that it has started."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(SECONDS_TO_STOP)


def describe_machine(on_gpu):
    card = (
        "torch sees no GPU, so none was tested. The parts ran on the CPU at a tiny size, and the figures mean nothing"
    )
    if on_gpu:
        properties = torch.cuda.get_device_properties(0)
        card = f"{properties.name} with {properties.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    return f"{card}; {os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}."


def timing_of_example(folder):
    """Return the lines of the example's logs that say how fast it trained and predicted."""
    logs = sorted(folder.glob("results/*/logs/*/**/*.log"))
    return [line for log in logs for line in re.findall(r"\w+ing .*took .*", log.read_text())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default="gpu-check.md")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()

    deadline = time.monotonic() + TOTAL_SECONDS
    print(describe_machine(on_gpu), flush=True)
    sections = [f"# voxmill on a GPU\n\n{describe_machine(on_gpu)}"]
    has_failed = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in parts(folder, on_gpu):
            outcome, output = run(part, folder, min(part.seconds, deadline - time.monotonic()))
            if "snakemake" in part.needs:
                output = "\n".join([output, *timing_of_example(folder)]).strip()
            has_failed |= not (part.is_optional or outcome.startswith(("passed", "not run")))
            sections.append(f"## {part.name}: {outcome}" + (f"\n\n```text\n{output}\n```" if output else ""))
            print(sections[-1], flush=True)
            options.output.write_text("\n\n".join(sections) + "\n")
    print(f"\n{describe_machine(on_gpu)}\nAll this is in {options.output}.")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
