"""The MLflow run that mirrors a run's folder: finding or creating it, and its colour, status and times."""

import colorsys
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, ViewType

from voxmill.files import read_json, write_json
from voxmill.pipeline.folders import RunFolder, RunRecord
from voxmill.pipeline.history import CLOCK_COLUMN, rows_from_the_end
from voxmill.tracking.store import ID_TAG, SWEEP, Store

COLOUR_TAG = "mlflow.runColor"
# These are Okabe and Ito's, which people with colour blindness can also tell apart, without the faint yellow.
FIRST_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
SWEEP_COLOUR = "#999999"
GOLDEN_ANGLE_IN_TURNS = 0.381966
STATUS = {
    "training": "RUNNING",
    "trained": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}


class Period(NamedTuple):
    """When a training began, and when it last ended or was last seen at work, in milliseconds since 1970."""

    start: int
    end: int

    @staticmethod
    def of(folder: RunFolder, record: RunRecord) -> "Period":
        """Return the period of a run. Where its record has no times, its history and its files tell them."""
        last_row = next(rows_from_the_end(folder.history_file), {})
        last_written = (folder.history_file if last_row else folder.record_file).stat().st_mtime
        end = record.ended_at or last_row.get(CLOCK_COLUMN) or last_written
        start = record.started_at or end - folder.timing().get("training", {}).get("seconds", 0)
        return Period(round(1000 * start), round(1000 * end))


class RunIndex:
    """The runs of one experiment in MLflow, by the ids in their records."""

    def __init__(self, client: MlflowClient, store: Store, experiment: Experiment) -> None:
        self.client = client
        self.experiment = experiment
        self.id = experiment.experiment_id
        # A store that is made again has the same id for its experiment, but another time.
        self.file = store.sent / f"experiment-{self.id}-{experiment.creation_time}.json"
        self.known: list[str] = read_json(self.file) if self.file.exists() else []
        """The ids of all runs that the experiment has had, in order. `mlflow gc` leaves no trace of one."""

    def find_or_create(self, id_: str, name: str, start: int) -> Run | None:
        """Return the MLflow run with that id, which is created if it is new, or `None` if the user has deleted it."""
        matches = self.client.search_runs([self.id], f"tags.`{ID_TAG}` = '{id_}'", ViewType.ALL)
        if not matches and id_ in self.known:
            return None
        run = matches[0] if matches else self.client.create_run(self.id, start, {ID_TAG: id_}, name)
        if id_ not in self.known:
            self.known.append(id_)
            write_json(self.file, self.known)
        if run.info.lifecycle_stage != "active":
            return None
        # The user may have chosen a colour in the UI.
        if COLOUR_TAG not in run.data.tags:
            trainings = [known for known in self.known if known != SWEEP]
            colour = SWEEP_COLOUR if id_ == SWEEP else nth_colour(trainings.index(id_))
            self.client.set_tag(run.info.run_id, COLOUR_TAG, colour)
        return run

    def forget(self) -> None:
        """Let the runs that `mlflow gc` has removed be created again."""
        self.known = []

    def active_runs(self) -> list[Run]:
        """Return all of voxmill's runs that are not deleted."""
        page = self.client.search_runs([self.id])
        runs = list(page)
        while page.token:
            page = self.client.search_runs([self.id], page_token=page.token)
            runs += page
        return [run for run in runs if ID_TAG in run.data.tags]


def nth_colour(number: int) -> str:
    """Return the colour of an experiment's run, by its number from 0. Runs that are close in number differ most.

    >>> len({nth_colour(number) for number in range(500)})
    500
    """
    if number < len(FIRST_COLOURS):
        return FIRST_COLOURS[number]
    hue = number * GOLDEN_ANGLE_IN_TURNS % 1
    lightness = (0.3, 0.45, 0.6)[number % 3]
    channels = colorsys.hls_to_rgb(hue, lightness, 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def sync_status(client: MlflowClient, run: Run, state: str, end: int) -> None:
    """Send the state of a run's training, and if that has ended, the time at which it did."""
    status = STATUS[state]
    if status == "RUNNING":
        if run.info.status != status:
            client.update_run(run.info.run_id, status)
    elif (run.info.status, run.info.end_time) != (status, end):
        client.set_terminated(run.info.run_id, status, end)


def sync_tags(client: MlflowClient, run: Run, tags: dict[str, str | None]) -> None:
    """Give a run those tags, and remove those whose value is `None`."""
    for name, value in tags.items():
        if value == run.data.tags.get(name):
            continue
        if value is None:
            client.delete_tag(run.info.run_id, name)
        else:
            client.set_tag(run.info.run_id, name, value)
