"""An experiment, or each of its jobs, in a process that is measured with its start-up."""

import csv
import os
import subprocess
import sys
import time
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import yaml

from voxmill.config.reading import deep_merge
from voxmill.project import ROOT, SNAKEFILE
from voxmill.session import Session

WORKFLOW = "import runpy; runpy.run_module('snakemake', run_name='__main__')"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Spent(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float


def measure(code, *arguments):
    return measure_command(sys.executable, "-c", code, *arguments)


def measure_command(*arguments):
    """CPU time counts the processes that it starts, too."""
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, arguments))).pid, 0)
    assert status == 0, arguments
    return Spent(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def run_jobs(config, *stages):
    """Yields each pending job of those stages, with what it spent."""
    Path("config.yaml").write_text(yaml.safe_dump(config))
    session = Session.begin([Path("config.yaml")], {})
    for job in session.plan.jobs.values():
        if job.stage in stages and job.id not in session.done:
            yield job, *measure_command(sys.executable, "-m", "voxmill.job", session.plan_file, job.id)


def run_workflow(config, cores=1):
    """Returns what Snakemake and its jobs spent, and the leaderboard's rows."""
    Path("config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    spent = measure(WORKFLOW, "--cores", cores, "--snakefile", SNAKEFILE, "--configfile", "config.yaml", "-q", "all")
    return spent, list(csv.DictReader(Path("results", config["name"], "leaderboard.csv").read_text().splitlines()))


def example(name, *changes):
    """With those of this folder's configs merged onto it."""
    files = [ROOT / f"config/examples/{name}.yaml", *(ROOT / f"benchmarks/{own}.yaml" for own in changes)]
    return reduce(deep_merge, (yaml.safe_load(file.read_text()) for file in files))
