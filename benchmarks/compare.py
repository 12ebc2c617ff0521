"""voxmill beside a plain torch script and DaCapo. It rewrites three tables of the manual's benchmarks.

VOXMILL_DATA=… make benchmark

Each trial is a process on one thread, and keeps its figures in results/benchmark/. So a second call does only
those that are missing: remove that folder to measure afresh.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import overheads
import tables
from jobs import ONE_THREAD, example, measure_command, run_workflow
from skimage.metrics import variation_of_information

from voxmill.config.reading import deep_merge
from voxmill.cpu_tuning import tune_for_cpu
from voxmill.files import read_json, write_json
from voxmill.project import ROOT

HERE, FIGURES = Path(__file__).resolve().parent, ROOT / "results/benchmark"
SEEDS, DATA = range(3), ("fibsem", "nuclei", "vnc", "embryos", "hippocampus", "cells-over-time", "events")
# DaCapo's scheduler listens on every address, so it gets a network of its own.
APART = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PEERS = {
    "plain": [sys.executable, HERE / "peers/plain.py"],
    "dacapo": [*APART, ROOT / ".peers/bin/python", HERE / "peers/with_dacapo.py"],
}


def of_voxmill(name, seed=0, *changes):
    config = deep_merge(example(name, *changes), {"training": {"seed": seed}})
    return _scored(config, tables.SCORES[name][0])


def of_minimal(name):
    tuned = example(name)
    task = {key: value for key, value in tuned["task"].items() if key in ("kind", "classes")}
    return _scored({"name": name, "datasets": tuned["datasets"], "task": task}, tables.SCORES[name][0])


def _scored(config, score):
    """From the files to the report, with Snakemake and MLflow."""
    spent, (row,) = run_workflow(deep_merge(config, {"training": {"device": "cpu"}}))
    scores = read_json(Path("results", config["name"], "runs", row["run"], "metrics.json"))["unseen"]
    return {"score": scores[score], **spent._asdict(), "scores": scores}


def of_peer(name, seed):
    folder = Path(os.environ["VOXMILL_DATA"], "fibsem")
    spent = measure_command(*PEERS[name], folder, seed, "found.npy")
    with h5py.File(folder / "test-gt.lzf.h5") as truth:
        voi = variation_of_information(truth["stack"][:], np.load("found.npy"), ignore_labels=[0]).sum()
    return {"score": float(voi), **spent._asdict()}


TRIALS = {
    **{f"fibsem-{seed}": partial(of_voxmill, "fibsem", seed) for seed in SEEDS},
    **{name: partial(of_voxmill, name) for name in tables.SCORES if name != "fibsem"},
    **{f"{name}-minimal-config": partial(of_minimal, name) for name in tables.MINIMAL},
    **{f"{name}-{seed}": partial(of_peer, name, seed) for name in PEERS for seed in SEEDS},
    **{f"brief-{seed}": partial(of_voxmill, "fibsem", seed, "brief") for seed in SEEDS},
}
# These go by the clock, so they get the machine to themselves.
ALONE = {
    "step": partial(overheads.step, "fibsem", workers=None),
    "step-drawing": partial(overheads.step, "fibsem", workers=0),
    "step-worker": partial(overheads.step, "fibsem", workers=1),
    "prediction": partial(overheads.prediction, "fibsem"),
    "prediction-brief": partial(overheads.prediction, "fibsem", "brief"),
}


def launch(name):
    if not (FIGURES / f"{name}.json").exists():
        with (FIGURES / f"{name}.log").open("w") as log:
            variables = os.environ | ONE_THREAD
            done = subprocess.run([sys.executable, __file__, name], env=variables, stdout=log, stderr=log)
        if done.returncode:
            sys.exit(f"{name} failed: see {log.name}.")
    print(f"{name} is done", flush=True)
    return name, read_json(FIGURES / f"{name}.json")


def check_needs():
    if not all(Path(os.environ.get("VOXMILL_DATA", ""), name).is_dir() for name in DATA):
        sys.exit(f"VOXMILL_DATA must name a folder with {', '.join(DATA)}: see config/README.md.")
    if not (shutil.which("unshare") and shutil.which("ip")):
        sys.exit("DaCapo is run with `unshare` and `ip`. Install util-linux and iproute2.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", nargs="?", choices=TRIALS | ALONE, help="do only this one, in this process")
    parser.add_argument("--cores", type=int, default=2, help="trials side by side")
    options = parser.parse_args()
    check_needs()
    # The trials inherit this, so that torch alone gets what a job does.
    tune_for_cpu()
    os.environ["VOXMILL_DATA"] = str(Path(os.environ["VOXMILL_DATA"]).resolve())
    FIGURES.mkdir(parents=True, exist_ok=True)
    if options.trial:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write_json(FIGURES / f"{options.trial}.json", (TRIALS | ALONE)[options.trial]())
    else:
        with ThreadPoolExecutor(options.cores) as pool:
            found = dict(pool.map(launch, TRIALS))
        tables.rewrite(ROOT / "docs/reference/benchmarks.md", found | dict(map(launch, ALONE)))
