"""Planning of a run on events: from a point of the sweep to a run, its jobs, and a description of its datasets.

Planning also checks that the datasets agree and share no events, and holds some back for validation.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from voxmill.config.model import FROM_LABELS
from voxmill.errors import UserError, error_prefix, format_shape, suggest
from voxmill.events import stages
from voxmill.events.config import EventExperiment
from voxmill.events.discovery import listed_for_validation
from voxmill.events.headers import (
    InspectedEvents,
    check_same_shape,
    identical_inputs,
    inspect_events,
    longest,
    padded_inputs,
)
from voxmill.events.plan import EventRun, PlannedEvents, of_splits, piece_bytes, sums_key
from voxmill.events.reader import Cut, EventItem
from voxmill.events.readings import HitReading, Reading, hit_layouts
from voxmill.events.sizing import gpu_defaults
from voxmill.metrics.scorer import RESERVED_COLUMNS
from voxmill.pipeline.context import centre, mean_file
from voxmill.pipeline.hashing import HashCache
from voxmill.pipeline.jobs import JobGraph
from voxmill.pipeline.planned_run import (
    HELD_BACK,
    HELD_BACK_SUFFIX,
    RunFactory,
    check_training_data,
    hold_back_validation,
)
from voxmill.pipeline.sweep import SweepPoint
from voxmill.sampling.event_batches import LANES

# The version of the rules that derive settings. Raise it when they give other values for the same data.
DERIVATION_VERSION = 2
# The most values in one batch.
LARGEST_BATCH = 2**30
# The number of chunks that a batch should mix.
WELL_MIXED = 32
# Truths and predictions are held in memory, unlike the images.
MOST_ROWS = 10**8
PADDED_LISTS = (
    "{0} holds padded lists of hits, so it is not zero-centred. "
    "To learn from it as hits, give its `columns`, `position` and `where` in task.inputs.{0}."
)


class EventGraph(JobGraph):
    """The jobs of a run on events. Each method or property adds some if they are new, and gives their ids."""

    run: EventRun

    def add_main_jobs(self) -> list[str]:
        """Add the jobs from the data to the scores, and return those that draw the snapshots and that score."""
        return [self.add_for_run(stages.snapshots, [self.trained], [self.trained]), self.scored]

    def prepare(self, *datasets: PlannedEvents) -> list[str]:
        """Add a job for each of those datasets that is generated. The others need none."""
        toys = [dataset for dataset in datasets if dataset.toy]
        return [self.add_shared(stages.prepare, Path(toy.items[0].name), [], dataset=toy.name) for toy in toys]

    def targets(self, *splits: str) -> list[str]:
        """Add a job that stores the truths of each dataset of those splits."""
        jobs = []
        for dataset in self.run.of_splits(*splits):
            result = self.paths.targets(dataset.targets_key(self.run.settings.task))
            jobs.append(self.add_shared(stages.targets, result, self.prepare(dataset), dataset=dataset.name))
        return jobs

    def mean_image(self) -> str:
        """Add the jobs that make each input's mean image over the training events, and return the last."""
        sums = []
        for dataset in self.run.of_splits("train"):
            needs = self.prepare(dataset)
            for (number, item), name in itertools.product(enumerate(dataset.items), self.run.sums):
                result = self.paths.sums(sums_key(item, name, self.run.readings[name]))
                sums.append(self.add_shared(stages.sums, result, needs, dataset=dataset.name, role=name, item=number))
        return self.add_shared(centre, mean_file(self.run, self.paths), sums)

    @cached_property
    def trained(self) -> str:
        """The job that trains the run to its end."""
        configuration = self.paths.configuration(self.run.configuration)
        needs = [self.add_shared(stages.configure, configuration, self.targets("train"))]
        # A fault in the test data's truths should show before training, too.
        needs += self.targets("train", "validation", "test")
        needs += self.prepare(*self.run.of_splits("train", "validation"))
        if self.run.sums:
            needs.append(self.mean_image())
        self.add_for_run(stages.preview, needs, [self.run.key])
        return self.add_training(stages.train, needs)

    @cached_property
    def predicted(self) -> dict[str, str]:
        """By dataset, the job that predicts it."""
        jobs = {}
        for dataset in self.run.of_splits("validation", "test", "predict"):
            needs = [self.trained, *self.prepare(dataset)]
            jobs[dataset.name] = self.add_for_run(stages.predict, needs, [self.trained, dataset.key()], dataset.name)
        return jobs

    @cached_property
    def tuned(self) -> str:
        """The job that calibrates the uncertainties."""
        task = self.run.settings.task
        predicted = [self.predicted[dataset.name] for dataset in self.run.of_splits("validation")]
        depends_on = [predicted, task.calibrate, task.ranking, task.ids]
        return self.add_for_run(stages.tune, predicted + self.targets("validation"), depends_on)

    @cached_property
    def tabulated(self) -> dict[str, str]:
        """By dataset, the job that writes its table."""
        jobs = {}
        for name, predicted in self.predicted.items():
            dataset = self.run.datasets[name]
            files = [item.name for item in dataset.items]
            depends_on = [self.tuned, predicted, files, self.run.settings.prediction.keyed()]
            needs = [self.tuned, predicted, *self.prepare(dataset)]
            jobs[name] = self.add_for_run(stages.tabulate, needs, depends_on, name)
        return jobs

    @cached_property
    def scored(self) -> str:
        """The job that scores the run."""
        datasets = self.run.of_splits("validation", "test", "predict")
        tables = list(self.tabulated.values())
        needs = tables + self.targets("validation", "test") + self.prepare(*datasets)
        depends_on = [tables, [dataset.split for dataset in datasets], self.run.settings.task.against]
        return self.add_for_run(stages.score, needs, depends_on)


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

        training, validation = (of_splits(datasets, settings, split) for split in ("train", "validation"))
        items = [item for dataset in training for item in dataset.items]
        inputs = {name: reading.as_stored() for name, reading in readings.items()}
        keys = [[dataset.key() for dataset in split] for split in (training, validation)]
        sums = {name: sorted(sums_key(item, name, reading) for item in items) for name, reading in readings.items()}
        if data not in self.padded:
            self.padded[data] = [] if training[0].toy else padded_inputs(items[0], readings)
        uncentred = self.padded[data] if settings.training.zero_centre else []
        summed = readings.keys() - uncentred if settings.training.zero_centre else hit_layouts(readings).keys()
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
        datasets, readings, _ = self._plan_datasets(settings)
        events = sum(dataset.rows for dataset in datasets.values() if dataset.split == "train")
        return gpu_defaults(settings, readings, events)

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
    lists = {name: reading for name, reading in readings.items() if isinstance(reading, HitReading)}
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


def plan_event_datasets(
    inspected: list[InspectedEvents], hashes: HashCache
) -> tuple[dict[str, PlannedEvents], dict[str, Reading], list[str]]:
    """Return the datasets by name, how each input is read, and notes on what the config left open."""
    check_training_data(events.dataset.split for events in inspected)
    first = next(events for events in inspected if events.dataset.split == "train")
    for events in inspected:
        with error_prefix(key=f"datasets.{events.dataset.name}"):
            _check_like(events, first)
            if twins := next(identical_inputs(events), None):
                raise UserError(f"{' and '.join(twins)} are the same images. Give each its own files, or `array`.")
    datasets = {events.dataset.name: events.dataset for events in inspected}
    notes = [note for events in inspected if events.dataset.split != "train" for note in events.notes]
    _check_apart(list(datasets.values()), hashes)
    rows = sum(dataset.rows for dataset in datasets.values() if dataset.split != "predict")
    if rows > MOST_ROWS:
        raise UserError(
            f"they have {rows:,} events with truths, and the limit is {MOST_ROWS:,}. Give fewer.", "datasets"
        )
    datasets, split_notes = hold_back_validation(datasets, partial(_hold_back, hashes))
    of_training = [events.readings for events in inspected if events.dataset.split == "train"]
    return (
        datasets,
        {name: longest(readings[name] for readings in of_training) for name in first.readings},
        notes + split_notes,
    )


def _check_like(events: InspectedEvents, first: InspectedEvents) -> None:
    """Refuse a dataset whose inputs differ in name or shape from those of the first training dataset."""
    if events.readings.keys() != first.readings.keys():
        raise UserError(
            f"its inputs are {', '.join(events.readings)}, and those of {first.dataset.name} are "
            f"{', '.join(first.readings)}. Give all datasets the same."
        )
    for name in events.readings:
        check_same_shape(
            *((inspected.dataset.items[0].files[name], inspected.readings[name]) for inspected in (first, events))
        )


def _check_apart(datasets: list[PlannedEvents], hashes: HashCache) -> None:
    """Refuse rows that are used twice, except by two test datasets. A copy of a file counts as that file."""
    users = defaultdict(list)
    for dataset in datasets:
        if dataset.split == "predict":
            continue
        for item in dataset.items:
            for identity, file in {file.identity: file for file in item.files.values()}.items():
                users[identity].append((dataset, item, file))
    pairs = (pair for sharing in users.values() for pair in itertools.combinations(sharing, 2))
    for (dataset, item, file), (other, other_item, twin) in pairs:
        shared = range(max(item.start, other_item.start), min(item.stop, other_item.stop))
        may_share = dataset is not other and dataset.split == other.split == "test"
        if shared and not may_share and _any_passes_both(item, other_item, shared, hashes):
            is_copy = file.path.resolve() != twin.path.resolve()
            copy = f", as {file.path}, which is a copy of it" if is_copy else ""
            where = "in it twice" if dataset is other else f"also in {dataset.name} (split: {dataset.split})"
            way_out = "List it once." if dataset is other else "Take it out of one, or give each a `region` of its own."
            if dataset is not other and (item.cut or other_item.cut):
                way_out = "Give each a `where` that excludes the other's events, or a `region` of its own."
            if dataset.toy:
                way_out = "Give each toy a `seed` of its own."
            rows = f"rows {shared.start} to {shared.stop} of {twin.path}"
            raise UserError(f"{rows} are {where}{copy}. {way_out}", key=f"datasets.{other.name}")


def _any_passes_both(item: EventItem, other: EventItem, rows: range, hashes: HashCache) -> bool:
    """Tell whether an event in those rows passes the cuts of two items that share a file."""
    cuts = [cut for cut in (item.cut, other.cut) if cut]
    if not cuts:
        return True
    # A condition may end in a comment.
    both = Cut(cuts[0].table, " and ".join(f"({cut.condition}\n)" for cut in cuts))
    return replace(item, start=rows.start, stop=rows.stop, cut=both).counted(hashes).rows > 0


def _hold_back(hashes: HashCache, dataset: PlannedEvents, name: str) -> tuple[PlannedEvents, PlannedEvents, str] | None:
    """Split off the last rows of each file, since files are often of one class. They are the same with any cut."""
    kept = []
    held_back = []
    for item in dataset.items:
        border = item.stop - round(HELD_BACK * (item.stop - item.start))
        kept.append(replace(item, stop=border).counted(hashes))
        if border < item.stop:
            held_back.append(replace(item, start=border).counted(hashes))
    training = replace(dataset, items=[item for item in kept if item.rows])
    validation = replace(dataset, name=name, split="validation", items=[item for item in held_back if item.rows])
    if not training.items or not validation.items:
        return None
    count = f"{validation.rows:,} of {dataset.rows:,} events"
    return training, validation, f"the last fifth of each file of {dataset.name} ({count})"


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
