"""The MLflow plugin that finds a store's artifacts when no server is running.

voxmill stores the place of each artifact as `mlflow-artifacts:/…`, which holds no absolute path. So a results folder
can be moved, and a copy of it knows nothing of the original. MLflow itself can only ask a server for such a place.

MLflow imports this module whenever it is imported itself, through the entry point in `pyproject.toml`. So importing it
must cost nothing, and change nothing.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlparse

if TYPE_CHECKING:
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

FOLDER_VARIABLE = "MLFLOW_ARTIFACTS_DESTINATION"
"""MLflow's own variable for the folder from which a server serves artifacts."""


def artifact_repository(
    artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None
) -> "ArtifactRepository":
    """Return the local folder that an `mlflow-artifacts:/` URI means, or else leave that URI to MLflow."""
    from mlflow import get_tracking_uri
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
    from mlflow.utils.uri import validate_path_is_safe

    uri = urlparse(artifact_uri)
    root = _artifacts_folder(tracking_uri or get_tracking_uri())
    if uri.netloc or not root or not root.is_dir():
        return MlflowArtifactsRepository(artifact_uri, tracking_uri, registry_uri)
    folder = root.resolve() / validate_path_is_safe(unquote(uri.path).lstrip("/"))
    return _local_repository(folder, tracking_uri, registry_uri)


def _local_repository(folder: Path, tracking_uri: str | None, registry_uri: str | None) -> "ArtifactRepository":
    from mlflow.exceptions import MlflowException
    from mlflow.protos.databricks_pb2 import RESOURCE_DOES_NOT_EXIST
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    class ArtifactFolder(LocalArtifactRepository):
        def download_artifacts(self, artifact_path: str, dst_path: str | None = None) -> str:
            # MLflow takes a missing folder for an empty one. A version whose source is `runs:/<run>/model` would then
            # load that, and not the logged model of that name.
            if not folder.exists():
                raise MlflowException(f"There is no artifact at {folder}.", RESOURCE_DOES_NOT_EXIST)
            return super().download_artifacts(artifact_path, dst_path)

    return ArtifactFolder(folder.as_uri(), tracking_uri, registry_uri)


def _artifacts_folder(tracking_uri: str) -> Path | None:
    """Return the folder that the variable names, or else `mlartifacts` beside a SQLite store. A server has none."""
    from sqlalchemy.engine import make_url

    if tracking_uri.startswith(("http://", "https://", "databricks")):
        return None
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(named)
    database = make_url(tracking_uri).database if tracking_uri.startswith("sqlite:") else None
    return Path(database).with_name("mlartifacts") if database else None
