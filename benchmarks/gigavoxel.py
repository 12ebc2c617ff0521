"""A finished model on a generated Zarr of 10⁹ voxels, through a real Slurm on this machine, with a mask and without.

The mask is a ball that holds a tenth of the volume, at an eighth of its resolution. The CPU time is that of all
processes, with Snakemake's and Slurm's. It needs root, Slurm's programs, 8 GB in FOLDER, and half an hour on two cores.

.venv/bin/python benchmarks/gigavoxel.py FOLDER [--side 1000] [--only masked]
"""

import argparse
import contextlib
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import sizes
import yaml
import zarr
from jobs import measure_command, run_workflow

from voxmill.pipeline.cleanup import size_of
from voxmill.project import ROOT, SNAKEFILE

COARSENESS = 8


def prepare(side):
    """Train a small model, and generate the volume and its mask."""
    config = sizes.config("agglomeration", cells={"phantom": {"shape": [64] * 3}})
    run_workflow(config)
    sizes.generate("volume", (side,) * 3)
    coarse = side // COARSENESS
    distances = np.linalg.norm(np.indices((coarse,) * 3) - (coarse - 1) / 2, axis=0)
    zarr.create_array("mask.zarr", data=distances <= np.quantile(distances, 0.1))
    # This cluster keeps no accounts.
    Path("profile").mkdir()
    profile = re.sub(r"  slurm_account: .*\n", "", (ROOT / "profiles/slurm/config.yaml").read_text())
    Path("profile/config.yaml").write_text(profile)


def on_slurm(name, side):
    dataset = {"raw": "volume-raw.zarr", "voxel_size": [1] * 3}
    if name == "masked":
        dataset["mask"] = {"path": "mask.zarr", "voxel_size": [COARSENESS] * 3}
    config = {"name": name, "model": {"from": "results/sizes/model"}, "datasets": {"volume": dataset}}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config | {"training": {"device": "cpu", "threads": 1}}))
    snakemake = [sys.executable, "-m", "snakemake", "--snakefile", SNAKEFILE, "--configfile", f"{name}.yaml"]
    snakemake += ["--profile", "profile", "--slurm-no-account", "--slurm-status-command", "squeue", "--jobs", "2"]
    snakemake += ["--slurm-init-seconds-before-status-checks", "2", "--seconds-between-status-checks", "2"]
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as home:
        spent = measure_command("sh", ROOT / "tests/workflow/slurm.sh", home, *snakemake)
    (results,) = Path("results", name).glob("runs/*/predictions")
    jobs = len(list(Path("results", name, "logs").rglob("*.log")))
    stored = {part: size_of(results / "volume.zarr" / part) / side**3 for part in ("prediction", "segmentation")}
    objects = (results / "volume.counts.csv").read_text().splitlines()[1].partition(",")[0]
    print(
        f"{name}: {spent.cpu_seconds:.0f} s of CPU time in {jobs} jobs, of at most {spent.mib:.0f} MiB; "
        f"{objects} objects; {stored['prediction']:.2f} bytes a voxel for the prediction, "
        f"and {stored['segmentation']:.2f} for the ids",
        flush=True,
    )
    return spent.cpu_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=int, default=1000)
    parser.add_argument("--only", choices=("masked", "whole"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    with contextlib.chdir(arguments.folder):
        if not Path("profile").exists():
            prepare(arguments.side)
        seconds = [on_slurm(name, arguments.side) for name in ("masked", "whole") if arguments.only in (None, name)]
    if not arguments.only:
        print(f"With the mask, it takes {seconds[0] / seconds[1]:.1%} of the CPU time.")
