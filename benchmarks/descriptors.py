"""CPU time of local shape descriptors beside lsd-lite, on one thread and a crop of the fibsem neurons.

VOXMILL_DATA=... python benchmarks/descriptors.py
"""

import os
import time
from pathlib import Path

import h5py
import numpy as np
from lsd_lite import get_lsds
from threadpoolctl import threadpool_limits

from voxmill.targets import local_shape_descriptors

SIGMA, VOXEL_SIZE = (80, 80, 80), (10, 10, 10)


def fastest(function, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


with h5py.File(Path(os.environ["VOXMILL_DATA"], "fibsem/train-gt.lzf.h5")) as file:
    labels = file["stack"][:, :64, :64].astype(np.uint64)

with threadpool_limits(1):
    ours, found = fastest(lambda: local_shape_descriptors(labels, SIGMA, VOXEL_SIZE), repeats=5)
    theirs, expected = fastest(lambda: get_lsds(labels, sigma=SIGMA, voxel_size=VOXEL_SIZE), repeats=2)

print(f"voxmill {ours:.3f} s, lsd-lite {theirs:.2f} s: {theirs / ours:.0f} times as fast")
print(f"99.9% of values differ by under {np.quantile(np.abs(found - expected), 0.999):.0e}")
