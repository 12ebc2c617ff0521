"""Sending what a run was made from: its settings, its datasets and its commit."""

import json
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Param, Run, RunTag

from voxmill.pipeline.folders import RunRecord
from voxmill.settings import flatten, lies_under
from voxmill.tracking.text import LONGEST_VALUE, as_value, setting_key

SOURCES = ("raw", "labels", "phantom", "files", "toy", "region")
# This is MLflow's limit for one request.
MOST_PARAMETERS = 100


def sync_origins(client: MlflowClient, run: Run, config: dict[str, Any], record: RunRecord, sweep: str | None) -> None:
    """Send a run's sweep, commit and datasets."""
    commit, dirty, _ = (record.commit or "").partition("-dirty")
    tags = {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": dirty and "true"}
    tags["mlflow.parentRunId"] = (record.swept and sweep) or ""
    for name, value in tags.items():
        if value and name not in run.data.tags:
            client.set_tag(run.info.run_id, name, value)
    known = {logged.dataset.name for logged in run.inputs.dataset_inputs} if run.inputs else set()
    inputs = []
    for name, recorded in record.data.items():
        # A held-back part or a fold has the name of its dataset with a suffix.
        section = config["datasets"].get(name) or config["datasets"].get(name.rpartition("_")[0], {})
        source = json.dumps({key: section[key] for key in SOURCES if section.get(key)})[:LONGEST_VALUE]
        dataset = Dataset(name, recorded["key"], "voxmill", source)
        if name not in known:
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", recorded["split"])]))
    if inputs:
        client.log_inputs(run.info.run_id, inputs)


def sync_settings(client: MlflowClient, run: Run, config: dict[str, Any], record: RunRecord) -> None:
    """Send a run's settings. Those that may change are tags, since MLflow refuses to change a parameter."""
    changeable = record.changeable
    settings = {setting_key(name): value for name, value in (flatten(config) | record.swept).items()}
    is_tag = {name: lies_under(name, changeable) and name not in record.swept for name in settings}
    parameters = {name: value for name, value in settings.items() if not is_tag[name] and name not in run.data.params}
    tags = {name: value for name, value in settings.items() if is_tag[name] and value not in (None, {})}
    tags |= {f"version.{package}": version for package, version in record.versions.items()}
    facts = {
        "key": record.key,
        "reason": record.reason,
        "learnt_nothing": record.learnt_nothing,
        "best_iteration": record.best_iteration,
    }
    tags |= {f"voxmill.{name}": value for name, value in facts.items() if value}

    for name in run.data.tags.keys() - tags.keys():
        if lies_under(name, [*changeable, "voxmill.reason", "voxmill.learnt_nothing"]):
            client.delete_tag(run.info.run_id, name)
    new_parameters = [Param(name, as_value(value)) for name, value in parameters.items()]
    texts = {name: as_value(value) for name, value in tags.items()}
    new_tags = [RunTag(name, text) for name, text in texts.items() if run.data.tags.get(name) != text]
    for first in range(0, max(len(new_parameters), len(new_tags)), MOST_PARAMETERS):
        part = slice(first, first + MOST_PARAMETERS)
        client.log_batch(run.info.run_id, params=new_parameters[part], tags=new_tags[part])
