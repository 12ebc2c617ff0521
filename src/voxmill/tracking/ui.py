"""MLflow's UI, on this machine alone."""

import os
import socket
import sys
from typing import NoReturn
from urllib.parse import quote, urlencode

from voxmill.errors import UserError
from voxmill.tracking.store import TRAININGS, Store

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
