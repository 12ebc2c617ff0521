"""MLflow's UI, which is served by this process and on this machine alone."""

import os
import socket
import sys
import warnings
from importlib import resources
from pathlib import Path

import flask
import uvicorn
from jinja2.utils import htmlsafe_json_dumps
from mlflow import MlflowClient
from mlflow.server import constants

from voxmill.mlflow_plugin import FOLDER_VARIABLE
from voxmill.tracking.store import PROXIED, Store, runs_route
from voxmill.tracking.view import VIEW_TAG


class AnnouncingServer(uvicorn.Server):
    """A server that prints a message once it answers."""

    def __init__(self, config: uvicorn.Config, message: str) -> None:
        super().__init__(config)
        self.message = message

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start listening, and then say so."""
        await super().startup(sockets)
        if self.started:
            print(self.message, flush=True)


def serve(store: Store, experiment: str, listener: socket.socket) -> None:
    """Serve the UI on a bound socket until a signal ends it. `mlflow server` would start 16 processes and take 2 GB."""
    artifacts = str(store.artifacts.resolve())
    # This is how `mlflow server` configures its workers.
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store.uri
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = store.uri
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = PROXIED
    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = artifacts
    os.environ[FOLDER_VARIABLE] = artifacts
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    # MLflow tries to import its optional login at many requests, and two that do so at once fail with a traceback.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    warnings.filterwarnings("ignore", "starlette.middleware.wsgi is deprecated")
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(store.uri, store.uri, PROXIED)
    route = runs_route(experiment)
    _land_on(route, pages, MlflowClient(store.uri))
    host, port = listener.getsockname()
    message = f"MLflow is ready at http://{host}:{port}/{route}\nCtrl-C stops the server."
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    AnnouncingServer(config, message).run([listener])


def _land_on(route: str, pages: flask.Flask, client: MlflowClient) -> None:
    """Add `landing.js` to the UI's page, with the route to land on and the views as they are when it is asked for."""
    index = Path(str(pages.static_folder), "index.html").read_text(encoding="utf-8")
    script = resources.files("voxmill.tracking").joinpath("landing.js").read_text(encoding="utf-8")

    @pages.before_request
    def first_page() -> flask.Response | None:
        if flask.request.path != "/":
            return None
        experiments = (experiment for experiment in client.search_experiments() if VIEW_TAG in experiment.tags)
        views = {experiment.experiment_id: experiment.tags[VIEW_TAG] for experiment in experiments}
        arguments = f"{htmlsafe_json_dumps(route)}, {htmlsafe_json_dumps(views)}"
        page = index.replace("<head>", f"<head><script>{script}\nlandOnRuns({arguments});</script>", 1)
        # The next server on this port may be for another experiment.
        return flask.Response(page, headers={"Cache-Control": "no-store"})
