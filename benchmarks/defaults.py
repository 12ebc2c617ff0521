"""Configs with only datasets and a task's kind, beside the tuned examples, on one core. It takes an hour.

VOXMILL_DATA=… .venv/bin/python benchmarks/defaults.py [fibsem] [nuclei] [mitochondria]
"""

import argparse
import contextlib
import tempfile

from jobs import example, run_workflow

SCORES = {"fibsem": "voi", "nuclei": "ap50", "mitochondria": "dice"}


def configs(name):
    tuned = example(name)
    task = {key: value for key, value in tuned["task"].items() if key in ("kind", "classes")}
    return {"minimal": {"name": name, "datasets": tuned["datasets"], "task": task}, "tuned": tuned}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", default=list(SCORES))
    parser.add_argument("--only", choices=("minimal", "tuned"))
    arguments = parser.parse_args()
    for name in arguments.examples:
        for kind in [arguments.only] if arguments.only else ("minimal", "tuned"):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                spent, (row,) = run_workflow(configs(name)[kind])
            scores = (f"{key} {float(value):.3f}" for key, value in row.items() if key.endswith(f"/{SCORES[name]}"))
            print(f"= {name}, {kind}: {', '.join(scores)}; {spent.cpu_seconds / 60:.1f} minutes of CPU", flush=True)
