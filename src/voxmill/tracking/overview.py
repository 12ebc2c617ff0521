"""What MLflow shows of an experiment as a whole: the runs' ranks, the best run and model, the report and the view."""

import csv
from typing import NamedTuple

from mlflow.entities import Experiment, Run

from voxmill.pipeline.folders import RunFolder, RunRecord
from voxmill.tracking.artifacts import RunArtifacts
from voxmill.tracking.description import DESCRIPTION_TAG, summary, with_users_notes
from voxmill.tracking.logged_models import MODEL_TAG, ModelLogger, models_of
from voxmill.tracking.runs import RunIndex, sync_tags
from voxmill.tracking.store import ID_TAG, SWEEP, Store
from voxmill.tracking.view import OUTCOME_TAG, RANK_TAG, VIEW_TAG, saved_view

OF_THE_EXPERIMENT = ("leaderboard.csv", "report.html", "halving/*.json")
BEST_TAG = "voxmill.best"
# The table is sorted by rank as text, and this comes before all digits.
RANK_OF_THE_SWEEP = "-"
OUTCOMES = {"dropped": "dropped by halving", "failed": "learnt nothing"}
"""The words for those states of the leaderboard that do not explain themselves."""


class Standing(NamedTuple):
    """A run's place on the leaderboard."""

    folder: RunFolder
    record: RunRecord
    rank: int
    state: str

    @property
    def is_best(self) -> bool:
        """Whether the run's model is the experiment's."""
        return self.rank == 1 and self.state == "scored"


class Overview:
    """All that depends on more than one run, during one sync. The runs themselves must have been synced."""

    def __init__(self, index: RunIndex, store: Store, records: dict[RunFolder, RunRecord]) -> None:
        self.client = index.client
        self.experiment: Experiment = index.experiment
        self.store = store
        self.records = {record.id: record for record in records.values()}
        self.runs: dict[str, Run] = {run.data.tags[ID_TAG]: run for run in index.active_runs()}
        self.standings = {standing.record.id: standing for standing in _read_standings(store, records)}
        self.first = next(iter(self.standings.values()), None)
        first_run = self.runs.get(self.first.record.id) if self.first else None
        # The leaderboard may be older than a run that was started afresh under the same name.
        has_model = first_run is not None and MODEL_TAG in first_run.data.tags
        self.best = first_run if has_model and self.first and self.first.is_best else None
        self.sweep = self.runs.get(SWEEP)
        self.holder = self.sweep or first_run
        """The run that holds the report. Without a sweep, that is the one run on the leaderboard."""

    def sync(self) -> None:
        """Send what has changed. The files come last, since they are the likeliest to fail."""
        self._sync_ranks()
        self._mark_best_model()
        self._sync_descriptions()
        self._sync_view()
        self._sync_files()

    def _sync_ranks(self) -> None:
        """Tag each run with its rank and its outcome. One that is not on the leaderboard has no rank."""
        digits = len(str(len(self.standings)))
        for id_, run in self.runs.items():
            standing = self.standings.get(id_)
            tags = {
                RANK_TAG: f"{standing.rank:0{digits}d}" if standing else None,
                OUTCOME_TAG: _outcome(standing, self.records.get(id_)),
                BEST_TAG: "true" if run is self.best else None,
            }
            if run is self.sweep:
                tags = {RANK_TAG: RANK_OF_THE_SWEEP, OUTCOME_TAG: "holds the report"}
            sync_tags(self.client, run, tags)

    def _mark_best_model(self) -> None:
        """Tag the best run's newest logged model as the best, and no other."""
        experiment = self.experiment.experiment_id
        best_uri = self.best.data.tags.get(MODEL_TAG) if self.best else None
        for model in models_of(self.client, experiment, f"tags.`{BEST_TAG}` = 'true'"):
            if model.model_uri != best_uri:
                self.client.delete_logged_model_tag(model.model_id, BEST_TAG)
        if not self.best:
            return
        for model in models_of(self.client, experiment, f"source_run_id = '{self.best.info.run_id}'"):
            if model.model_uri == best_uri and BEST_TAG not in model.tags:
                self.client.set_logged_model_tags(model.model_id, {BEST_TAG: "true"})

    def _sync_descriptions(self) -> None:
        swept = self.first.record.swept if self.first else {}
        text = summary(self.best, swept, self.holder if self.store.paths.report.exists() else None)
        self._tag_experiment(DESCRIPTION_TAG, with_users_notes(text, self.experiment.tags.get(DESCRIPTION_TAG, "")))
        if self.sweep:
            description = with_users_notes(text, self.sweep.data.tags.get(DESCRIPTION_TAG, ""))
            sync_tags(self.client, self.sweep, {DESCRIPTION_TAG: description})

    def _sync_view(self) -> None:
        """Save the view, with the columns of the present config's runs. Earlier runs may have swept other settings."""
        present = [id_ for id_, record in self.records.items() if id_ in self.standings or record.state == "training"]
        ids = present or list(self.records)
        swept = dict.fromkeys(name for id_ in ids for name in self.records[id_].swept)
        metrics = {name for id_ in ids if id_ in self.runs for name in self.runs[id_].data.metrics}
        self._tag_experiment(VIEW_TAG, saved_view(swept, metrics, self.experiment.creation_time))

    def _sync_files(self) -> None:
        """Send the report and the leaderboard, and give a sweep's parent the best model."""
        if not self.holder:
            return
        artifacts = RunArtifacts(self.client, self.store, self.holder)
        # voxmill 0.1 gave a sweep the artifact `model`, which would hide the logged model of that name.
        artifacts.sync(self.store.paths.experiment, OF_THE_EXPERIMENT, pruned="model/")
        if self.sweep and self.first and self.best:
            ModelLogger(artifacts, self.first.folder, self.first.record).sync()

    def _tag_experiment(self, name: str, value: str) -> None:
        if self.experiment.tags.get(name) != value:
            self.client.set_experiment_tag(self.experiment.experiment_id, name, value)


def _read_standings(store: Store, records: dict[RunFolder, RunRecord]) -> list[Standing]:
    """Return the runs that are on the leaderboard and still have their folder, best first."""
    if not store.paths.leaderboard.exists():
        return []
    with store.paths.leaderboard.open(encoding="utf-8", newline="") as file:
        states = {store.paths.run(row["run"]): row["state"] for row in csv.DictReader(file)}
    folders = [folder for folder in states if folder in records]
    return [Standing(folder, records[folder], rank, states[folder]) for rank, folder in enumerate(folders, 1)]


def _outcome(standing: Standing | None, record: RunRecord | None) -> str:
    if not record:
        return "set aside or removed"
    if record.state != "trained":
        return record.state
    if not standing:
        return "not on the leaderboard"
    return "best" if standing.is_best else OUTCOMES.get(standing.state, standing.state)
