"""Copy what is new in the runs' folders to MLflow. Calling it again, or after a crash, repeats nothing."""

import json
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from sqlalchemy.engine import make_url

from voxmill.credentials import scrubbed
from voxmill.errors import UserError
from voxmill.files import atomic_write, flush, locked, read_json, remove_partials, scratch_path_for, write_json
from voxmill.pipeline.folders import RunFolder, RunRecord
from voxmill.pipeline.planned_run import HELD_BACK_SUFFIX
from voxmill.pipeline.sweep import as_text
from voxmill.settings import flatten, lies_under
from voxmill.tracking.store import ID_TAG, SWEEP, Store

PROXIED = "mlflow-artifacts:/"
ARTIFACTS = ("*.yaml", "*.json", "model.pt", "checkpoints/*.pt", "snapshots/*.png", "overlays/[!.]*", "worst/*")
OF_THE_SWEEP = ("leaderboard.csv", "report.html", "halving/*.json", "model/MLmodel", "model/data/**/*")
CODE = ("code/**/*.py", "code/*.pt2")
SOURCES = ("raw", "labels", "phantom", "files", "toy", "region")
STATUS = {
    "training": "RUNNING",
    "trained": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}
# MLflow's limits for one request.
MOST_METRICS = 1000
MOST_PARAMETERS = 100
LONGEST_VALUE = 5000
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
SLOWEST_UPLOAD = 2**20
"""In bytes a second, at which a server may pass an artifact on to its storage."""
# Each query counts what somebody has put into a store. MLflow itself adds the experiment 0.
CONTENT = {
    "experiments": "select count(*) from experiments where experiment_id != 0",
    "runs": "select count(*) from runs",
    "registered_models": "select count(*) from registered_models",
}


class ExperimentDeleted(UserError):
    """The user has deleted the experiment in MLflow, which then takes nothing more for it."""

    def __init__(self, name: str, experiment: str) -> None:
        super().__init__(f'the experiment "{name}" was deleted in MLflow. `voxmill sync --restore` brings it back')
        self.experiment = experiment


class Mirror:
    """The copy of an experiment's runs in MLflow."""

    def __init__(self, store: Store, restore: bool = False) -> None:
        """Mirror into that store. `restore` undoes the experiment's deletion in MLflow."""
        self.store = store
        self.restore = restore
        self.mirrored: dict[Path, Any] = {}

    def sync(self) -> tuple[str, list[str]]:
        """Return the experiment's id, and what could not be copied. Nothing that fails holds up anything else."""
        folders = [RunFolder(record.parent) for record in sorted(self.store.paths.runs.glob("*/run.json"))]
        stamps = {folder: _stamps(folder.path, (*ARTIFACTS, "history.csv", "timing/*.json")) for folder in folders}
        # One writer at a time, also across experiments: two that create a SQLite store together both fail.
        with locked(self.store.paths.shared_state / "locks" / "mlflow"):
            ensure_database(self.store.uri)
            client = MlflowClient(self.store.uri)
            experiment = self._experiment(client)
            problems = []
            sweep = self._sweep(client, experiment, folders)
            for folder in folders:
                if self.mirrored.get(folder.path) != stamps[folder]:
                    try:
                        self._sync_run(client, experiment, folder, sweep.info.run_id if sweep else None)
                        self.mirrored[folder.path] = stamps[folder]
                    except Exception as error:
                        problems.append(f"{folder.path.name}: {describe(error)}")
            if sweep:
                try:
                    self._sync_artifacts(client, sweep, self.store.paths.experiment, OF_THE_SWEEP)
                except Exception as error:
                    problems.append(f"{sweep.info.run_name}: {describe(error)}")
        return experiment, problems

    def _experiment(self, client: MlflowClient) -> str:
        """Return the id of the experiment in MLflow, which is created if it is new."""
        name = self.store.paths.name
        if experiment := client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":
                if not self.restore:
                    raise ExperimentDeleted(name, experiment.experiment_id)
                client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id
        location = None if self.store.is_server else f"{PROXIED}runs"
        # Without a kind, the UI takes an experiment for one with language models.
        return client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})

    def _sweep(self, client: MlflowClient, experiment: str, folders: list[RunFolder]) -> Run | None:
        """Return the swept runs' parent, which holds the report and the best model."""
        states = set()
        for folder in folders:
            with suppress(OSError, ValueError, UserError):
                record = folder.record()
                if record.swept:
                    states.add(record.state)
        if not states or not (run := _find_run(client, experiment, SWEEP, f"{self.store.paths.name} (sweep)")):
            return None
        _sync_status(client, run, "training" if "training" in states else "trained")
        return run

    def _sync_run(self, client: MlflowClient, experiment: str, folder: RunFolder, sweep: str | None) -> None:
        record = folder.record()
        if not (run := _find_run(client, experiment, record.id, folder.path.name)):
            return
        folder.remove_credentials()
        _sync_origins(client, run, folder.config(), record, sweep)
        _sync_settings(client, run, folder.config(), record)
        last = _sync_history(client, run, folder.history())
        _sync_scores(client, run, folder, last)
        _sync_status(client, run, "failed" if folder.learnt_nothing else record.state)
        self._sync_artifacts(client, run, folder.path, ARTIFACTS + CODE)

    def _sync_artifacts(self, client: MlflowClient, run: Run, folder: Path, patterns: tuple[str, ...]) -> None:
        """Send the files that are new or have changed. If any fails, the others are sent, and then that is raised."""
        memory = self.store.artifacts / ".sent" / f"{run.info.run_id}.json"
        sent = read_json(memory) if memory.exists() else {}
        present = _stamps(folder, patterns)
        uri = run.info.artifact_uri
        links = self.store.artifacts / uri.removeprefix(PROXIED) if uri.startswith(PROXIED) else None
        links = None if self.store.is_server else links
        # Otherwise checkpoints that the run has replaced would go on taking up the disk.
        gone = [name for name in sent if name.startswith(("checkpoints/", "model/")) and name not in present]
        failures = []
        for name in [*gone, *(name for name, stamp in present.items() if sent.get(name) != stamp)]:
            try:
                if name in gone:
                    self._delete_artifact(uri, links, name)
                    del sent[name]
                else:
                    _send_artifact(client, run, links, folder, name)
                    sent[name] = present[name]
                write_json(memory, sent)
            except Exception as error:
                failures.append(f"{name}: {describe(error)}")
        if failures:
            raise UserError(failures[0])

    def _delete_artifact(self, uri: str, links: Path | None, name: str) -> None:
        if links:
            (links / name).unlink(missing_ok=True)
        else:
            get_artifact_repository(uri, self.store.uri).delete_artifacts(name)


def _send_artifact(client: MlflowClient, run: Run, links: Path | None, folder: Path, name: str) -> None:
    if links:
        _link(folder / name, links / name)
        return
    with _waiting_longer((folder / name).stat().st_size // SLOWEST_UPLOAD):
        client.log_artifact(run.info.run_id, str(folder / name), "/".join(PurePosixPath(name).parts[:-1]) or None)


@contextmanager
def _waiting_longer(seconds: int) -> Iterator[None]:
    usual = os.environ[TIMEOUT_VARIABLE]
    os.environ[TIMEOUT_VARIABLE] = str(int(usual) + seconds)
    try:
        yield
    finally:
        os.environ[TIMEOUT_VARIABLE] = usual


def describe(error: Exception) -> str:
    """Return an error as one short line, without credentials."""
    # SQLAlchemy's own words hide the database's, such as that the disk is full.
    cause = re.search(r"\(sqlite3\.\w+\) (.*)", str(error))
    return scrubbed(cause[1] if cause else str(error)).partition("\n")[0][:200].rstrip(".") or type(error).__name__


def _stamps(folder: Path, patterns: tuple[str, ...]) -> dict[str, list[int]]:
    """Return the size and the time of each file that matches a pattern, by its path within the folder."""
    stamps = {}
    for pattern in patterns:
        for file in folder.glob(pattern):
            if not file.name.startswith(".") and file.is_file():
                status = file.stat()
                stamps[file.relative_to(folder).as_posix()] = [status.st_size, status.st_mtime_ns]
    return stamps


def _find_run(client: MlflowClient, experiment: str, id_: str, name: str) -> Run | None:
    """Return the MLflow run with that id, which is created if it is new, or `None` if the user has deleted it."""
    matches = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{id_}'", ViewType.ALL)
    run = matches[0] if matches else client.create_run(experiment, tags={ID_TAG: id_}, run_name=name)
    return run if run.info.lifecycle_stage == "active" else None


def _sync_status(client: MlflowClient, run: Run, state: str) -> None:
    status = STATUS[state]
    if status == run.info.status:
        return
    if status == "RUNNING":
        client.update_run(run.info.run_id, status)
    else:
        client.set_terminated(run.info.run_id, status)


def _sync_origins(client: MlflowClient, run: Run, config: dict[str, Any], record: RunRecord, sweep: str | None) -> None:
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
        section = config["datasets"].get(name) or config["datasets"].get(name.removesuffix(HELD_BACK_SUFFIX), {})
        source = json.dumps({key: section[key] for key in SOURCES if section.get(key)})[:LONGEST_VALUE]
        dataset = Dataset(name, recorded["key"], "voxmill", source)
        if name not in known:
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", recorded["split"])]))
    if inputs:
        client.log_inputs(run.info.run_id, inputs)


def _sync_settings(client: MlflowClient, run: Run, config: dict[str, Any], record: RunRecord) -> None:
    """Send a run's settings. Those that may change are tags, since MLflow refuses to change a parameter."""
    changeable = record.changeable
    # The keys within `args` are the user's own, and MLflow refuses most punctuation.
    settings = {
        re.sub(r"[^\w. -]|\.(?=\.|$)", "_", name): value for name, value in (flatten(config) | record.swept).items()
    }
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
    new_parameters = [Param(name, _text(value)) for name, value in parameters.items()]
    new_tags = [RunTag(name, _text(value)) for name, value in tags.items() if run.data.tags.get(name) != _text(value)]
    for first in range(0, max(len(new_parameters), len(new_tags)), MOST_PARAMETERS):
        part = slice(first, first + MOST_PARAMETERS)
        client.log_batch(run.info.run_id, params=new_parameters[part], tags=new_tags[part])


def _text(value: Any) -> str:
    return as_text(value)[:LONGEST_VALUE]


def _sync_history(client: MlflowClient, run: Run, history: pd.DataFrame) -> int:
    """Send the rows after the last that MLflow holds, and return the last iteration.

    The metric `iteration` goes in the same request as its rows, and so says how far they got.
    """
    last = int(run.data.metrics.get("iteration", 0))
    new_rows = history[history["iteration"] > last]
    rows_at_once = (MOST_METRICS - 1) // len(history.columns)
    for first in range(0, len(new_rows), rows_at_once):
        rows = new_rows.iloc[first : first + rows_at_once].set_index("iteration")
        last = int(rows.index[-1])
        now = _now()
        points = [Metric(name, value, now, iteration) for (iteration, name), value in rows.stack().dropna().items()]
        client.log_batch(run.info.run_id, [*points, Metric("iteration", last, now, last)])
    return last


def _sync_scores(client: MlflowClient, run: Run, folder: RunFolder, step: int) -> None:
    """Send the scores and timings that are new or have changed."""
    scores = {name: value for name, value in folder.scores().items() if value is not None}
    for part, figures in folder.timing().items():
        scores |= {f"timing/{part}/{name}": value for name, value in figures.items()}
    new = [Metric(name, value, _now(), step) for name, value in scores.items() if run.data.metrics.get(name) != value]
    if new:
        client.log_batch(run.info.run_id, new)


def _now() -> int:
    return time.time_ns() // 1_000_000


def _link(file: Path, link: Path) -> None:
    with atomic_write(link) as partial:
        try:
            os.link(file, partial)
        except OSError:
            shutil.copyfile(file, partial)


def ensure_database(uri: str) -> None:
    """Make sure that a SQLite store is there and whole. Other stores are left to MLflow. The caller holds the lock.

    Creating a store takes seconds, and MLflow cannot carry on from one that is half created.
    """
    name = make_url(uri).database if uri.startswith("sqlite:") else None
    if not name or name == ":memory:":
        return
    file = Path(name)
    if file.exists() and (_has_content(file) or _opens(file)):
        return
    remove_partials(file)
    with scratch_path_for(file) as folder:
        folder.mkdir()
        MlflowClient(f"sqlite:///{folder / file.name}").search_experiments()
        # SQLite would apply an earlier file's journal to the new one.
        file.with_name(f"{file.name}-journal").unlink(missing_ok=True)
        (folder / file.name).replace(file)
        flush(file.parent)


def _has_content(file: Path) -> bool:
    with closing(sqlite3.connect(file)) as database:
        tables = {name for (name,) in database.execute("select name from sqlite_master")}
        counts = [query for table, query in CONTENT.items() if table in tables]
        return any(database.execute(query).fetchone()[0] for query in counts)


def _opens(file: Path) -> bool:
    """Tell whether MLflow can open a SQLite store.

    MLflow keeps a connection for each URI. So this asks by another, which nothing uses once the file is replaced.
    """
    if not file.stat().st_size:
        return False
    try:
        MlflowClient(f"sqlite:///{file}?timeout=19").search_experiments()
    except Exception:
        return False
    return True
