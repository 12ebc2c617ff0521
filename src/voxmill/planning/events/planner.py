"""A point of a sweep on events, as a run."""

import math
from collections.abc import Iterator
from dataclasses import asdict

from voxmill.config.events import EventExperiment
from voxmill.config.network import FROM_LABELS
from voxmill.errors import UserError, suggest
from voxmill.events.inputs import Reading
from voxmill.planning.events.datasets import plan_event_datasets
from voxmill.planning.events.graph import EventGraph
from voxmill.planning.events.headers import InspectedEvents, inspect_events, padded_inputs
from voxmill.planning.events.listing import listed_for_validation
from voxmill.planning.events.plan import EventRun, PlannedEvents, of_splits, piece_bytes, sums_key
from voxmill.planning.keys import VERSIONS, key
from voxmill.planning.run import RunFactory
from voxmill.planning.sweep import SweepPoint
from voxmill.sampling.order import LANES
from voxmill.training.columns import RESERVED_COLUMNS

LARGEST_BATCH, WELL_MIXED = 2**30, 32


class EventPlanner:
    """It reads each header once, however many runs there are."""

    graph = EventGraph

    def __init__(self, run_factory: RunFactory) -> None:
        self.run_factory, self.ranked = run_factory, set[str]()
        self.padded: dict[str, list[str]] = {}
        self.planned: dict[str, tuple[dict[str, PlannedEvents], dict[str, Reading], list[str]]] = {}

    def plan(self, settings: EventExperiment, point: SweepPoint) -> tuple[EventRun, list[str]]:
        """With notes on its datasets."""
        task, run_factory = settings.task, self.run_factory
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
        size, mixed = sum(item.rows * item.row_bytes for item in items), settings.training.shuffle_mib * 2**20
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
            held_back, is_free = f"{name}_validation", f"{name}_validation" not in settings.datasets
            if not validated and is_free and (listed := listed_for_validation(section)):
                yield inspect_events(held_back, listed, *known)


def _check_names(settings: EventExperiment, readings: dict[str, Reading]) -> None:
    for name in settings.task.heads:
        if name in readings or RESERVED_COLUMNS.fullmatch(name):
            user = "an input" if name in readings else "a column of history.csv"
            raise UserError(f"task.heads.{name}: {user} has such a name. Choose another.")
    provided = [*readings, *FROM_LABELS[1:]]
    for name in {source for source in settings.model.inputs.values() if isinstance(source, str)} - set(provided):
        raise UserError(f'model.inputs: no dataset provides "{name}". {suggest(name, provided)}')


def _check_batch(settings: EventExperiment, readings: dict[str, Reading]) -> None:
    batch_size, values = settings.training.batch, sum(math.prod(own.shape) for own in readings.values())
    if batch_size * values > LARGEST_BATCH:
        raise UserError(
            f"training.batch_size: {batch_size} events of {values:,} values exceed {LARGEST_BATCH:,}. Give fewer."
        )
