"""What is known of an input before it is prepared."""

import math
from dataclasses import dataclass, replace

import numpy as np

from voxmill.config.images.datasets import Phantom
from voxmill.errors import UserError, format_shape
from voxmill.planning.identity import HashCache
from voxmill.planning.keys import digest, key
from voxmill.volumes.box import Box, halve_to_fit
from voxmill.volumes.layout import Layout
from voxmill.volumes.readers import ArrayLocation
from voxmill.volumes.readers.stored import StoredArray, wrap_read_errors

LARGEST_PHANTOM = 2**24
VOXELS_COMPARED_AT_ONCE = 2**22


@dataclass(frozen=True)
class Header:
    stored: StoredArray
    identity: str
    origin: ArrayLocation | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.data.shape)

    def __str__(self) -> str:
        return str(self.origin or "the phantom")


def read_header(origin: ArrayLocation, hashes: HashCache) -> Header:
    with origin.open() as stored:
        shape, dtype, file = stored.data.shape, stored.data.dtype, origin.files[0]
        if dtype.kind not in "buif" or len(shape or ()) < 2 or 0 in shape:
            raise UserError(
                f"{file / stored.name} ({format_shape(shape or ())}, {dtype}) is no image. Name another array."
            )
        with wrap_read_errors(file):
            identity = hashes.of(stored)
        if origin.places:
            identity = digest(identity, origin.places)
        found = origin if origin.stacked else replace(origin, array=stored.name)
        return Header(replace(stored, data=np.broadcast_to(np.zeros((), dtype), shape)), identity, found)


def phantom_header(phantom: Phantom) -> Header:
    if math.prod(phantom.shape) > LARGEST_PHANTOM or min(phantom.shape) < 2:
        raise UserError(f"give a shape of at most {LARGEST_PHANTOM:,} voxels, and at least 2 along each axis.")
    stored = StoredArray(np.broadcast_to(0, phantom.shape), axes="zyx"[-len(phantom.shape) :])
    return Header(stored, key("phantom", phantom.model_dump()))


def without_idle_channels(header: Header, layout: Layout, hashes: HashCache) -> Layout:
    """Grey that was saved as RGB is one channel, and an alpha that is opaque throughout is none."""
    origin = header.origin
    if not origin or layout.channels not in (3, 4):
        return layout

    def count() -> str:
        is_grey = is_opaque = True
        with origin.open() as stored, wrap_read_errors(origin.files[0]):
            opaque = np.iinfo(stored.data.dtype).max if stored.data.dtype.kind in "iu" else 1
            for box in Box.of(layout.shape).blocks(halve_to_fit(layout.shape, VOXELS_COMPARED_AT_ONCE)):
                values = layout.read(stored.data, box)
                is_grey &= bool((values[1:3] == values[0]).all())
                is_opaque &= bool((values[3:] == opaque).all())
                if not is_opaque or (not is_grey and layout.channels == 3):
                    break
        return "4" if not is_opaque else "1" if is_grey else "3"

    used = int(hashes.fact(header.stored, f"{header.identity} {layout.stored_axes} {origin.as_ids}", count))
    return layout if used == layout.channels else replace(layout, picked=tuple(range(used)))
