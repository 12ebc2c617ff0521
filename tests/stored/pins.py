"""Pins what each example config plans, derives and learns, so that a refactoring can show that it changed none of it.

    PYTHONPATH=tests .venv/bin/python tests/stored/pins.py [NAME ...] > pins.json

Call it before and after, and compare. The weights depend on the processor, so `pins.json` here is without them.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from functools import reduce
from pathlib import Path

import torch
import yaml
from projects import Project, with_what_it_builds_on

from voxmill.config.reading import deep_merge
from voxmill.project import DEFAULT_CONFIG, ROOT

EXAMPLES = {file.stem: file for file in [ROOT / DEFAULT_CONFIG, *sorted(ROOT.glob("config/examples/*.yaml"))]}
SHORT_RUN = {"training": {"iterations": 3, "device": "cpu", "threads": 1}}


def pin(name, folder):
    """Train an example for a few iterations, and return its jobs' keys, its derived settings and its weights' hash."""
    shutil.copytree(ROOT / "config", folder / "config", dirs_exist_ok=True)
    layers = [yaml.safe_load(file.read_text()) for file in with_what_it_builds_on(EXAMPLES[name])]
    config = reduce(deep_merge, [*layers, SHORT_RUN])
    config["training"].pop("epochs", None)
    project = Project(folder)
    if earlier := config["training"].get("init_from"):
        pin(earlier, folder)
        # A run's id is random, and so would be a key that names its weights by that.
        (model,) = folder.glob(f"results/{earlier}/runs/*/model.pt")
        torch.save(torch.load(model)["model_state_dict"], folder / "pretrained.pt")
        config["training"]["init_from"] = "pretrained.pt"
    project.config.write_text(yaml.safe_dump(config, sort_keys=False))
    with chdir(folder):
        plan = project.plan()
        project.run_stages(until="train")
    runs = {run: folder / plan.paths.runs / run for run in plan.runs}
    return {
        "jobs": sorted(f"{job.stage}/{job.name}" for job in plan.jobs.values() if not job.shard),
        "derived": {run: derived_settings(place) for run, place in runs.items()},
        "weights": {run: hash_weights(place) for run, place in runs.items()},
    }


def derived_settings(run):
    derived = json.loads((run / "run.json").read_text())["derived"]
    return {key: setting["value"] for key, setting in derived.items()}


def hash_weights(run):
    weights = torch.load(run / "model.pt")["model_state_dict"]
    return hashlib.sha256(b"".join(name.encode() + weights[name].numpy().tobytes() for name in weights)).hexdigest()


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["VOXMILL_DATA"] = str(Path(os.environ.get("VOXMILL_DATA", "")).resolve())
    pins = {}
    for example in sys.argv[1:] or EXAMPLES:
        with tempfile.TemporaryDirectory() as scratch:
            pins[example] = pin(example, Path(scratch))
    print(json.dumps(pins, indent=1))
