"""How an image is cut: into chunks that are read at once, blocks that are written at once, and coarser scales."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxmill.volumes.box import Box, Point, halve_to_fit
from voxmill.volumes.geometry import Geometry, fine_axes

# By the axes. A video is read a few frames at a time.
CHUNK = {"yx": (512, 512), "zyx": (64, 64, 64), "tyx": (4, 256, 256)}
# Each is a shard: one file of whole chunks, which has one writer.
BLOCK = {"yx": (2048, 2048), "zyx": (128, 256, 256), "tyx": (16, 768, 768)}
SMALLEST_SCALE, SCORED_WHOLE = 128, 2**24


class Scale(NamedTuple):
    shape: Point
    geometry: Geometry
    factors: Point
    """From the one before."""


def blocks(shape: Point, axes: str) -> list[Box]:
    return list(Box.of(shape).blocks(BLOCK[axes]))


def count_blocks(shape: Point, block: Point) -> int:
    return math.prod(math.ceil(side / length) for side, length in zip(shape, block))


def coarser_scales(shape: Point, geometry: Geometry) -> list[Scale]:
    """For viewers. Each halves the axes whose voxels are finest."""
    scales = []
    while max(shape[-2:]) > SMALLEST_SCALE:
        factors = tuple(2 if fine else 1 for fine in fine_axes(geometry.spacing))
        geometry = geometry.resampled([size * factor for size, factor in zip(geometry.voxel_size, factors)])
        shape = tuple(math.ceil(side / factor) for side, factor in zip(shape, factors))
        scales.append(Scale(shape, geometry, factors))
    return scales


def decoded_block(shape: Point, at_once: int, wanted: Sequence[int] | None) -> Point:
    """All of it, if that many voxels allow. Else half as many, which leaves room for the context.

    >>> decoded_block((900, 900, 900), 2**22, None), decoded_block((16, 900, 900), 2**22, None)
    ((128, 128, 128), (16, 256, 512))
    """
    if not wanted and math.prod(shape) > at_once:
        wanted = halve_to_fit([2 ** math.ceil(math.log2(side)) for side in shape], at_once // 2)
    return tuple(map(min, shape, wanted or shape))


def scored_block(shape: Point, axes: str) -> Point:
    """A video's frames stay whole."""
    if math.prod(shape) <= SCORED_WHOLE:
        return shape
    return (max(SCORED_WHOLE // math.prod(shape[1:]), 1), *shape[1:]) if axes == "tyx" else BLOCK[axes]
