"""The stages that come before training on events: `prepare`, `targets`, `configure` and `sums`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import UserError, error_prefix
from voxmill.events.balance import check_balance, check_mixing, class_factors, loss_weights
from voxmill.events.context import EventContext
from voxmill.events.hdf5 import Images, check_finite
from voxmill.events.reader import ROWS_AT_ONCE, EventItem, piece_length, warn_of_thinning
from voxmill.events.readings import BinnedHits, HitReading, ListedHits
from voxmill.events.toy import write_events
from voxmill.io import store
from voxmill.pipeline.context import write_arrays, write_configuration
from voxmill.sampling.centring import Sum
from voxmill.tasks._heads import Rows

# About this many bytes stay in the processor's cache between reading and adding.
BYTES_AT_ONCE = 2**23


def prepare(context: EventContext, result: Path) -> None:
    """Generate a toy detector's events. The user's own files are read in place, and need no preparation."""
    assert context.dataset.toy
    write_events(result, context.dataset.toy.events, context.dataset.toy.seed, context.dataset.where)


def targets(context: EventContext, result: Path) -> None:
    """Check the truths of one dataset, and store them once for all runs that share them."""
    task = context.run.settings.task
    dataset = context.dataset
    first = 0
    stored: dict[str, Any] = {}
    for item in dataset.items:
        for rows, columns in item.columns(task.table, task.learned_columns, task.matching_columns):
            with error_prefix(item.name, key=f"datasets.{dataset.name}"):
                arrays = task.truths(columns, rows)
            for name, values in arrays.items():
                shape = (dataset.rows, *values.shape[1:])
                chunks = (min(dataset.rows, ROWS_AT_ONCE), *values.shape[1:])
                if name not in stored:
                    stored[name] = store.create_array(result, name, shape=shape, dtype=values.dtype, chunks=chunks)
                stored[name][first : first + len(rows)] = values
            first += len(rows)


def configure(context: EventContext, result: Path) -> None:
    """Derive the task's `auto` settings and the weights' scale from the training events, and check their balance."""
    task = context.run.settings.task
    training = context.run.settings.training
    datasets = sorted(context.run.of_splits("train"), key=lambda dataset: dataset.key())
    truth = context.stored("truth", *datasets)
    derived = {f"task.{name}": setting for name, setting in task.derive(truth).items()}
    weights = context.stored("weight", *datasets)
    if not weights.any():
        raise UserError(f"{task.weight} is 0 in all training events. Name another column.", key="task.weight")
    factors = class_factors(task, truth, weights)
    weights = loss_weights(task, truth, weights, factors)
    findings = check_balance(task, truth, weights)
    if not training.shuffle:
        check_mixing(task, context.stored("truth", *context.run.of_splits("train")), training.batch)
    write_configuration(context, result, derived, findings, mean_weight=float(weights.mean()), class_factors=factors)


def sums(context: EventContext, result: Path) -> None:
    """Write the sum and the number of one input's images in one file, or those of its hits and their squares."""
    item = context.dataset.items[context.job.item]
    name = context.job.role
    reading = context.run.readings[name]
    file = item.files[name]
    most_bytes = context.run.settings.training.centring_mib * 2**20
    with file.blamed(), file.open() as opened:
        if isinstance(reading, HitReading):
            summed = Sum.merge(_hit_moments(name, reading.open(opened), item, most_bytes))
            total = summed.total
        else:
            images = reading.open(opened)
            summed = Sum.merge(_add_up(images.read(rows), rows) for rows in _pieces(images, item, most_bytes))
            total = reading.channels_first(summed.total[None])[0]
            if reading.bins and not total.any():
                columns = " and ".join(column for column, _ in reading.bins)
                raise UserError(f"no hit lies within the bins of {columns}. Check task.inputs.{name}.bins.")
    write_arrays(result, {"total": total, "samples": summed.samples})


def _pieces(stored: Images | BinnedHits | ListedHits, item: EventItem, most_bytes: int) -> list[Rows]:
    """Return the pieces in which one input of an item is read."""
    one_input = replace(item, chunk=stored.chunk, row_bytes=stored.row_bytes)
    return item.pieces(piece_length(one_input, most_bytes, BYTES_AT_ONCE))


def _hit_moments(name: str, stored: ListedHits, item: EventItem, most_bytes: int) -> Iterator[Sum]:
    """Yield the moments of each piece of one input's hits, and then say how many events were thinned."""
    thinned = 0
    for rows in _pieces(stored, item, most_bytes):
        hits = stored.read(rows)
        thinned += hits.thinned_events
        yield hits.moments()
    warn_of_thinning(name, stored.reading, item, thinned)


def _add_up(images: np.ndarray, rows: Rows) -> Sum:
    """Return the sum of some images. They are searched for NaN and infinities only if the sum shows any."""
    with np.errstate(invalid="ignore"):
        part = Sum.of(images)
    if not np.isfinite(part.total).all():
        check_finite(images, rows)
    return part
