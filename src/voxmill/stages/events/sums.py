"""The sum of one input's images in one file."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from voxmill.errors import UserError
from voxmill.events.files import EventItem
from voxmill.events.inputs import Hits, Images, check_finite
from voxmill.events.reader import piece_length
from voxmill.sampling.centring import Sum
from voxmill.stages.events.work import EventContext
from voxmill.stages.work import write_arrays

# About this much stays in the processor's cache between reading and adding.
BYTES_AT_ONCE = 2**23


def sums(context: EventContext, result: Path) -> None:
    item, reading = context.dataset.items[context.job.item], context.run.readings[context.job.role]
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
