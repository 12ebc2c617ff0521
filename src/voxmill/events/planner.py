"""The jobs of a run on events."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from voxmill.config.model import FROM_LABELS
from voxmill.config.training import RESERVED_COLUMNS
from voxmill.errors import UserError, error_prefix, format_shape, suggest
from voxmill.events.config import EventExperiment
from voxmill.events.discovery import listed_for_validation
from voxmill.events.hdf5 import Reading
from voxmill.events.headers import InspectedEvents, check_same_shape, identical_inputs, inspect_events, padded_inputs
from voxmill.events.plan import EventRun, PlannedEvents, of_splits, piece_bytes, sums_key
from voxmill.pipeline.hashing import VERSIONS, key
from voxmill.pipeline.jobs import JobGraph
from voxmill.pipeline.planned_run import RunFactory
from voxmill.pipeline.stage import BASE_MB, TORCH_MB, VALUES_PER_MINUTE, ResourceEstimate, estimate_training
from voxmill.pipeline.sweep import SweepPoint
from voxmill.sampling.event_batches import LANES

BYTES_PER_ROW = 400
ROWS_PER_MINUTE = 2e6
BYTES_PER_MINUTE = 5e9


class EventGraph(JobGraph):
    run: EventRun

    def results(self) -> list[str]:
        run = self.run
        task = self.run.settings.task
        trained_on = run.of_splits("train")
        evaluated = run.of_splits("validation", "test", "predict")
        configured = self.shared("configure", self.paths.configuration(run.configuration), self.targets("train"))
        # A fault in the test data's truths should show before training, too.
        data = self.targets("train", "validation", "test") + self.prepare(*run.of_splits("train", "validation"))
        trained, pictures = self.train([configured, *data, *self.centre(self.sums(trained_on))])

        predicted = {
            d.name: self.derived("predict", [trained, *self.prepare(d)], [trained, d.key()], d.name) for d in evaluated
        }
        tuned_on = [predicted[dataset.name] for dataset in run.of_splits("validation")]
        tuned = self.derived(
            "tune", tuned_on + self.targets("validation"), [tuned_on, task.calibrate, task.ranking, task.ids]
        )
        tables = [
            self.derived(
                "tabulate",
                [tuned, predicted[d.name], *self.prepare(d)],
                [tuned, predicted[d.name], [item.name for item in d.items], run.settings.prediction.keyed()],
                d.name,
            )
            for d in evaluated
        ]
        truths = self.targets("validation", "test") + self.prepare(*evaluated)
        return [pictures, self.derived("score", tables + truths, [tables, [d.split for d in evaluated], task.against])]

    def loads(self, stage: str, dataset: str = "", role: str = "", item: int = 0) -> list[ResourceEstimate]:
        run = self.run
        training = self.run.settings.training
        values = sum(math.prod(reading.shape) for reading in run.readings.values())
        if stage == "sums":
            summed = run.datasets[dataset].items[item]
            return [
                ResourceEstimate(summed.rows * summed.row_bytes / BYTES_PER_MINUTE, BASE_MB + 2 * training.centring_mib)
            ]
        rows = sum(own.rows for own in run.datasets.values() if own.name == dataset or not dataset)
        if stage == "train":
            return [estimate_training(training, values, rows * (4 * values + BYTES_PER_ROW))]
        if stage == "predict":
            return [
                ResourceEstimate(
                    rows * values / VALUES_PER_MINUTE, estimate_training(training, values, 0).mem_mb + BASE_MB
                )
            ]
        return [ResourceEstimate(rows / ROWS_PER_MINUTE, TORCH_MB + rows * BYTES_PER_ROW // 2**20)]

    def prepare(self, *datasets: PlannedEvents) -> list[str]:
        """Only generated events need it."""
        return [self.shared("prepare", Path(d.items[0].name), [], dataset=d.name) for d in datasets if d.toy]

    def targets(self, *splits: str) -> list[str]:
        task = self.run.settings.task
        return [
            self.shared("targets", self.paths.targets(d.targets_key(task)), self.prepare(d), dataset=d.name)
            for d in self.run.of_splits(*splits)
        ]

    def sums(self, datasets: list[PlannedEvents]) -> list[str]:
        return [
            self.shared(
                "sums",
                self.paths.sums(sums_key(item, name, self.run.readings[name])),
                self.prepare(d),
                dataset=d.name,
                role=name,
                item=number,
            )
            for d in datasets
            for number, item in enumerate(d.items)
            for name in self.run.sums
        ]


# A point of a sweep on events, as a run.


LARGEST_BATCH = 2**30
WELL_MIXED = 32


class EventPlanner:
    """It reads each header once, however many runs there are."""

    graph = EventGraph

    def __init__(self, run_factory: RunFactory) -> None:
        self.run_factory = run_factory
        self.ranked = set[str]()
        self.padded: dict[str, list[str]] = {}
        self.planned: dict[str, tuple[dict[str, PlannedEvents], dict[str, Reading], list[str]]] = {}

    def plan(self, settings: EventExperiment, point: SweepPoint) -> tuple[EventRun, list[str]]:
        """With notes on its datasets."""
        task = settings.task
        run_factory = self.run_factory
        if (data := settings.model_dump_json(include={"datasets", "task"})) not in self.planned:
            self.planned[data] = plan_event_datasets(list(self._inspect(settings)))
        datasets, readings, notes = self.planned[data]
        _check_names(settings, readings)
        _check_batch(settings, readings)

        training, validation = (of_splits(datasets, settings, split) for split in ("train", "validation"))
        items = [item for dataset in training for item in dataset.items]
        inputs = {name: asdict(reading) for name, reading in readings.items()}
        keys = [[dataset.key() for dataset in split] for split in (training, validation)]
        sums = {name: sorted(sums_key(item, name, reading) for item in items) for name, reading in readings.items()}
        if data not in self.padded:
            self.padded[data] = [] if training[0].toy else padded_inputs(items[0], readings)
        uncentred = self.padded[data] if settings.training.zero_centre else []
        sums = {name: keys for name, keys in sums.items() if name not in uncentred}
        notes = notes + [f"{name} holds padded lists of hits, so it is not zero-centred." for name in uncentred]
        also = {"uncentred": uncentred} if uncentred else {}
        run = EventRun(
            **run_factory.fields(point, run_factory.key(point, also, inputs, VERSIONS["auto"], task.version, *keys)),
            configuration=key(
                "configure", sorted(d.targets_key(task) for d in training), task.keyed(), VERSIONS["auto"]
            ),
            sums=sums if settings.training.zero_centre else {},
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
        apart = "The runs are ranked by errors in different units. Compare them by another head, with task.rank_by."
        return run, notes + [apart] * (len(self.ranked) > 1)

    def _inspect(self, settings: EventExperiment) -> Iterator[InspectedEvents]:
        validated = any(section.split == "validation" for section in settings.datasets.values())
        known = settings.task, self.run_factory.paths, self.run_factory.hashes
        for name, section in settings.datasets.items():
            yield inspect_events(name, section, *known)
            held_back = f"{name}_validation"
            is_free = f"{name}_validation" not in settings.datasets
            if not validated and is_free and (listed := listed_for_validation(section)):
                yield inspect_events(held_back, listed, *known)


def _check_names(settings: EventExperiment, readings: dict[str, Reading]) -> None:
    for name in settings.task.heads:
        if name in readings or RESERVED_COLUMNS.fullmatch(name):
            user = "an input" if name in readings else "a column of history.csv"
            raise UserError(f"{user} has such a name. Choose another.", key=f"task.heads.{name}")
    provided = [*readings, *FROM_LABELS[1:]]
    for name in {source for source in settings.model.inputs.values() if isinstance(source, str)} - set(provided):
        raise UserError(f'no dataset provides "{name}". {suggest(name, provided)}', key="model.inputs")


def _check_batch(settings: EventExperiment, readings: dict[str, Reading]) -> None:
    batch_size = settings.training.batch
    values = sum(math.prod(own.shape) for own in readings.values())
    if batch_size * values > LARGEST_BATCH:
        raise UserError(
            f"{batch_size} events of {values:,} values exceed {LARGEST_BATCH:,}. Give fewer.", key="training.batch_size"
        )


# Datasets of events: that they agree, that they are apart, and what is held back for validation.


HELD_BACK = 1 / 5
# Truths and predictions are held in memory, unlike the images.
MOST_ROWS = 10**8


def plan_event_datasets(found: list[InspectedEvents]) -> tuple[dict[str, PlannedEvents], dict[str, Reading], list[str]]:
    """With the inputs, and notes on what the config left open."""
    if not (training := [one for one in found if one.dataset.split == "train"]):
        raise UserError("none is for training. Give one `split: train`.", key="datasets")
    for one in found:
        with error_prefix(key=f"datasets.{one.dataset.name}"):
            _check_like(one, training[0])
            for first, second in identical_inputs(one):
                raise UserError(f"{first} and {second} are the same images. Give each its own files, or `array`.")
    datasets = {one.dataset.name: one.dataset for one in found}
    notes = [note for one in found if one.dataset.split != "train" for note in one.notes]
    _check_apart(list(datasets.values()))
    if (rows := sum(dataset.rows for dataset in datasets.values() if dataset.split != "predict")) > MOST_ROWS:
        raise UserError(
            f"they have {rows:,} events with truths, and the limit is {MOST_ROWS:,}. Give fewer.", key="datasets"
        )

    if not any(dataset.split == "validation" for dataset in datasets.values()):
        for dataset, *_ in training:
            if (name := f"{dataset.name}_validation") in datasets:
                raise UserError("the held-back part needs this name. Rename the dataset.", key=f"datasets.{name}")
            datasets[dataset.name], datasets[name] = _hold_back(dataset, name)
            notes.append(
                f"No dataset is for validation, so the last fifth of each file of {dataset.name} "
                f"({datasets[name].rows:,} of {dataset.rows:,} events) is held back as {name}."
            )
    return datasets, training[0].readings, notes


def _check_like(ours: InspectedEvents, first: InspectedEvents) -> None:
    if ours.readings.keys() != first.readings.keys():
        raise UserError(
            f"its inputs are {', '.join(ours.readings)}, and those of {first.dataset.name} are "
            f"{', '.join(first.readings)}. Give all datasets the same."
        )
    for name in ours.readings:
        check_same_shape(*((one.dataset.items[0].files[name], one.readings[name]) for one in (first, ours)))


def _check_apart(datasets: list[PlannedEvents]) -> None:
    """A copy of a file is that file."""
    users = defaultdict(list)
    for dataset in datasets:
        for item in dataset.items if dataset.split != "predict" else ():
            for identity, file in {file.identity: file for file in item.files.values()}.items():
                users[identity].append((dataset, item, file))
    pairs = (pair for sharing in users.values() for pair in itertools.combinations(sharing, 2))
    for (one, ours, file), (other, theirs, twin) in pairs:
        shared = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
        if shared and (one is other or not one.split == other.split == "test"):
            copy = f", as {file.path}, which is a copy of it" * (file.path.resolve() != twin.path.resolve())
            where = "in it twice" if one is other else f"also in {one.name} (split: {one.split})"
            way_out = "List it once." if one is other else "Take it out of one, or give each a `region` of its own."
            if one.toy:
                way_out = "Give each toy a `seed` of its own."
            rows = f"rows {shared.start} to {shared.stop} of {twin.path}"
            raise UserError(f"{rows} are {where}{copy}. {way_out}", key=f"datasets.{other.name}")


def _hold_back(dataset: PlannedEvents, name: str) -> tuple[PlannedEvents, PlannedEvents]:
    """From each file, since files are often of one class."""
    cuts = [(item, item.stop - round(HELD_BACK * item.rows)) for item in dataset.items]
    if not (held := [replace(item, start=cut) for item, cut in cuts if cut < item.stop]):
        raise UserError("it is too small to split. Add a `split: validation` dataset.", key=f"datasets.{dataset.name}")
    kept = [replace(item, stop=cut) for item, cut in cuts]
    return replace(dataset, items=kept), replace(dataset, name=name, split="validation", items=held)


# Datasets of events in words.


def describe_events(run: EventRun) -> list[str]:
    epoch = sum(dataset.rows for dataset in run.of_splits("train")) / run.settings.training.batch
    return [*(_describe(run, dataset) for dataset in run.datasets.values()), f"  An epoch is {epoch:,.1f} iterations."]


def _describe(run: EventRun, dataset: PlannedEvents) -> str:
    count = len(dataset.items)
    lines = [f"  {dataset.name} ({dataset.split}): {dataset.rows:,} events in {count} file{'s' * (count > 1)}"]
    for name, reading in run.readings.items():
        channels, *space = reading.shape
        facts = [format_shape(space), f"{channels} channel{'s' * (channels > 1)}"]
        facts += [f"hits binned by {' and '.join(column for column, _ in reading.bins)}"] * bool(reading.bins)
        source = "toy" if dataset.toy else dataset.items[0].files[name].path
        lines.append(f"    {name}: {source}/{reading.array} ({', '.join(facts)}){', …' * (count > 1)}")
    return "\n".join(lines)
