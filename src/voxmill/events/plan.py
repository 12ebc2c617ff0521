"""The plan of a run on events: its datasets, and the keys of what is made of them."""

from dataclasses import dataclass

from voxmill.events import stages
from voxmill.events.config import EventExperiment, EventTrainingConfig, Toy
from voxmill.events.reader import EventItem
from voxmill.events.readings import Reading
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.planned_run import PlannedRun
from voxmill.sampling.event_batches import LANES
from voxmill.tasks.events import Events

# The least number of pieces that each lane's shuffle buffer mixes.
PIECES_POOLED = 8


@dataclass(frozen=True)
class PlannedEvents:
    """A dataset of events, as a list of spans of rows in files."""

    name: str
    split: str
    items: list[EventItem]
    columns: list[str]
    """The columns of interest that all of the dataset's tables have."""
    toy: Toy | None = None
    where: str | None = None
    """The condition that its events meet. A toy generates only such events, so its item has no cut."""

    @property
    def rows(self) -> int:
        """The number of events."""
        return sum(item.rows for item in self.items)

    def key(self) -> str:
        """Return a hash of the files of all inputs, and of the rows that are used."""
        spans = []
        for item in self.items:
            identities = {name: file.identity for name, file in item.files.items()}
            spans.append([identities, *item.selection])
        return digest(spans)

    def truth_key(self) -> str:
        """Return a hash of the events by the files of the first input, so a run with one more input has the same."""
        return digest([[next(iter(item.files.values())).identity, *item.selection] for item in self.items])

    def targets_key(self, task: Events) -> str:
        """Return the key of the dataset's stored truths."""
        return stages.targets.key(task.target_settings(), self.key())


@dataclass(frozen=True)
class EventRun(PlannedRun):
    """A planned run on events."""

    settings: EventExperiment
    datasets: dict[str, PlannedEvents]
    readings: dict[str, Reading]
    """How each input is read, by its name, in the order of the inputs."""

    def of_splits(self, *splits: str) -> list[PlannedEvents]:
        """Return the run's datasets of those splits."""
        return of_splits(self.datasets, self.settings, *splits)


def of_splits(datasets: dict[str, PlannedEvents], settings: EventExperiment, *splits: str) -> list[PlannedEvents]:
    """Return the datasets of those splits. They are in the config's order only if nothing is shuffled."""
    chosen = [dataset for dataset in datasets.values() if dataset.split in splits]
    return sorted(chosen, key=PlannedEvents.key) if settings.training.shuffle else chosen


def sums_key(item: EventItem, name: str, reading: Reading) -> str:
    """Return the key of an item's sums for the input `name`, which give its mean image or standardise its hits."""
    return stages.sums.key(item.files[name].identity, *item.selection, reading.as_stored())


def piece_bytes(training: EventTrainingConfig) -> int:
    """Return the most bytes that are read at once, so that each lane's shuffle buffer mixes several pieces."""
    return training.shuffle_mib * 2**20 // (LANES * PIECES_POOLED)
