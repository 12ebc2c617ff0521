"""What is known of an input before it is prepared."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from voxmill.config.schema import Phantom, Source
from voxmill.errors import UserError, by
from voxmill.planning.downloads import fetch
from voxmill.planning.identity import Identities
from voxmill.planning.keys import key
from voxmill.volumes.readers import locate, open_stored
from voxmill.volumes.readers.stored import Stored, decoding

LARGEST_PHANTOM = 2**24


@dataclass(frozen=True)
class Header:
    stored: Stored
    identity: str
    file: Path | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.data.shape)

    def __str__(self) -> str:
        return str(self.file or "the phantom")


def read_header(source: Source, downloads: Path, identities: Identities) -> Header:
    if source.url and source.sha256:
        file, array = fetch(source.url, source.sha256, downloads, identities), ""
    else:
        file, array = locate(Path(source.path or "").expanduser())
    with open_stored(file, source.array or array) as stored:
        shape, dtype = stored.data.shape, stored.data.dtype
        if dtype.kind not in "buif" or len(shape or ()) < 2 or 0 in shape:
            raise UserError(f"{file / stored.name} ({by(shape or ())}, {dtype}) is no image. Name another array.")
        with decoding(file):
            identity = identities.of(stored)
        return Header(replace(stored, data=np.broadcast_to(np.zeros((), dtype), shape)), identity, file)


def phantom_header(phantom: Phantom) -> Header:
    if math.prod(phantom.shape) > LARGEST_PHANTOM or min(phantom.shape) < 2:
        raise UserError(f"give a shape of at most {LARGEST_PHANTOM:,} voxels, and at least 2 along each axis.")
    stored = Stored(np.broadcast_to(0, phantom.shape), axes="zyx"[-len(phantom.shape) :])
    return Header(stored, key("phantom", phantom.model_dump()))
