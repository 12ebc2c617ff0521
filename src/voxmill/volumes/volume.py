"""An array, in memory or on disk, with its geometry."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from cachetools import LRUCache

from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry


@dataclass(frozen=True)
class Volume:
    """A window onto `data`. Boxes and the geometry count from the window's corner."""

    data: Any
    geometry: Geometry
    window: Box

    @staticmethod
    def of(data: Any, geometry: Geometry) -> "Volume":
        return Volume(data, geometry, Box.of(data.shape[-geometry.ndim :]))

    @cached_property
    def shape(self) -> Point:
        return self.window.shape

    @cached_property
    def box(self) -> Box:
        return Box.of(self.shape)

    @property
    def channel_shape(self) -> Point:
        """`(channels,)`, or `()` where there is no channel axis."""
        return tuple(self.data.shape[: -self.geometry.ndim])

    @property
    def nbytes(self) -> int:
        return math.prod(self.channel_shape) * self.window.size * self.data.dtype.itemsize

    def crop(self, box: Box) -> "Volume":
        return Volume(self.data, self.geometry.moved(box.start), box.shift(self.window.start))

    def in_memory(self) -> "Volume":
        """The window alone: what lies around it is no longer there to read."""
        return replace(self, data=self.read(), window=self.box)

    def read(self, box: Box | None = None) -> np.ndarray:
        """A copy of the box, with zeros outside the window."""
        values = self.peek(box or self.box)
        return values if values.base is None else values.copy()

    def peek(self, box: Box) -> np.ndarray:
        """The same, but it may be the data themselves, and must not be written to."""
        if box.lies_within(self.shape) and isinstance(self.data, np.ndarray):
            return self.data[box.shift(self.window.start).index]
        inside = box & self.box
        values = np.zeros(self.channel_shape + box.shape, self.data.dtype)
        if inside.size:
            values[inside.relative_to(box).index] = self.data[inside.shift(self.window.start).index]
        return values

    def read_mirrored(self, box: Box) -> np.ndarray:
        """The box, with the window's mirror image outside the window."""
        if box.lies_within(self.shape):
            return self.read(box)
        places = [_mirrored(np.arange(a, b), side) for a, b, side in zip(box.start, box.stop, self.shape)]
        needed = Box(tuple(int(p.min()) for p in places), tuple(int(p.max()) + 1 for p in places))
        values = self.read(needed)
        for axis, place in enumerate(places, start=-len(places)):
            values = values.take(place - place.min(), axis)
        return values

    def read_with_context(self, box: Box) -> np.ndarray:
        """The box, continued past the window by the data around it, and past the data by their mirror image."""
        return Volume.of(self.data, self.geometry).read_mirrored(box.shift(self.window.start))

    def write(self, box: Box, values: np.ndarray) -> None:
        self.data[box.shift(self.window.start).index] = values


def _mirrored(places: np.ndarray, side: int) -> np.ndarray:
    places = places % (2 * side)
    return np.minimum(places, 2 * side - 1 - places)


# Arrays on disk, read by chunk through one cache of bounded size.


class ChunkCache:
    """It holds at most `limit` bytes, and drops the chunks that were not used for longest."""

    def __init__(self, limit: int, chunk: Point) -> None:
        self.chunk = chunk
        self.arrays = 0
        self.held: LRUCache[tuple[int, Point], np.ndarray] = LRUCache(limit, attrgetter("nbytes"))

    def through(self, volume: Volume) -> Volume:
        self.arrays += 1
        return replace(volume, data=_Cached(volume.data, volume.data.shape, volume.data.dtype, self, self.arrays))


@dataclass(frozen=True)
class _Cached:
    data: Any
    shape: Point
    dtype: np.dtype
    cache: ChunkCache
    number: int

    def __getitem__(self, index: tuple) -> np.ndarray:
        box = Box(tuple(s.start for s in index[1:]), tuple(s.stop for s in index[1:]))
        sides = self.cache.chunk
        values = np.empty(self.shape[: -len(sides)] + box.shape, self.dtype)
        first = tuple(start // side * side for start, side in zip(box.start, sides))
        for part in Box(first, box.stop).blocks(sides):
            chunk = Box.of(sides).shift(part.start) & Box.of(self.shape[-len(sides) :])
            shared = part & box
            values[shared.relative_to(box).index] = self._read(chunk)[shared.relative_to(chunk).index]
        return values

    def _read(self, chunk: Box) -> np.ndarray:
        held = self.cache.held
        key = (self.number, chunk.start)
        if (values := held.get(key)) is None:
            values = self.data[chunk.index]
            if values.nbytes <= held.maxsize:
                held[key] = values
        return values
