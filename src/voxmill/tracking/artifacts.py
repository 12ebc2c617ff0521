"""Sending a folder's files as a run's artifacts. A file that a registered model version points to is never changed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from voxmill.errors import UserError
from voxmill.files import atomic_write, read_json, write_json
from voxmill.tracking.store import Store
from voxmill.tracking.text import describe

TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
SLOWEST_UPLOAD = 2**20
"""In bytes a second, at which a server may pass an artifact on to its storage."""
# A model version may consist of these.
OF_A_MODEL = ("model/", "model.pt", "code/", "checkpoints/")

Stamps = dict[str, list[int]]
"""The size and the time of each file, by its path within a folder."""


def stamps_of(folder: Path, patterns: Sequence[str]) -> Stamps:
    """Return the stamps of the files in a folder that match a pattern."""
    stamps = {}
    for pattern in patterns:
        for file in folder.glob(pattern):
            if not file.name.startswith(".") and file.is_file():
                status = file.stat()
                stamps[file.relative_to(folder).as_posix()] = [status.st_size, status.st_mtime_ns]
    return stamps


class RunArtifacts:
    """The artifacts of one MLflow run, during one sync."""

    def __init__(self, client: MlflowClient, store: Store, run: Run) -> None:
        self.client = client
        self.store = store
        self.run = run
        self.links = store.local_folder(run.info.artifact_uri)
        """The folder that holds them as hard links, unless they are uploaded."""

    def sync(self, folder: Path, patterns: Sequence[str], pruned: str) -> None:
        """Send the files that are new or have changed. If any fails, the others are sent, and then that is raised.

        Args:
            folder: The folder whose files become artifacts, under their paths within it.
            patterns: Which of its files to send.
            pruned: The folder among the artifacts from which to remove what is no longer sent, such as checkpoints
                that the run has replaced.
        """
        memory = self.store.sent / f"{self.run.info.run_id}.json"
        sent = read_json(memory) if memory.exists() else {}
        present = stamps_of(folder, patterns)
        gone = [name for name in sent if name.startswith(pruned) and name not in present]
        changed = [name for name, stamp in present.items() if sent.get(name) != stamp]
        failures = []
        for name in [*gone, *changed]:
            try:
                if name in sent and name.startswith(OF_A_MODEL) and self.is_registered(name):
                    self._unshare(name)
                    continue
                if name in present:
                    self._send(folder, name)
                    sent[name] = present[name]
                else:
                    self._delete(name)
                    del sent[name]
                write_json(memory, sent)
            except Exception as error:
                failures.append(f"{name}: {describe(error)}")
        if failures:
            raise UserError(failures[0])

    def is_registered(self, name: str) -> bool:
        """Tell whether a model version points to that artifact, or to a folder above it."""
        return any(PurePosixPath(name).is_relative_to(source) for source in self._registered_paths)

    def names_a_registered_model(self, name: str) -> bool:
        """Tell whether a model version points to the model of that name, or into it."""
        return any(source.is_relative_to(name) for source in self._registered_paths)

    @cached_property
    def _registered_paths(self) -> list[PurePosixPath]:
        """The paths within the run that model versions name as their source. MLflow keeps no copy of those."""
        run_id = self.run.info.run_id
        try:
            versions = self.client.search_model_versions(f"source_path LIKE '%{run_id}%'")
        except MlflowException as error:
            # A store may have no model registry.
            if error.error_code not in ("FEATURE_DISABLED", "ENDPOINT_NOT_FOUND"):
                raise
            return []
        paths = []
        for source in (version.source or "" for version in versions):
            # A source is `runs:/<id>/<path>`, or ends in `/<id>/artifacts/<path>`.
            path = PurePosixPath(source.partition(run_id)[2].lstrip("/"))
            paths.append(path if source.startswith("runs:") else PurePosixPath(*path.parts[1:]))
        return paths

    def _send(self, folder: Path, name: str) -> None:
        file = folder / name
        if self.links:
            link_or_copy(file, self.links / name)
            return
        with waiting_for_upload(file.stat().st_size):
            self.client.log_artifact(self.run.info.run_id, str(file), "/".join(PurePosixPath(name).parts[:-1]) or None)

    def _delete(self, name: str) -> None:
        if not self.links:
            get_artifact_repository(self.run.info.artifact_uri, self.store.uri).delete_artifacts(name)
            return
        (self.links / name).unlink(missing_ok=True)
        for parent in PurePosixPath(name).parents[:-1]:
            folder = self.links / parent
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()

    def _unshare(self, name: str) -> None:
        """Turn a hard link into a copy, so that editing the file under its other name no longer changes it."""
        link = self.links / name if self.links else None
        if link and link.exists() and link.stat().st_nlink > 1:
            with atomic_write(link) as partial:
                shutil.copyfile(link, partial)


def link_or_copy(file: Path, link: Path) -> None:
    """Give a file a second name, or where the file system cannot, copy it."""
    with atomic_write(link) as partial:
        try:
            os.link(file, partial)
        except OSError:
            shutil.copyfile(file, partial)


@contextmanager
def waiting_for_upload(size: int) -> Iterator[None]:
    """Give MLflow's requests the time that uploading that many bytes may take."""
    usual = os.environ[TIMEOUT_VARIABLE]
    os.environ[TIMEOUT_VARIABLE] = str(int(usual) + size // SLOWEST_UPLOAD)
    try:
        yield
    finally:
        os.environ[TIMEOUT_VARIABLE] = usual
