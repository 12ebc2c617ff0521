"""Planning of a run on events: from a point of the sweep to a run, and a description of its datasets."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

from voxmill.config.model import FROM_LABELS
from voxmill.errors import UserError, format_shape, suggest
from voxmill.events import stages
from voxmill.events.augment import check_augment
from voxmill.events.config import EventExperiment
from voxmill.events.discovery import listed_for_validation
from voxmill.events.headers import InspectedEvents, inspect_events, padded_inputs
from voxmill.events.plan import EventRun, PlannedEvents, of_splits, piece_bytes, sums_key
from voxmill.events.readings import HitReading, Reading, hit_readings
from voxmill.events.sizing import gpu_defaults
from voxmill.events.splits import plan_event_datasets
from voxmill.metrics.scorer import RESERVED_COLUMNS
from voxmill.pipeline.planned_run import HELD_BACK_SUFFIX, RunFactory
from voxmill.pipeline.sweep import SweepPoint
from voxmill.sampling.event_batches import LANES

# The version of the rules that derive settings. Raise it when they give other values for the same data.
DERIVATION_VERSION = 2
# The most values in one batch.
LARGEST_BATCH = 2**30
# The number of chunks that a batch should mix.
WELL_MIXED = 32
PADDED_LISTS = (
    "{0} holds padded lists of hits, so it is not zero-centred. "
    "To learn from it as hits, give its `columns`, `position` and `where` in task.inputs.{0}."
)


class EventPlanner:
    """The planner of runs on events. It reads each header once, however many runs there are."""

    def __init__(self, run_factory: RunFactory) -> None:
        self.run_factory = run_factory
        self.ranked = set[str]()
        self.padded: dict[str, list[str]] = {}
        self.planned: dict[str, tuple[dict[str, PlannedEvents], dict[str, Reading], list[str]]] = {}

    def plan(self, settings: EventExperiment, point: SweepPoint) -> tuple[EventRun, list[str]]:
        """Return the run for a point of the sweep, and notes on its datasets."""
        if point.fold:
            self.pooled(settings, point)
        task = settings.task
        run_factory = self.run_factory
        data = _describe_data(settings)
        datasets, readings, notes = self._plan_datasets(settings)
        _check_names(settings, readings)
        _check_network(settings, readings)
        _check_batch(settings, readings)
        if settings.training.augment:
            check_augment(settings.training.augment, task, readings)

        training, validation = (of_splits(datasets, settings, split) for split in ("train", "validation"))
        items = [item for dataset in training for item in dataset.items]
        inputs = {name: reading.as_stored() for name, reading in readings.items()}
        keys = [[dataset.key() for dataset in split] for split in (training, validation)]
        sums = {name: sorted(sums_key(item, name, reading) for item in items) for name, reading in readings.items()}
        if data not in self.padded:
            self.padded[data] = [] if training[0].toy else padded_inputs(items[0], readings)
        uncentred = self.padded[data] if settings.training.zero_centre else []
        summed = readings.keys() - uncentred if settings.training.zero_centre else hit_readings(readings).keys()
        notes = notes + [PADDED_LISTS.format(name) for name in uncentred]
        also_keyed = {"uncentred": uncentred} if uncentred else {}
        # Events that are not shuffled are checked for how well they mix.
        order = [] if settings.training.shuffle else [keys[0], settings.training.batch]
        run = EventRun(
            **run_factory.common_fields(
                point, run_factory.key(stages.train, point, also_keyed, inputs, DERIVATION_VERSION, task.version, *keys)
            ),
            configuration=stages.configure.key(
                sorted(dataset.targets_key(task) for dataset in training), task.keyed(), DERIVATION_VERSION, *order
            ),
            sums={name: keys for name, keys in sums.items() if name in summed},
            datasets=datasets,
            readings=readings,
        )
        size = sum(item.rows * item.row_bytes for item in items)
        mixed = settings.training.shuffle_mib * 2**20
        widest = max(items, key=lambda item: item.chunk * item.row_bytes)
        if widest.chunk * widest.row_bytes > piece_bytes(settings.training):
            notes = [
                *notes,
                f"The chunks of {widest.name} span {widest.chunk:,} events, too many to shuffle whole, so each is "
                "decompressed several times an epoch. Raise training.shuffle_mib, or save it with fewer in a chunk.",
            ]
        elif size > mixed and widest.chunk * widest.row_bytes * LANES * WELL_MIXED > mixed:
            notes = [
                *notes,
                f"A batch mixes fewer than {WELL_MIXED} chunks of {widest.name}. If files are of one class each, "
                "raise training.shuffle_mib, or save them with fewer events in a chunk.",
            ]
        self.ranked.add(task.heads[task.ranking.partition("/")[2]].model_dump_json(include={"column", "log"}))
        if len(self.ranked) > 1:
            notes = [
                *notes,
                "The runs are ranked by errors in different units. Compare them by another head, with task.rank_by.",
            ]
        return run, notes

    def builds_on(self, point: SweepPoint) -> None:
        """Return nothing, since no run on events needs another."""

    def pooled(self, settings: EventExperiment, point: SweepPoint) -> NoReturn:
        """Refuse folds."""
        raise UserError("these are for images. Remove it, and repeat runs with `sweep.seeds`.", key="sweep.folds")

    def gpu_defaults(self, settings: EventExperiment) -> dict[str, Any]:
        """Return the `gpu` preset's values for those settings and their data, by dotted key."""
        _, readings, _ = self._plan_datasets(settings)
        return gpu_defaults(settings, readings, self._count_training_events(settings))

    def iterations_for_epochs(self, settings: EventExperiment) -> int | None:
        """Return the fewest iterations that make up `training.epochs`, if those are given."""
        training = settings.training
        if not training.epochs:
            return None
        return math.ceil(max(round(training.epochs * self._count_training_events(settings)), 1) / training.batch)

    def _count_training_events(self, settings: EventExperiment) -> int:
        datasets, _, _ = self._plan_datasets(settings)
        return sum(dataset.rows for dataset in datasets.values() if dataset.split == "train")

    def _plan_datasets(
        self, settings: EventExperiment
    ) -> tuple[dict[str, PlannedEvents], dict[str, Reading], list[str]]:
        data = _describe_data(settings)
        if data not in self.planned:
            self.planned[data] = plan_event_datasets(list(self._inspect(settings)), self.run_factory.hashes)
        return self.planned[data]

    def _inspect(self, settings: EventExperiment) -> Iterator[InspectedEvents]:
        validated = any(section.split == "validation" for section in settings.datasets.values())
        known = settings.task, self.run_factory.paths, self.run_factory.hashes
        for name, section in settings.datasets.items():
            yield inspect_events(name, section, *known)
            held_back = name + HELD_BACK_SUFFIX
            is_free = held_back not in settings.datasets
            if not validated and is_free and (listed := listed_for_validation(section)):
                yield inspect_events(held_back, listed, *known)


def _describe_data(settings: EventExperiment) -> str:
    """Return a text that is the same for all runs that read the same events in the same way."""
    return settings.model_dump_json(include={"datasets", "task"})


def _check_names(settings: EventExperiment, readings: dict[str, Reading]) -> None:
    arrays = [array for name, reading in readings.items() for array in reading.arrays(name)]
    for name in readings:
        if arrays.count(name) > 1:
            raise UserError("an input of hits has an array of this name. Choose another.", key=f"task.inputs.{name}")
    for name in settings.task.heads:
        if name in arrays or RESERVED_COLUMNS.fullmatch(name):
            user = "an input" if name in arrays else "a column of history.csv"
            raise UserError(f"{user} has such a name. Choose another.", key=f"task.heads.{name}")
    provided = [*arrays, *FROM_LABELS[1:]]
    for name in settings.model.inputs.values():
        if isinstance(name, str) and name not in provided:
            raise UserError(f'no dataset provides "{name}". {suggest(name, provided)}', key="model.inputs")


def _check_network(settings: EventExperiment, readings: dict[str, Reading]) -> None:
    """Refuse a built-in network that does not suit the inputs."""
    model = settings.model
    lists = hit_readings(readings)
    if model.kind == "cnn" and lists:
        raise UserError(
            f"cnn takes images, and {min(lists)} is a list of hits. Remove this, or give that input `bins`.",
            "model.kind",
        )
    if not lists and (model.kind == "edgeconv" or "neighbours" in model.keyed()):
        key = "model.kind" if model.kind == "edgeconv" else "model.neighbours"
        raise UserError("this is for lists of hits, and no input is one. Remove it, or an input's `bins`.", key)
    for name, reading in lists.items():
        if model.is_built_in and not reading.position:
            raise UserError(
                f"this is missing. Say which of {', '.join(reading.columns)} give a hit's place among its neighbours.",
                key=f"task.inputs.{name}.position",
            )


def _check_batch(settings: EventExperiment, readings: dict[str, Reading]) -> None:
    batch_size = settings.training.batch
    values = sum(math.prod(reading.shape) for reading in readings.values())
    if batch_size * values > LARGEST_BATCH:
        raise UserError(
            f"{batch_size} events of {values:,} values exceed {LARGEST_BATCH:,}. Give fewer.", key="training.batch_size"
        )


def describe_events(run: EventRun) -> list[str]:
    """Return a description of each of a run's datasets, and the length of an epoch, for the user."""
    epoch = sum(dataset.rows for dataset in run.of_splits("train")) / run.settings.training.batch
    return [*(_describe(run, dataset) for dataset in run.datasets.values()), f"  An epoch is {epoch:,.1f} iterations."]


def _describe(run: EventRun, dataset: PlannedEvents) -> str:
    count = len(dataset.items)
    files = "files" if count > 1 else "file"
    and_others = ", …" if count > 1 else ""
    lines = [f"  {dataset.name} ({dataset.split}): {dataset.rows:,} events in {count} {files}"]
    if dataset.where:
        lines[0] += f", where {dataset.where}"
    for name, reading in run.readings.items():
        source = "toy" if dataset.toy else dataset.items[0].files[name].path
        lines.append(f"    {name}: {source}/{reading.array} ({_describe_input(reading)}){and_others}")
    return "\n".join(lines)


def _describe_input(reading: Reading) -> str:
    if isinstance(reading, HitReading):
        neighbours = f"; neighbours by {', '.join(reading.axes)}" if reading.axes else ""
        return f"{reading.in_words()}; at most {reading.most_hits:,} hits an event{neighbours}"
    channels, *space = reading.shape
    facts = [format_shape(space), f"{channels} {'channels' if channels > 1 else 'channel'}"]
    if reading.bins:
        facts.append(f"hits binned by {' and '.join(column for column, _ in reading.bins)}")
    return ", ".join(facts)
