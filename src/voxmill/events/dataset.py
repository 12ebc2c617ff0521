"""A run's events and truths, as batches for training and validation."""

import math

import numpy as np

from voxmill.events.augment import symmetries_of
from voxmill.events.balance import loss_weights
from voxmill.events.context import EventContext
from voxmill.events.plan import piece_bytes
from voxmill.events.reader import Reader
from voxmill.events.readings import hit_layouts
from voxmill.sampling.batch import Batch
from voxmill.sampling.event_batches import EventBatches, Normalisation, Order

# Validation during training uses at most this many events, and at most this many bytes of them.
VALIDATION_EVENTS = 2048
VALIDATION_BYTES = 2**30


def open_rows(context: EventContext, positions: range, readers: int = 1, split: str = "train") -> EventBatches:
    """Return a source of the samples at those positions in each batch of a split.

    `readers` processes will draw from it. They share the events if these fit in memory, and else divide the cache.
    """
    training = context.settings.training
    datasets = context.run.of_splits(split)
    items = [item for dataset in datasets for item in dataset.items]
    size = sum(item.rows * item.row_bytes for item in items)
    limit = training.memory_mib * 2**20
    reader = Reader(items, context.run.readings, piece_bytes(training), limit if size <= limit else limit // readers)
    if size <= limit and readers > 1:
        reader.load()
    pooled = max(training.shuffle_mib * 2**20 * len(reader) // size, 1) if training.shuffle else 0
    task = context.settings.task
    truth = context.stored("truth", *datasets)
    weights = loss_weights(
        task, truth, context.stored("weight", *datasets), context.configuration.get("class_factors", {})
    )
    return EventBatches(
        reader,
        [(dataset.name, item.name) for dataset in datasets for item in dataset.items],
        Normalisation(context.means, hit_layouts(context.run.readings)),
        task.targets(truth),
        (weights / context.configuration["mean_weight"]).astype(np.float32),
        Order(reader.lengths, training.batch, training.seed, pooled),
        positions,
        symmetries_of(training.augment, task, context.run.readings, context.means) if training.augment else None,
    )


def validation_batches(context: EventContext) -> list[Batch]:
    """Return the fixed batches of validation events."""
    rows = open_rows(context, range(0), split="validation")
    return list(map(rows.batch, held_back(context, rows)))


def held_back(context: EventContext, rows: EventBatches) -> list[np.ndarray]:
    """Return the numbers of the events in each validation batch.

    These are all events, or as many as are allowed, at about even intervals through all files.
    """
    at_once = context.settings.training.samples_at_once
    event_bytes = 4 * sum(math.prod(reading.shape) for reading in context.run.readings.values())
    count = max(min(rows.order.rows, VALIDATION_EVENTS, VALIDATION_BYTES // event_bytes), 1)
    # Intervals that are exactly even could fall in with a rhythm of the classes.
    bounds = np.arange(count + 1) * rows.order.rows // count
    return np.split(np.random.default_rng(0).integers(bounds[:-1], bounds[1:]), range(at_once, count, at_once))
