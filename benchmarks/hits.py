"""Learning from lists of hits. Each part takes about a quarter of an hour on one core, and 1 GB of disk in TMPDIR.

.venv/bin/python benchmarks/hits.py accuracy   # edge convolutions beside the binned CNN, at equal CPU time
.venv/bin/python benchmarks/hits.py memory     # the memory of training on 100,000 uneven events, and its resuming
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from jobs import ONE_THREAD, example, run_jobs

from voxmill.config.reading import deep_merge
from voxmill.session import Session

BEFORE_TRAINING = ("prepare", "targets", "configure", "sums", "centre")
AFTER_TRAINING = ("predict", "tune", "tabulate", "score")
COLUMNS = ("pos_x", "pos_y", "pos_z", "time", "dir_x", "dir_y", "dir_z", "tot")
EVENTS_AT_ONCE = 1000
SMALL_CACHE = {"memory_mib": 64, "shuffle_mib": 32}


def train(config):
    """Run an experiment up to its training, and return that job's CPU seconds and peak MiB."""
    *_, (_, _, cpu_seconds, mib) = run_jobs(config, *BEFORE_TRAINING, "train")
    return cpu_seconds, mib


def run_folder(config):
    (folder,) = Path("results", config["name"], "runs").iterdir()
    return folder


def report_scores(config, cpu_seconds):
    """Score a trained run, print its scores on the test events, and return its median angular error."""
    list(run_jobs(config, *AFTER_TRAINING))
    scores = json.loads((run_folder(config) / "metrics.json").read_text())["unseen"]
    shown = ("angular_error/direction", "coverage_68/direction", "interval_68/energy", "accuracy/topology")
    figures = ", ".join(f"{name} {scores[name]:.3f}" for name in shown)
    print(f"{config['name']}, {config['training']['iterations']} iterations in {cpu_seconds:.0f} s: {figures}")
    return scores["angular_error/direction"]


def accuracy():
    alike = {"training": {"threads": 1}, "task": {"heads": {"direction": {"uncertainty": True}}}}
    on_hits = deep_merge(example("hits"), alike)
    on_images = deep_merge(example("events"), alike)
    budget, _ = train(on_hits)
    error_on_hits = report_scores(on_hits, budget)

    spent, _ = train(on_images)
    error_on_images = report_scores(on_images, spent)
    if spent < budget:
        history = pd.read_csv(run_folder(on_images) / "history.csv")
        on_images["training"]["iterations"] += int((budget - spent) / history["step_time"].mean())
        spent += train(on_images)[0]
        error_on_images = report_scores(on_images, spent)
    print(f"The angular error on hits is {1 - error_on_hits / error_on_images:.0%} below that on images.")


def write_uneven_events(path, count, seed):
    """Write random hits in lists whose lengths are log-normal, and return those lengths."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(50), 1, count).astype(int)
    with h5py.File(path, "w") as file:
        hits = file.create_dataset("x", (lengths.sum(), len(COLUMNS)), np.float32, chunks=(4096, len(COLUMNS)))
        hits.attrs.update({f"hit_info_{number}": name for number, name in enumerate(COLUMNS)})
        first = 0
        for part in np.split(lengths, range(EVENTS_AT_ONCE, count, EVENTS_AT_ONCE)):
            hits[first : first + part.sum()] = rng.normal(size=(part.sum(), len(COLUMNS)))
            first += part.sum()
        file["x_indices"] = np.rec.fromarrays([lengths.cumsum() - lengths, lengths], names="index,n_items")
        file["y"] = np.rec.fromarrays([lengths + 1.0], names="energy")
    return lengths


def uneven_config(name, events, **training):
    return {
        "name": name,
        "datasets": {"all": {"files": f"{events}.h5"}, "held": {"split": "validation", "files": "256.h5"}},
        "task": {"kind": "events", "heads": {"energy": {"kind": "regression", "column": "energy", "log": True}}},
        "training": {"preset": "cpu", "threads": 1, "log_level": "error", **training},
    }


def train_with_a_kill(config):
    """Train until a checkpoint is some seconds old, kill the job, and let a new one finish."""
    list(run_jobs(config, *BEFORE_TRAINING))
    session = Session.begin([Path("config.yaml")], {})
    (job,) = (job for job in session.plan.jobs.values() if job.stage == "train")
    process = subprocess.Popen([sys.executable, "-m", "voxmill.job", session.plan_file, job.id])
    while process.poll() is None and not list(Path("results", config["name"]).glob("runs/*/checkpoints/500.pt")):
        time.sleep(1)
    time.sleep(3)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    return train(config)


def memory():
    for count in (256, 10_000, 100_000):
        lengths = write_uneven_events(f"{count}.h5", count, seed=count)
    padded_mib = len(lengths) * lengths.max() * len(COLUMNS) * 4 / 2**20
    print(
        f"{len(lengths):,} events have {lengths.min()} to {lengths.max():,} hits, and {lengths.mean():.0f} on average."
    )
    print(f"Padded to one length, they would take {padded_mib:,.0f} MiB.")
    for events, batch_size in [(10_000, 64), (100_000, 16), (100_000, 64), (100_000, 256)]:
        config = uneven_config(f"{events}-{batch_size}", events, batch_size=batch_size, iterations=100, **SMALL_CACHE)
        print(f"{events:,} events in batches of {batch_size}, with a cache of 64 MiB: {train(config)[1]:.0f} MiB")

    epoch = {"epochs": 1, "validate_every": 500, "augment": {"rotate": "z"}}
    whole, killed = (uneven_config(name, 100_000, **epoch, **SMALL_CACHE) for name in ("whole", "killed"))
    # The size of the cache does not change the order of the events.
    killed["training"]["memory_mib"] = 4096
    print(f"A whole epoch in batches of 64, with a cache of 64 MiB: {train(whole)[1]:.0f} MiB")
    print(f"Its second part, with the default cache: {train_with_a_kill(killed)[1]:.0f} MiB")
    ours, theirs = (torch.load(run_folder(config) / "checkpoints/1563.pt") for config in (whole, killed))
    torch.testing.assert_close(ours["model_state_dict"], theirs["model_state_dict"], rtol=0, atol=0)
    print("The run that was killed ends with the same weights, bit for bit.")


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    os.environ.update(ONE_THREAD)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        part()
