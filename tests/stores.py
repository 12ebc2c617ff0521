"""A project's default MLflow store, as a user reaches it."""

import os
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path

import mlflow
import torch
from mlflow import MlflowClient

from voxmill.cli import main
from voxmill.tracking.store import SWEEP, TRAININGS


def uri_of(project):
    return f"sqlite:///{project.results}/mlflow.db"


def synced(project, *arguments):
    """MLflow keeps one connection for each URI, so the results get a path that is this project's alone."""
    with chdir(project.folder):
        main(["sync", str(project.change(results=str(project.results)).config), *arguments])
    return MlflowClient(uri_of(project))


def runs_by_name(client):
    return {run.info.run_name: run for run in client.search_runs(["1"], TRAININGS)}


def parent_run(client):
    (parent,) = client.search_runs(["1"], f"tags.`voxmill.id` = '{SWEEP}'")
    return parent


@contextmanager
def tracking(uri):
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(None)


def weights_in(file):
    return torch.cat([tensor.flatten() for tensor in torch.load(file)["model_state_dict"].values()]).tolist()


def weights_at(uri):
    return weights_in(f"{mlflow.artifacts.download_artifacts(uri)}/data/model.pt")


def plain_environment(project):
    """Importing voxmill.tracking has set MLflow's variables in this process, which a user's Python would lack."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return variables | {"MLFLOW_TRACKING_URI": uri_of(project), "MLFLOW_DISABLE_TELEMETRY": "true", "PATH": path}


def plain_python(project, *arguments):
    command = [sys.executable, *arguments]
    environment = plain_environment(project)
    done = subprocess.run(command, cwd=project.folder.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
