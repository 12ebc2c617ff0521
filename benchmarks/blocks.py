"""What segmenting in blocks does to the test score of `fibsem` with basic.yaml. It trains that, in ./results.

VOXMILL_DATA=… .venv/bin/python benchmarks/blocks.py
"""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml
import zarr

from voxmill.project import ROOT, SNAKEFILE
from voxmill.volumes.tiling import count_blocks

SHAPE, BLOCKS = (50, 100, 200), ([25, 50, 100], [32, 32, 64])


def segment(decoder, block, minutes=5):
    """The score, and the ids."""
    changes = {"task": {"decoder": decoder}, "prediction": {"segment_block": block}, "jobs": {"minutes": minutes}}
    Path("blocks.yaml").write_text(yaml.safe_dump(changes))
    configs = ROOT / "config/examples/fibsem.yaml", ROOT / "benchmarks/basic.yaml", "blocks.yaml"
    command = [sys.executable, "-m", "snakemake", "--cores", "2", "--snakefile", SNAKEFILE, "--configfile", *configs]
    subprocess.run(command, check=True, capture_output=True)
    (row,) = csv.DictReader(Path("results/fibsem/leaderboard.csv").read_text().splitlines())
    ids = zarr.open_array(f"results/fibsem/runs/{row['run']}/predictions/unseen.zarr/segmentation/0")[...]
    return float(row["unseen/voi"]), ids


if __name__ == "__main__":
    for decoder in ("agglomeration", "mutex"):
        _, by_one_job = segment(decoder, BLOCKS[0])
        for block in (None, BLOCKS[1]):
            print(f"{decoder}, blocks: {count_blocks(SHAPE, block or SHAPE)}, voi {segment(decoder, block)[0]:.3f}")
        voi, by_many = segment(decoder, BLOCKS[0], minutes=0)
        same = np.array_equal(by_many, by_one_job)
        print(f"{decoder}, blocks: {count_blocks(SHAPE, BLOCKS[0])}, voi {voi:.3f}; a job each gives the same: {same}")
