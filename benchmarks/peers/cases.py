"""What a specialist's script is given by specialists.py, and what it leaves there: all in the working directory."""

import json
import sys
from pathlib import Path

import numpy as np

SECONDS = float(sys.argv[1])
"""The CPU time that it may train for."""
_SPLITS = json.loads(Path("data/splits.json").read_text())
TESTED = _SPLITS["tested"]
VOXEL_SIZES = _SPLITS["voxel_sizes"]


def read(split, part):
    return [np.load(file) for file in sorted(Path("data", split, part).glob("*.npy"))]


def finish(segment, steps, seconds):
    """Segment all tested images with a function of an image and its voxel size, and record what training took."""
    for split in TESTED:
        Path("found", split).mkdir(parents=True)
        for number, image in enumerate(read(split, "images")):
            np.save(f"found/{split}/{number:03}.npy", segment(image, VOXEL_SIZES[split]))
    Path("spent.json").write_text(json.dumps({"steps": steps, "cpu_seconds": seconds}))
