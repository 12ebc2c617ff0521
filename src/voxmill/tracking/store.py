"""The MLflow store that keeps an experiment, and MLflow's UI for it, which is served on this machine alone."""

import os
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, urlencode

from voxmill.config.experiment import Experiment
from voxmill.credentials import masked, revealed
from voxmill.errors import UserError, error_prefix
from voxmill.pipeline.folders import Paths

URI_VARIABLE = "MLFLOW_TRACKING_URI"
ID_TAG = "voxmill.id"
SWEEP = "sweep"
TRAININGS = f"tags.`{ID_TAG}` != '{SWEEP}'"
"""A filter for all runs but a sweep's parent."""
HOST = "127.0.0.1"


@dataclass(frozen=True)
class Store:
    """An MLflow tracking store, with the results folder that it mirrors."""

    uri: str = field(repr=False)
    """The tracking URI. It may hold a password, so other processes get it in their environment, not as an argument."""
    paths: Paths

    @staticmethod
    def of(settings: Experiment) -> "Store":
        """Return the store of an experiment."""
        return Store.at(Paths.of(settings), settings.tracking.uri)

    @staticmethod
    def at(paths: Paths, uri: str | None = None) -> "Store":
        """Return the store at that masked URI, or else at MLflow's own variable, or else among the results."""
        # Masking notes the variable's password, so that it is kept out of messages too.
        uri = uri or masked(os.environ.get(URI_VARIABLE, ""))
        with error_prefix(key="tracking.uri"):
            return Store(revealed(uri) or f"sqlite:///{paths.root / 'mlflow.db'}", paths)

    @property
    def is_server(self) -> bool:
        """Whether the store is a tracking server, rather than a database or a folder."""
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifacts(self) -> Path:
        """The folder that `mlflow-artifacts:/` means without a server. No path is stored, so the results can move."""
        return self.paths.root / "mlartifacts"


def serve(store: Store, experiment: str, port: int) -> NoReturn:
    """Replace this process by MLflow's server. Left to its defaults, that would start 16 processes and take 2 GB."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except (OSError, OverflowError):
            raise UserError(f"Port {port} is not free. Choose another with --port.") from None
    # Sorted by date, a sweep's runs are folded away under their parent.
    order = {"orderByKey": "tags.`mlflow.runName`", "orderByAsc": "true"}
    view = urlencode({"workflowType": "machine_learning", "searchFilter": TRAININGS, **order}, quote_via=quote)
    link = f"http://{HOST}:{port}/#/experiments/{experiment}/runs?{view}"
    print(f"In a few seconds, the runs will be at {link}\nCtrl-C stops the server.", flush=True)
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--artifacts-destination", str(store.artifacts.resolve())]
    command += ["--uvicorn-opts", "--log-level warning"]
    settings = {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, os.environ | settings)
