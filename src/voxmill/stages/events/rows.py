"""A run's events and truths, as batches for training and validation."""

import math

import numpy as np

from voxmill.events.reader import Reader
from voxmill.planning.events.plan import piece_bytes
from voxmill.sampling.batch import Batch
from voxmill.sampling.order import Order
from voxmill.sampling.rows import EventBatches
from voxmill.stages.events.work import EventContext

VALIDATION_EVENTS, VALIDATION_BYTES = 2048, 2**30


def open_rows(context: EventContext, positions: range, readers: int = 1, split: str = "train") -> EventBatches:
    """Those samples of each batch. `readers` processes will draw them: they share what fits in memory, or the cache."""
    training, datasets = context.settings.training, context.run.of_splits(split)
    items = [item for dataset in datasets for item in dataset.items]
    size, limit = sum(item.rows * item.row_bytes for item in items), training.memory_mib * 2**20
    reader = Reader(items, context.run.readings, piece_bytes(training), limit if size <= limit else limit // readers)
    if size <= limit and readers > 1:
        reader.load()
    pooled = max(training.shuffle_mib * 2**20 * len(reader) // size, 1) if training.shuffle else 0
    return EventBatches(
        reader,
        [(dataset.name, item.name) for dataset in datasets for item in dataset.items],
        {name: mean.astype(np.float32) for name, mean in context.means.items()},
        context.settings.task.targets(context.stored("truth", *datasets)),
        (context.stored("weight", *datasets) / context.configuration["mean_weight"]).astype(np.float32),
        Order(reader.lengths, training.batch, training.seed, pooled),
        positions,
    )


def validation_batches(context: EventContext) -> list[Batch]:
    rows = open_rows(context, range(0), split="validation")
    return list(map(rows.batch, held_back(context, rows)))


def held_back(context: EventContext, rows: EventBatches) -> list[np.ndarray]:
    """Each batch's numbers: of all events, or of as many as are allowed at even steps through all files."""
    at_once = context.settings.training.samples_at_once
    event_bytes = 4 * sum(math.prod(reading.shape) for reading in context.run.readings.values())
    count = max(min(rows.order.rows, VALIDATION_EVENTS, VALIDATION_BYTES // event_bytes), 1)
    # Steps that are exactly even could fall in with a rhythm of the classes.
    steps = np.arange(count + 1) * rows.order.rows // count
    return np.split(np.random.default_rng(0).integers(steps[:-1], steps[1:]), range(at_once, count, at_once))
