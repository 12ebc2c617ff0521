"""Time and memory of each stage, on generated volumes of 10⁷ to 10⁹ voxels. It takes an hour, and 10 GB in TMPDIR.

.venv/bin/python benchmarks/sizes.py [7] [8] [9]
"""

import argparse
import contextlib
import json
import math
import tempfile
from collections import defaultdict
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import zarr
from jobs import run_jobs

from voxmill.images.phantom import tissue
from voxmill.volumes.box import Box

SHAPES, TILE = {7: (160, 250, 250), 8: (400, 500, 500), 9: (1000, 1000, 1000)}, (100, 100, 100)
DECODERS = {"mutex": {"short_bias": 0.5, "long_bias": 0.55}, "agglomeration": {"prominence": 0.001, "merge": 0.3}}
PREPARING = ("prepare", "statistics", "configure", "targets")


def generate(name, shape):
    """One tile of tissue within a membrane, repeated with ids and noise of its own."""
    tile, rng = tissue(TILE, seed=9), np.random.default_rng(0)
    for axis in range(3):
        np.moveaxis(tile[0], axis, 0)[[0, 1, -1]] //= np.array([3, 2, 2], "u1")[:, None, None]
        np.moveaxis(tile[1], axis, 0)[0] = 0
    raw, labels = (
        zarr.create_array(f"{name}-{role}.zarr", shape=shape, dtype=dtype, chunks=TILE)
        for role, dtype in (("raw", "u1"), ("labels", "u4"))
    )
    for number, box in enumerate(Box.of(shape).blocks(TILE)):
        grey, ids = (own[Box.of(box.shape).index] for own in tile)
        raw[box.index] = grey ^ rng.integers(4, size=box.shape, dtype="u1")
        labels[box.index] = (ids + 1000 * number) * (ids != 0)


def config(decoder, **datasets):
    small = {"split": "validation", "phantom": {"shape": [48] * 3, "seed": 1}}
    task = {"kind": "affinities", "decoder": {"kind": decoder, "min_size": 100, **DECODERS[decoder]}}
    training = {"preset": "cpu", "iterations": 400, "patch": [24] * 3, "log_level": "error"}
    training["optimizer"] = {"kind": "AdamW", "lr": 0.01}
    model, datasets = {"width": 4, "depth": 2}, {"small": small, **datasets}
    return {"name": "sizes", "datasets": datasets, "task": task, "model": model, "training": training}


def stages(power, decoders):
    """For each, what its jobs on the large volume spent."""
    name, found = f"large{power}", defaultdict(list)
    # A process that is started counts what its parent holds at first.
    with Pool(1) as pool:
        pool.apply(generate, (name, SHAPES[power]))
    large = {role: f"{name}-{role}.zarr" for role in ("raw", "labels")}
    for job, *spent in run_jobs(config("mutex", **{name: large}), *PREPARING):
        found[job.stage] += [spent] * (job.dataset == name)
    datasets = {"cells": {"phantom": {"shape": [64] * 3}}, name: large | {"split": "test"}}
    for decoder in decoders if power < 9 else ():
        for job, *spent in run_jobs(
            config(decoder, **datasets), *PREPARING, "train", "predict", "tune", "segment", "score"
        ):
            if job.dataset == name or job.stage == "score":
                found[job.stage + f" ({decoder})" * (job.stage in ("segment", "score"))].append(spent)
        (scores,) = (json.loads(file.read_text()) for file in Path().glob("results/sizes/runs/*/metrics.json"))
        print(f"10^{power}, {decoder}: voi {scores[name]['voi']:.2f}")
    return {stage: np.array(spent) for stage, spent in found.items() if spent}


def stored(power):
    for array in sorted(file.parent for file in Path("results").rglob("0/zarr.json")):
        if tuple(zarr.open_array(array).shape[-3:]) == SHAPES[power]:
            sizes = [file.stat().st_size for file in array.parent.rglob("*") if file.is_file()]
            print(f"  {array.parent.name}: {sum(sizes) / 10**power:.3g} bytes a voxel, in {len(sizes)} files")


def main(powers, decoders):
    before = {}
    for power in powers:
        found = stages(power, decoders)
        for stage, spent in found.items():
            seconds, voxels = spent[:, 1].sum(), math.prod(SHAPES[power])
            growth = f", {seconds / before[stage][:, 1].sum():.1f} times as long" if stage in before else ""
            print(
                f"10^{power}, {stage}: {seconds:.1f} s of CPU time{growth}; "
                f"{spent[:, 0].sum():.0f} s in {len(spent)} jobs; "
                f"{voxels / seconds / 1e6:.2f} million voxels a second; at most {spent[:, 2].max():.0f} MiB",
                flush=True,
            )
        stored(power)
        before = found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("powers", type=int, nargs="*", default=list(SHAPES))
    parser.add_argument("--decoders", nargs="+", choices=DECODERS, default=list(DECODERS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(arguments.powers, arguments.decoders)
