"""What a plan says of events."""

from dataclasses import asdict, dataclass

from voxmill.events import stages
from voxmill.events.config import EventExperiment, EventTrainingConfig, Toy
from voxmill.events.hdf5 import Reading
from voxmill.events.reader import EventItem
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.planned_run import PlannedRun
from voxmill.sampling.event_batches import LANES
from voxmill.tasks.events import Events

PIECES_POOLED = 8


@dataclass(frozen=True)
class PlannedEvents:
    name: str
    split: str
    items: list[EventItem]
    columns: list[str]
    """Those of interest that all its tables have."""
    toy: Toy | None = None

    @property
    def rows(self) -> int:
        return sum(item.rows for item in self.items)

    def key(self) -> str:
        return digest([[{n: file.identity for n, file in i.files.items()}, i.start, i.stop] for i in self.items])

    def truth_key(self) -> str:
        """The files of the first input stand for the events, so a run with one more input has the same."""
        return digest([[next(iter(item.files.values())).identity, item.start, item.stop] for item in self.items])

    def targets_key(self, task: Events) -> str:
        return stages.targets.key(task.target_settings(), self.key())


@dataclass(frozen=True)
class EventRun(PlannedRun):
    settings: EventExperiment
    datasets: dict[str, PlannedEvents]
    readings: dict[str, Reading]
    """By the inputs' names, in their order."""

    def of_splits(self, *splits: str) -> list[PlannedEvents]:
        return of_splits(self.datasets, self.settings, *splits)


def of_splits(datasets: dict[str, PlannedEvents], settings: EventExperiment, *splits: str) -> list[PlannedEvents]:
    """The config's order counts only where nothing is shuffled."""
    found = [dataset for dataset in datasets.values() if dataset.split in splits]
    return sorted(found, key=PlannedEvents.key) if settings.training.shuffle else found


def sums_key(item: EventItem, name: str, reading: Reading) -> str:
    return stages.sums.key(item.files[name].identity, item.start, item.stop, asdict(reading))


def piece_bytes(training: EventTrainingConfig) -> int:
    """The most that is read at once, so that each lane's pool mixes several pieces."""
    return training.shuffle_mib * 2**20 // (LANES * PIECES_POOLED)
