"""Training on two cores that other programs keep busy, and what voxmill's remedy costs on idle ones.

    .venv/bin/python benchmarks/busy_cpu.py [--iterations N] [--repeats N]

Each figure is from a real train job with the default network for volumes. It needs Linux and an otherwise idle machine.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import yaml

from voxmill.session import Session

CORES = 2
# The first steps allocate memory and choose their convolutions.
WARM_UP = 3
# This is libgomp's own default. voxmill leaves any such setting of the user's as it is.
SPINNING = {"GOMP_SPINCOUNT": "300000"}


def plan_training(iterations):
    """Do the jobs before training, and return the session and its train job."""
    training = {"preset": "cpu", "device": "cpu", "iterations": WARM_UP + iterations, "log_level": "error"}
    datasets = {"tissue": {"phantom": {"shape": [48, 80, 120]}}}
    config = {"name": "busy", "datasets": datasets, "task": {"kind": "affinities"}, "training": training}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    session = Session.begin([Path("config.yaml")], {})
    jobs = [job for job in session.plan.jobs.values() if not job.on_request]
    train = next(job for job in jobs if job.stage == "train")
    for job in jobs[: jobs.index(train)]:
        run_job(session, job, threads=1, variables={})
    return session, train


def run_job(session, job, threads, variables):
    command = [sys.executable, "-m", "voxmill.job", session.plan_file, job.id, str(threads)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)} | variables
    subprocess.run(command, env=environment, check=True, capture_output=True)


@contextlib.contextmanager
def busy_processes(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def iterations_a_second(session, job, busy, threads, variables):
    folder = session.plan.paths.run(job.run)
    shutil.rmtree(folder.path, ignore_errors=True)
    with busy_processes(busy):
        run_job(session, job, threads, variables)
    steps = folder.history()[WARM_UP:]
    return len(steps) / (steps["fetch_time"] + steps["step_time"]).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    cases = {
        "busy, one thread": (CORES, 1, {}),
        "busy, two threads": (CORES, CORES, {}),
        "busy, two threads that spin": (CORES, CORES, SPINNING),
        "idle, two threads": (0, CORES, {}),
        "idle, two threads that spin": (0, CORES, SPINNING),
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        session, job = plan_training(arguments.iterations)
        # The cases take turns, so that a disturbance does not fall on one alone.
        rounds = [
            {name: iterations_a_second(session, job, *case) for name, case in cases.items()}
            for _ in range(arguments.repeats)
        ]
    rates = {name: median(measured[name] for measured in rounds) for name in cases}
    for name, rate in rates.items():
        print(f"{name}: {rate:.2f} iterations a second")
    ratio = rates["busy, two threads"] / rates["busy, one thread"]
    spinning_ratio = rates["busy, two threads that spin"] / rates["busy, one thread"]
    idle_ratio = rates["idle, two threads"] / rates["idle, two threads that spin"]
    print(f"\nBeside two busy processes, two threads have {ratio:.2f}× the speed of one. The target is 0.8× or more.")
    print(f"With OpenMP's own spinning, they have {spinning_ratio:.2f}×.")
    print(f"On idle cores, two threads have {idle_ratio:.2f}× the speed that they have with that spinning.")


if __name__ == "__main__":
    main()
