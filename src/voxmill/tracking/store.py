"""The MLflow store that keeps an experiment, and the address of its UI. This module does not import MLflow."""

import errno
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from voxmill.config.experiment import Experiment
from voxmill.credentials import masked, revealed
from voxmill.errors import UserError, error_prefix
from voxmill.pipeline.folders import Paths

URI_VARIABLE = "MLFLOW_TRACKING_URI"
ID_TAG = "voxmill.id"
SWEEP = "sweep"
TRAININGS = f"tags.`{ID_TAG}` != '{SWEEP}'"
"""A filter for all runs but a sweep's parent."""
PROXIED = "mlflow-artifacts:/"
VIEW_KEY = "voxmill"
HOST = "127.0.0.1"
HIGHEST_PORT = 65535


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

    @property
    def sent(self) -> Path:
        """The hidden folder that remembers what has been sent to MLflow."""
        return self.artifacts / ".sent"

    def local_folder(self, artifact_uri: str) -> Path | None:
        """Return the folder among the results that holds the artifacts at a URI, unless MLflow keeps them elsewhere."""
        if self.is_server or not artifact_uri.startswith(PROXIED):
            return None
        return self.artifacts / artifact_uri.removeprefix(PROXIED)


def runs_route(experiment: str) -> str:
    """Return the end of the address at which MLflow's UI shows an experiment's runs."""
    return f"#/experiments/{quote(experiment, safe='')}/runs?workflowType=machine_learning"


def bind_port(port: int) -> socket.socket:
    """Return a socket that holds a port on loopback for the UI."""
    if not 0 <= port <= HIGHEST_PORT:
        raise UserError(f"There is no port {port}. Give --port a number from 1024 to {HIGHEST_PORT}.")
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((HOST, port))
        listener.listen()
    except OSError as error:
        listener.close()
        cause = f"cannot be used ({error.strerror})"
        if error.errno == errno.EADDRINUSE:
            cause = "is taken, perhaps by another `voxmill ui`"
        raise UserError(f"Port {port} {cause}. Choose another with --port, or let `--port 0` find one.") from None
    return listener
