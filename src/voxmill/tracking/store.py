"""Where MLflow keeps an experiment."""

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


@dataclass(frozen=True)
class Store:
    uri: str = field(repr=False)
    """It may hold a password. Other processes get it in their environment, and never on a command line."""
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
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifacts(self) -> Path:
        """What `mlflow-artifacts:/` means without a server. No path is stored, so the results can move."""
        return self.paths.root / "mlartifacts"


# MLflow's UI, on this machine alone.


HOST = "127.0.0.1"


def serve(store: Store, experiment: str, port: int) -> NoReturn:
    """Become the server. Left to its defaults, it would start 16 processes and take 2 GB."""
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
