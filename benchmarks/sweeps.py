"""Large sweeps: the CPU time of a dry run of 500 runs, and the size of a report of 100. It takes ten minutes.

.venv/bin/python benchmarks/sweeps.py [--dry]
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import yaml
from jobs import WORKFLOW, measure

from voxmill.job import run_job
from voxmill.project import DEFAULT_CONFIG, ROOT, SNAKEFILE
from voxmill.session import Session

RATES = {"training.optimizer.lr": {"min": 1e-4, "max": 1e-1, "log": True}}


def write_config(samples, **changes):
    config = yaml.safe_load((ROOT / DEFAULT_CONFIG).read_text())
    sweep = {"ranges": RATES, "samples": samples, "seeds": 2, "grid": {"model.width": [4, 8]}}
    Path("config.yaml").write_text(yaml.safe_dump(config | {"sweep": sweep} | changes))


def dry_run():
    write_config(125)
    spent = measure(WORKFLOW, "--dry-run", "--cores", 2, "--snakefile", SNAKEFILE, "--configfile", "config.yaml")
    print(f"A dry run of 500 runs takes {spent.cpu_seconds:.1f} s of CPU time.", file=sys.stderr)


def report():
    """The runs are real, but short, in 2D and in one process."""
    datasets = {
        "tissue": {"phantom": {"shape": [128, 256]}},
        "unseen": {"split": "test", "phantom": {"shape": [128, 128], "seed": 1}},
    }
    task = {"kind": "affinities", "decoder": {"short_bias": 0.5, "long_bias": 0.55, "min_size": 10}}
    training = {"iterations": 20, "patch": [64, 64], "device": "cpu", "log_level": "error"}
    write_config(25, datasets=datasets, task=task, training=training)
    session = Session.begin([Path("config.yaml")], {})
    for job in (job for job in session.plan.jobs.values() if not job.on_request):
        run_job(session.plan_file, job.id)
    print(f"A report of 100 runs has {session.plan.paths.report.stat().st_size / 1e6:.1f} MB.", file=sys.stderr)


if __name__ == "__main__":
    for part in [dry_run] if "--dry" in sys.argv else [dry_run, report]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            part()
