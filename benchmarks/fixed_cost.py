"""What a run costs besides its work: the CPU time of a tiny experiment, and the jobs for many small inputs.

    .venv/bin/python benchmarks/fixed_cost.py

The time is given as a multiple of one `import torch` on the same machine.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import h5py
import numpy as np
import yaml
from jobs import measure, run_workflow

from voxmill.project import SNAKEFILE

REPEATS = 3
TRAINING = {"iterations": 6, "patch": [16, 16], "validate_every": 2, "device": "cpu", "log_level": "error"}


def images(crops):
    datasets = {f"crop{seed}": {"phantom": {"shape": [45, 80], "seed": seed}} for seed in range(crops)}
    datasets["unseen"] = {"split": "test", "phantom": {"shape": [45, 80], "seed": crops}}
    return {"name": "tiny", "datasets": datasets, "task": {"kind": "affinities"}, "training": TRAINING}


def events(files):
    Path("events").mkdir()
    for seed in range(files):
        rng = np.random.default_rng(seed)
        with h5py.File(f"events/{seed}.h5", "w") as file:
            file["x"] = rng.random((20, 6, 6), np.float32)
            file["y"] = np.rec.fromarrays([rng.random(20)], names="energy")
    task = {"kind": "events", "heads": {"e": {"kind": "regression", "column": "energy"}}}
    return {"name": "tiny", "datasets": {"small": {"files": "events"}}, "task": task}


def count_jobs(config):
    """Return how many jobs a dry run of Snakemake lists, without the rule `all`."""
    Path("config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "snakemake", "--dry-run", "--snakefile", SNAKEFILE, "--configfile", "config.yaml"]
    listing = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    return int(re.search(r"^total +(\d+)", listing, re.MULTILINE)[1]) - 1


@contextlib.contextmanager
def in_an_empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


if __name__ == "__main__":
    imports = []
    experiments = []
    for _ in range(REPEATS):
        imports.append(measure("import torch").cpu_seconds)
        with in_an_empty_folder():
            experiments.append(run_workflow(images(crops=1), cores=2)[0].cpu_seconds)
    ratio = median(experiments) / median(imports)
    print(f"A tiny 2D experiment takes {median(experiments):.1f} s of CPU time, or {ratio:.1f} imports of torch.")
    for name, make, counts in (("training crops", images, (1, 20)), ("files of events", events, (10, 1000))):
        for count in counts:
            with in_an_empty_folder():
                print(f"{count} {name} make {count_jobs(make(count))} jobs.")
