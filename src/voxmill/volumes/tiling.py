"""How an image is cut up.

Chunks are read at once, and blocks are written at once. Coarser scales serve viewers. A video is cut into clips that
overlap by half.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from voxmill.volumes.box import Box, Point, halve_to_fit
from voxmill.volumes.geometry import Geometry, fine_axes

# The shape of a chunk, by the image's axes. A video is read a few frames at a time.
CHUNK = {"yx": (512, 512), "zyx": (64, 64, 64), "tyx": (4, 256, 256), "tzyx": (1, 64, 64, 64)}
# The shape of a block. Each block is one file of whole chunks (a shard, in Zarr's terms), which has one writer.
BLOCK = {"yx": (2048, 2048), "zyx": (128, 256, 256), "tyx": (16, 768, 768), "tzyx": (1, 128, 256, 256)}
# Coarser scales are added until neither y nor x is longer than this.
SMALLEST_SCALE = 128
# An image of at most this many voxels is scored in one piece.
SCORED_WHOLE = 2**24
# The fragments of blocks are first merged in groups with so many blocks along each side. Each level doubles that.
FIRST_GROUP_SIDE = 4


class Scale(NamedTuple):
    """One downsampled copy of an image."""

    shape: Point
    geometry: Geometry
    factors: Point
    """The factors by which it is downsampled from the scale before."""


class Clip(NamedTuple):
    """A run of frames that the network sees at once, and the layer that its prediction is stored in."""

    layer: int
    frames: range


@dataclass(frozen=True)
class Clips:
    """The clips of `length` frames that a video is cut into, which overlap by half.

    Each clip lies end to end with the next but one. So all fit in two layers, each of which is like a video.

    >>> [tuple(clip.frames) for clip in Clips(4).touching(range(4))]
    [(-2, -1, 0, 1), (0, 1, 2, 3), (2, 3, 4, 5)]
    """

    length: int

    @property
    def layers(self) -> int:
        """The number of layers: two, or one if a clip is a single frame."""
        return min(self.length, 2)

    def touching(self, frames: range) -> Iterator[Clip]:
        """Yield the clips that have any of these frames."""
        shifts = [0, self.length // 2][: self.layers]
        for start in range(frames.start - self.length + 1, frames.stop):
            if start % self.length in shifts:
                yield Clip(shifts.index(start % self.length), range(start, start + self.length))

    def through(self, frames: int) -> Iterator[tuple[Clip, range]]:
        """Yield the clips that a video needs, cut to fit it, each with the frames that it sees better than any other.

        >>> [(tuple(clip.frames), tuple(best)) for clip, best in Clips(4).through(5)]
        [((0, 1, 2, 3), (0, 1, 2)), ((2, 3, 4), (3, 4))]
        """
        clips = (clip for clip in self.touching(range(frames)) if clip.frames.start >= 0)
        clip = next(clips)
        first = 0
        while clip.frames.stop < frames:
            following = next(clips)
            middle = (following.frames.start + clip.frames.stop + 1) // 2
            yield clip, range(first, middle)
            clip = following
            first = middle
        yield Clip(clip.layer, range(clip.frames.start, frames)), range(first, frames)


def blocks(shape: Point, axes: str) -> list[Box]:
    """Return the blocks that an image of that shape is written in."""
    return list(Box.of(shape).blocks(BLOCK[axes]))


def count_blocks(shape: Point, block: Point) -> int:
    """Return how many blocks of the shape `block` tile an image."""
    return math.prod(block_grid(shape, block))


def block_grid(shape: Point, block: Point) -> Point:
    """Return how many blocks of the shape `block` lie along each axis of an image."""
    return tuple(math.ceil(side / length) for side, length in zip(shape, block))


def merged_groups(grid: Point) -> list[int]:
    """Return the number of groups at each level of merging a grid of blocks.

    >>> merged_groups((1, 4, 4)), merged_groups((8, 8, 9))
    ([1], [12, 2, 1])
    """
    counts: list[int] = []
    while not counts or counts[-1] > 1:
        counts.append(count_blocks(grid, (FIRST_GROUP_SIDE << len(counts),) * len(grid)))
    return counts


def coarser_scales(shape: Point, geometry: Geometry) -> list[Scale]:
    """Return the downsampled scales for viewers. Each halves the axes whose voxels are finest."""
    scales = []
    while max(shape[-2:]) > SMALLEST_SCALE:
        factors = tuple(2 if fine else 1 for fine in fine_axes(geometry.spacing))
        geometry = geometry.resampled([size * factor for size, factor in zip(geometry.voxel_size, factors)])
        shape = tuple(math.ceil(side / factor) for side, factor in zip(shape, factors))
        scales.append(Scale(shape, geometry, factors))
    return scales


def decoded_block(shape: Point, at_once: int, wanted: Sequence[int] | None) -> Point:
    """Return the shape of the blocks that an image is decoded in, unless another is `wanted`.

    It is the whole image if that has at most `at_once` voxels. Otherwise a block has half as many, which leaves room
    for the context.

    >>> decoded_block((900, 900, 900), 2**22, None), decoded_block((16, 900, 900), 2**22, None)
    ((128, 128, 128), (16, 256, 512))
    """
    if not wanted and math.prod(shape) > at_once:
        wanted = halve_to_fit([2 ** math.ceil(math.log2(side)) for side in shape], at_once // 2)
    return tuple(map(min, shape, wanted or shape))


def scored_block(shape: Point, axes: str) -> Point:
    """Return the shape of the blocks that an image is scored in. A video's frames stay whole."""
    if math.prod(shape) <= SCORED_WHOLE:
        return shape
    if axes != "tyx":
        return BLOCK[axes]
    frames = max(SCORED_WHOLE // math.prod(shape[1:]), 1)
    return (frames, *shape[1:])
