"""CPU time of targets and samples beside their peers, on one thread. It takes a quarter of an hour.

make peers
VOXMILL_DATA=... .venv/bin/python benchmarks/speed.py [descriptors] [distances] [samples]
"""

import argparse
import itertools
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from jobs import ONE_THREAD
from threadpoolctl import threadpool_limits

from voxmill.images.config import Augment
from voxmill.sampling.item import Item
from voxmill.sampling.normalisation import Normalisation
from voxmill.sampling.patches import Example, Patches
from voxmill.sampling.random_location import Anchors, RandomPatches, count_cells
from voxmill.targets import local_shape_descriptors, signed_distance
from voxmill.tasks.affinities import Affinities
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

SIGMA, SECONDS = 80, 4


def fibsem():
    folder = Path(os.environ["VOXMILL_DATA"], "fibsem")
    with h5py.File(folder / "train-image.h5") as raw, h5py.File(folder / "train-gt.lzf.h5") as labels:
        arrays = {"raw": raw["stack"][:].astype(np.uint8), "labels": labels["stack"][:].astype(np.uint64)}
    return arrays | {"voxel_size": (10, 10, 10), "input": (32, 32, 32), "output": (32, 32, 32)}


def fibres():
    """Thick sections through 60 straight fibres in all directions, which cross the whole volume and fill it."""
    shape, size, rng = (24, 224, 224), (40, 4, 4), np.random.default_rng(0)
    places = np.moveaxis(np.indices(shape), 0, -1) * size
    nearest, labels = np.full(shape, np.inf), np.zeros(shape, np.uint64)
    for number in range(1, 61):
        point, direction = rng.random(3) * shape * size, rng.standard_normal(3)
        distance = np.linalg.norm(np.cross(places - point, direction / np.linalg.norm(direction)), axis=-1)
        labels[distance < nearest], nearest = number, np.minimum(distance, nearest)
    raw = rng.integers(0, 256, shape, np.uint8)
    return {"raw": raw, "labels": labels, "voxel_size": size, "input": (24, 148, 148), "output": (12, 56, 56)}


def seconds(call):
    calls, start = 0, time.process_time()
    while time.process_time() - start < SECONDS:
        call()
        calls += 1
    return (time.process_time() - start) / calls


def compare(title, ours, peer, volume, *work):
    """Ours is timed before and after the peer, since a shared machine changes its speed. Returns both results."""
    result = ours()  # this call compiles
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "volume.npz"), Path(folder, "result.npy")]
        np.savez(files[0], sigma=SIGMA, **volume)
        command = [peer, Path(__file__).parent / "peers/drive.py", *files, *map(str, work)]
        before = seconds(ours)
        theirs = float(subprocess.check_output(command, env=os.environ | ONE_THREAD).split()[-1])
        own = (before + seconds(ours)) / 2
        print(f"{title}: voxmill {1000 * own:.1f} ms, peer {1000 * theirs:,.0f} ms, {theirs / own:.0f} times as fast")
        return result, np.load(files[1])


def described_directly(labels, voxel_size, voxel):
    """In float64, from the definition."""
    sigmas = SIGMA / np.array(voxel_size)
    radii = (3 * sigmas + 0.5).astype(int)
    corner = np.maximum(voxel - radii, 0)
    d = np.argwhere(labels[*map(slice, corner, voxel + radii + 1)] == labels[*voxel]) + corner - voxel
    totals = [np.exp(-0.5 * (np.arange(-r, r + 1) / sigma) ** 2).sum() for r, sigma in zip(radii, sigmas)]
    weights = np.exp(-0.5 * ((d / sigmas) ** 2).sum(axis=1)) / np.prod(totals)
    mean, covariance = np.average(d, 0, weights), np.cov(d.T, aweights=weights, bias=True)
    v = np.maximum(covariance.diagonal(), 1e-5)
    correlations = [0.5 + 0.5 * covariance[a, b] / np.sqrt(v[a] * v[b]) for a, b in itertools.combinations(range(3), 2)]
    return np.clip([*(0.5 + 0.5 * mean / sigmas), *(v / sigmas**2), *correlations, weights.sum()], 0, 1)


def descriptors(volume, peer):
    labels, size = volume["labels"], volume["voxel_size"]
    ours = partial(local_shape_descriptors, labels, SIGMA, size)
    found, _ = compare("descriptors, lsd-lite", ours, peer, volume, "descriptors", 1)
    compare("descriptors, lsd-lite at half resolution", ours, peer, volume, "descriptors", 2)
    voxels = np.random.default_rng(0).permutation(np.argwhere(labels != 0))[:3000]
    error = max(np.abs(found[:, *voxel] - described_directly(labels, size, voxel)).max() for voxel in voxels)
    print(f"  at {len(voxels)} random voxels, the largest difference from float64 is {error:.1e}")


def distances(volume, peer):
    labels = volume["labels"]
    ids, sizes = np.unique(labels[labels != 0], return_counts=True)
    for name, inside in {"every third object": labels % 3 == 1, "one object": labels == ids[sizes.argmax()]}.items():
        ours = partial(signed_distance, inside, volume["voxel_size"])
        found, theirs = compare(f"distance to {name}, DaCapo", ours, peer, volume | {"inside": inside}, "distances")
        print(f"  the largest relative difference is {np.abs(found / theirs - 1).max():.1e}")


def samples(volume, peer):
    geometry = Geometry("zyx", volume["voxel_size"], (0, 0, 0))
    task = Affinities(kind="affinities", offsets=np.eye(3, dtype=int).tolist(), lsds={"sigma": SIGMA}, shrink=1)
    item = Item.of(Volume.of(volume["labels"], geometry))
    stored = task.targets(item, item.labels.box)
    item = replace(item, targets={name: Volume.of(values, geometry) for name, values in stored.items()})
    example = Example("", Volume.of(volume["raw"], geometry), item, (0, 0, 0)).map(Volume.in_memory)
    margin = tuple((outer - inner) // 2 for outer, inner in zip(volume["input"], volume["output"]))
    patches = Patches([example], volume["output"], margin, Normalisation.of(volume["raw"], 3), task, task.count(stored))
    anchors = Anchors([count_cells(item, item.labels.box, task.members)], [1], task.members)

    for elastic, name in enumerate(["precomputed samples", "elastic samples"]):
        as_the_peer = {"mirror": True, "swap": True, "intensity_scale": 0.1, "intensity_shift": 0.1}
        settings = Augment(
            **as_the_peer, intensity_per_section=True, elastic=bool(elastic), rotate=90 * elastic, warp_share=1
        )
        source = RandomPatches(patches, anchors, settings.on(geometry, task.swappable(geometry)), range(1), seed=0)
        ours = partial(next, map(source.__getitem__, itertools.count()))
        compare(f"{name}, gunpowder", ours, peer, volume, "samples", elastic, 1)
        compare(f"{name}, gunpowder with descriptors at half resolution", ours, peer, volume, "samples", elastic, 2)


if __name__ == "__main__":
    work = {measure.__name__: measure for measure in (descriptors, distances, samples)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=list(work))
    parser.add_argument("--peers", default=".peers/bin/python", help="the Python that has the peers")
    arguments = parser.parse_args()
    with threadpool_limits(1):
        for make in (fibsem, fibres):
            print(f"\n{make.__name__}")
            volume = make()
            for name in arguments.work:
                work[name](volume, arguments.peers)
