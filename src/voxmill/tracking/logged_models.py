"""Logging a scored run's model. A logged model never changes: other weights or another decoder make a new one."""

import hashlib
import itertools
import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Metric, Run

from voxmill.errors import UserError
from voxmill.files import atomic_write, read_json, write_json
from voxmill.modalities import modality_of
from voxmill.pipeline.folders import RunFolder, RunRecord
from voxmill.pipeline.model_files import read_without_tensors
from voxmill.report.mlflow_model import write_mlflow_model
from voxmill.tracking.artifacts import RunArtifacts, stamps_of, waiting_for_upload
from voxmill.tracking.metrics import log_metrics, scores_of
from voxmill.tracking.runs import sync_tags
from voxmill.tracking.store import ID_TAG, SWEEP, Store
from voxmill.tracking.text import as_value, setting_key

NAME = "model"
"""MLflow takes `runs:/<run>/model` for a run's newest logged model of this name."""
MODEL_TAG = "voxmill.model"
"""The tag of a run that holds the URI of its newest logged model."""
HASH_TAG = "voxmill.sha256"
"""The tag of a logged model that holds the hash of its `model.pt`."""


def has_scored_model(folder: RunFolder, record: RunRecord) -> bool:
    """Tell whether a run's present `model.pt` has been scored, and has learnt something."""
    is_scored = folder.model_file.exists() and folder.metrics_file.exists()
    return is_scored and record.state == "trained" and not record.learnt_nothing


def models_of(client: MlflowClient, experiment: str, filter_string: str) -> list[LoggedModel]:
    """Return an experiment's logged models that pass a filter, the newest first."""
    page = client.search_logged_models([experiment], filter_string)
    models = list(page)
    while page.token:
        page = client.search_logged_models([experiment], filter_string, page_token=page.token)
        models += page
    return models


class ModelLogger:
    """Logs the model in a run's folder for one MLflow run: the run's own, or if it is the best, its sweep's parent."""

    def __init__(self, artifacts: RunArtifacts, folder: RunFolder, record: RunRecord) -> None:
        self.artifacts = artifacts
        self.client: MlflowClient = artifacts.client
        self.store: Store = artifacts.store
        self.run: Run = artifacts.run
        self.folder = folder
        self.record = record

    def sync(self) -> None:
        """Log the model unless that has been done, and bring its scores up to date."""
        if not has_scored_model(self.folder, self.record):
            return
        memory = self.store.sent / f"{self.run.info.run_id}-model.json"
        sent = read_json(memory) if memory.exists() else {}
        stamps = self._stamps()
        if sent.get("stamps") == stamps:
            return
        with self.folder.model_file.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        earlier = models_of(self.client, self.run.info.experiment_id, f"source_run_id = '{self.run.info.run_id}'")
        newest = next((model for model in earlier if HASH_TAG in model.tags), None)
        if newest and newest.tags[HASH_TAG] == sha256:
            self._complete(newest, stamps)
        # If it was sent and is not there, the user has deleted it.
        elif sent.get("sha256") != sha256:
            self._complete(self._create(sha256), stamps)
        write_json(memory, {"stamps": stamps, "sha256": sha256})

    def _stamps(self) -> dict[str, list[int]]:
        return stamps_of(self.folder.path, (self.folder.model_file.name, self.folder.metrics_file.name))

    def _create(self, sha256: str) -> LoggedModel:
        """Create a logged model that has no files yet.

        A version may have `runs:/<run>/model` as its source, which MLflow resolves anew at each load. A later model of
        that name would change that version, and so gets another.
        """
        names = itertools.chain([NAME], (f"{NAME}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if not self.artifacts.names_a_registered_model(name))
        parameters = {"run": self.folder.path.name, "iteration": self.record.best_iteration} | self.record.swept
        return self.client.create_logged_model(
            self.run.info.experiment_id,
            name,
            self.run.info.run_id,
            tags={HASH_TAG: sha256},
            params={setting_key(key): as_value(value) for key, value in parameters.items()},
        )

    def _complete(self, model: LoggedModel, stamps: dict[str, list[int]]) -> None:
        """Do what a logged model still lacks, so that a sync that was killed halfway is finished by the next."""
        if model.status != LoggedModelStatus.READY:
            self._send_files(model)
            if self._stamps() != stamps:
                self.client.delete_logged_model(model.model_id)
                raise UserError("its model was replaced while it was being copied")
            self.client.finalize_logged_model(model.model_id, "READY")
        outputs = self.run.outputs.model_outputs if self.run.outputs else []
        if all(output.model_id != model.model_id for output in outputs):
            # `mlflow.register_model` takes the output with the highest step, and a sweep's new best may be shorter.
            step = max([self.record.iterations, *(output.step for output in outputs)])
            self.client.log_outputs(self.run.info.run_id, [LoggedModelOutput(model.model_id, step)])
        # A model's metrics are also those of its run, and a sweep's parent is not to be compared with its children.
        if self.run.data.tags[ID_TAG] != SWEEP:
            self._send_scores(model)
        sync_tags(self.client, self.run, {MODEL_TAG: model.model_uri})

    def _send_files(self, model: LoggedModel) -> None:
        """Give a logged model its own copy of the files. A hard link would change if the run's file were edited."""
        stored = read_without_tensors(self.folder.model_file)
        modality = modality_of(stored["task"]["kind"])
        signature = (modality.python_parameters, modality.python_inputs(stored))
        if local_folder := self.store.local_folder(model.artifact_location):
            with atomic_write(local_folder) as draft:
                write_mlflow_model(self.folder, draft, *signature)
            return
        with tempfile.TemporaryDirectory() as scratch, waiting_for_upload(self.folder.model_file.stat().st_size):
            write_mlflow_model(self.folder, Path(scratch, NAME), *signature)
            self.client.log_model_artifacts(model.model_id, str(Path(scratch, NAME)))

    def _send_scores(self, model: LoggedModel) -> None:
        """Attach the run's latest value of each score to the model, which adds no point to the run's own curve."""
        attached = {(point.key, point.value) for point in model.metrics or ()}
        points = []
        for name, value in scores_of(self.folder, self.record).items():
            if (name, value) in attached:
                continue
            history = self.client.get_metric_history(self.run.info.run_id, name)
            latest = max(history, key=lambda point: (point.step, point.timestamp))
            points.append(Metric(name, value, latest.timestamp, latest.step, model_id=model.model_id))
        log_metrics(self.client, self.run, points)
