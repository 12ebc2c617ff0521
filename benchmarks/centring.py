"""Zero-centring beside only reading the same compressed events. It needs 2 GB of disk in TMPDIR, and some minutes.

.venv/bin/python benchmarks/centring.py [--gigabytes 4] [--dtype uint8]
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import h5py
import numpy as np
from jobs import measure, run_jobs

SHAPE, CHUNK, SHARES = (11, 13, 18, 60), 32, (0.1, 0.2, 0.3, 0.4)
READ = """
import sys, h5py
with h5py.File(sys.argv[1]) as file:
    images = file["x"]
    for first in range(0, len(images), images.chunks[0]):
        images[first : first + images.chunks[0]]
"""


def write(path, rows, dtype, rng):
    """Sparse counts of photons, as OrcaSong stores them. Returns their sum."""
    total = np.zeros(SHAPE)
    with h5py.File(path, "w") as file:
        images = file.create_dataset("x", (rows, *SHAPE), dtype, chunks=(CHUNK, *SHAPE), compression=1)
        file["y"] = np.rec.fromarrays([rng.random(rows)], names="energy")
        for first in range(0, rows, CHUNK):
            chunk = np.zeros((min(CHUNK, rows - first), *SHAPE), dtype)
            chunk.flat[rng.integers(chunk.size, size=chunk.size // 50)] = rng.integers(1, 5, chunk.size // 50)
            images[first : first + CHUNK] = chunk
            total += chunk.sum(axis=0, dtype=np.float64)
    return total


def main(gigabytes, dtype):
    rng, event_bytes = np.random.default_rng(0), np.prod(SHAPE) * np.dtype(dtype).itemsize
    rows = {f"{share}.h5": round(share * gigabytes * 1e9 / event_bytes) for share in SHARES}
    expected = sum(write(name, count, dtype, rng) for name, count in rows.items()) / sum(rows.values())
    write("held.h5", 2 * CHUNK, dtype, rng)
    datasets = {"all": {"files": list(rows)}, "held": {"split": "validation", "files": "held.h5"}}
    task = {"kind": "events", "heads": {"energy": {"kind": "regression", "column": "energy"}}}
    before = sum(measure(READ, name).seconds for name in rows)
    _, times, _, peaks = zip(*run_jobs({"name": "centring", "datasets": datasets, "task": task}, "sums", "centre"))
    seconds, peak, reading = sum(times), max(peaks), (before + sum(measure(READ, name).seconds for name in rows)) / 2
    error = np.abs(np.load(next(Path("results").glob("data/mean-*.npz")))["x"] - np.moveaxis(expected, -1, 0)).max()
    stored = sum(Path(name).stat().st_size for name in rows) / 1e9
    print(f"{sum(rows.values()):,} events of {dtype}: {gigabytes:g} GB, compressed to {stored:.2f} GB")
    print(f"reading {reading:.1f} s, zero-centring {seconds:.1f} s: {seconds / reading:.2f} times as long")
    print(f"at most {peak:.0f} MiB a job; the mean is within {error:.1e} of NumPy's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4, help="before compression")
    parser.add_argument("--dtype", default="uint8")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(arguments.gigabytes, arguments.dtype)
