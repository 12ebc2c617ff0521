"""A toy detector's events. The user's own are read in place."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import UserError, error_prefix
from voxmill.events.context import EventContext
from voxmill.events.hdf5 import Hits, Images, check_finite
from voxmill.events.reader import ROWS_AT_ONCE, EventItem, piece_length
from voxmill.events.toy import write_events
from voxmill.io import store
from voxmill.pipeline.context import write_arrays, write_configuration
from voxmill.sampling.centring import Sum


def prepare(context: EventContext, result: Path) -> None:
    assert context.dataset.toy
    write_events(result, context.dataset.toy.events, context.dataset.toy.seed)


# The truths of one dataset, checked and stored once for all runs that share them.


def targets(context: EventContext, result: Path) -> None:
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


# What follows from the truths of the training events.


def configure(context: EventContext, result: Path) -> None:
    task = context.run.settings.task
    datasets = sorted(context.run.of_splits("train"), key=lambda dataset: dataset.key())
    truth = context.stored("truth", *datasets)
    derived = {f"task.{name}": found for name, found in task.derive(truth).items()}
    if not (mean_weight := float(context.stored("weight", *datasets).mean())):
        raise UserError(f"{task.weight} is 0 in all training events. Name another column.", key="task.weight")
    write_configuration(context, result, derived, list(task.balance(truth)), mean_weight=mean_weight)


# The sum of one input's images in one file.


# About this much stays in the processor's cache between reading and adding.
BYTES_AT_ONCE = 2**23


def sums(context: EventContext, result: Path) -> None:
    item = context.dataset.items[context.job.item]
    reading = context.run.readings[context.job.role]
    file = item.files[context.job.role]
    with file.blamed(), file.open() as opened:
        found = Sum.merge(_parts(reading.open(opened), item, context.run.settings.training.centring_mib * 2**20))
        if reading.bins and not found.total.any():
            columns = " and ".join(column for column, _ in reading.bins)
            raise UserError(f"no hit lies within the bins of {columns}. Check task.inputs.{context.job.role}.bins.")
    write_arrays(result, {"total": reading.channels_first(found.total[None])[0], "samples": found.samples})


def _parts(stored: Images | Hits, item: EventItem, most_bytes: int) -> Iterator[Sum]:
    own = replace(item, chunk=stored.chunk, row_bytes=stored.row_bytes)
    for rows in own.pieces(piece_length(own, most_bytes, BYTES_AT_ONCE)):
        yield _add_up(stored.read(rows.start, rows.stop), rows.start)


def _add_up(images: np.ndarray, start: int) -> Sum:
    with np.errstate(invalid="ignore"):
        part = Sum.of(images)
    if not np.isfinite(part.total).all():
        check_finite(images, start)
    return part
