"""One of the user's arrays, to a chunked OME-Zarr image with its geometry."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from voxmill.errors import UserError, about, by
from voxmill.planning.identity import stamp
from voxmill.planning.plan import Input, setting_of
from voxmill.stages.work import Work
from voxmill.volumes import store
from voxmill.volumes.box import Box
from voxmill.volumes.readers import open_stored
from voxmill.volumes.readers.stored import decoding

log = logging.getLogger(__name__)


def prepare(work: Work, result: Path) -> None:
    source = work.item.inputs[work.job.role]
    layout = source.layout
    convert = {"raw": _as_raw, "labels": _as_labels, "mask": _as_mask}.get(source.role, _as_further)
    with about(f"datasets.{work.job.dataset}.{setting_of(source.role)}: {source}"), _reading(source) as read:
        image = None
        for box in Box.of(layout.shape).blocks(store.BLOCK[len(layout.axes)]):
            values = convert(read(box))
            image = image or store.create_image(
                result, layout.channel_shape + layout.shape, values.dtype, source.geometry
            )
            image.write(box, values)
    log.debug("Wrote %s voxels of %s to %s.", by(layout.shape), source, work.job.shared)


@contextmanager
def _reading(source: Input) -> Iterator[Callable[[Box], np.ndarray]]:
    if source.phantom:
        from voxmill.synthetic.tissue import tissue

        raw, labels = tissue(source.phantom.shape, source.phantom.seed)
        yield lambda box: source.layout.read(raw if source.role == "raw" else labels, box)
        return

    file = source.file
    assert file
    with open_stored(file, source.array) as stored:

        def read(box: Box) -> np.ndarray:
            with decoding(file):
                return source.layout.read(stored.data, box)

        yield read
        # Else new content would be stored, for good, under the key of the old.
        if stamp(stored.content) != source.stamp:
            raise UserError("it changed after the jobs were planned. Call snakemake again.")


def _as_raw(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return values.astype(np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="))
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise UserError("it holds NaN or infinite values. Replace them, and give a `mask` that leaves them out.")
    return values.astype(np.float32)


def _as_further(values: np.ndarray) -> np.ndarray:
    converted = _as_raw(values).astype(np.float32)
    if values.dtype.kind in "iu" and (np.abs(converted) >= 2**24).any():
        raise UserError("it holds whole numbers from 2²⁴ up, which float32 would change. Save it with smaller ones.")
    return converted


def _as_labels(values: np.ndarray) -> np.ndarray:
    wrong = values < 0
    if values.dtype.kind == "f":
        wrong |= (values != np.floor(values)) | np.isinf(values)
    if wrong.any():
        raise UserError(f"it holds {values[wrong][0]}, which is no id. Labels are whole numbers from 0 up.")
    return values.astype(np.uint64)


def _as_mask(values: np.ndarray) -> np.ndarray:
    if np.isnan(values).any():
        raise UserError("it holds NaN. A mask is 0 where the labels are unknown, and any other number elsewhere.")
    return values != 0
