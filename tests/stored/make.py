"""Stores a tiny project of each kind of data, as this voxmill leaves them. Call it for each release.

PYTHONPATH=tests .venv/bin/python tests/stored/make.py NAME

Archives that are there stay as they are: test_releases.py and tracking/test_models.py open them all.
"""

import shutil
import sqlite3
import sys
import tempfile
import zipfile
from contextlib import chdir, closing
from pathlib import Path
from unittest import mock

import detectors
import mlflow
from projects import Project
from stores import parent_run, tracking, uri_of

from voxmill.cli import main
from voxmill.pipeline.blockwise import Phases

# Pictures are large, and are drawn again. Plans, logs and remembered hashes name the machine's paths.
LEFT_OUT = ("*.png", "*.html", "*.log", "*.lock", "lock", "plans/*", "locks/*", "identities.json")
MODEL_FOLDER = ("model/*", "model/*/*")
ON_HITS = {
    "datasets": {"known": {"where": "energy > 2"}},
    "task": {
        "weight": "1 + share",
        "heads": {"particle": {"class_weights": "balanced"}, "heading": {"uncertainty": True}},
    },
    "model": {"depth": 1},
    "training": {"augment": {"rotate": "z"}},
}
INTERRUPTED = (".unfinished-predict-unseen-*", ".unfinished-segment-cells_validation-*")


def keeping_drafts(folder):
    """Copy the drafts of two stages there just before they are delivered, as a job that is killed then leaves them."""
    release = Phases.release

    def copy_and_release(phases):
        if any(map(phases.folder.match, INTERRUPTED)):
            shutil.copytree(phases.folder, folder / phases.folder.name)
        release(phases)

    return mock.patch.object(Phases, "release", copy_and_release)


def track_a_sweep(folder):
    """Train and sync two runs that learn nothing, and register the sweep's model."""
    project = Project.create(folder).change(model={"width": 2}, sweep={"grid": {"training.optimizer.lr": [1e-8, 1e-9]}})
    project.run_stages()
    with chdir(folder):
        main(["sync", project.config.name])
        with tracking(uri_of(project)):
            mlflow.register_model(f"runs:/{parent_run(mlflow.MlflowClient()).info.run_id}/model", "cells")
    with closing(sqlite3.connect(project.results / "mlflow.db", isolation_level=None)) as database:
        # MLflow's own empty experiment names the working directory.
        database.execute("UPDATE experiments SET artifact_location = 'mlruns/0' WHERE experiment_id = 0")
        database.execute("VACUUM")


def store(folder, path, left_out=LEFT_OUT):
    with zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file() and not any(map(file.match, left_out)):
                assert bytes(folder.parent) not in file.read_bytes(), file
                archive.write(file, file.relative_to(folder))


if __name__ == "__main__":
    name = f"{sys.argv[1]}.zip"
    with tempfile.TemporaryDirectory() as scratch:
        projects = Path(scratch, "projects")
        drafts = Path(scratch, "drafts")
        with keeping_drafts(drafts):
            Project.create(projects / "images").change(model={"width": 2}).run_stages()
        detectors.create(projects / "events").run_stages()
        detectors.with_hits(detectors.create(projects / "hits")).change(**ON_HITS).run_stages()
        for unused in detectors.SHAPES:
            shutil.rmtree(projects / "hits" / unused)
        store(projects, Path(__file__).with_name(name), LEFT_OUT + MODEL_FOLDER)
        store(drafts, Path(__file__).with_name("interrupted") / name)
        track_a_sweep(Path(scratch, "tracked"))
        store(Path(scratch, "tracked"), Path(__file__).with_name("mlflow") / name)
