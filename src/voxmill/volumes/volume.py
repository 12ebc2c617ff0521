"""An array, in memory or on disk, with its geometry, and a cache of bounded size for the chunks of those on disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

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
        """Return a volume whose window is the whole array."""
        return Volume(data, geometry, Box.of(data.shape[-geometry.ndim :]))

    @cached_property
    def shape(self) -> Point:
        """The window's shape, without channels."""
        return self.window.shape

    @cached_property
    def box(self) -> Box:
        """The whole window, as counted from its own corner."""
        return Box.of(self.shape)

    @property
    def channel_shape(self) -> Point:
        """The shape of the channel axis: `(channels,)`, or `()` where there is none."""
        return tuple(self.data.shape[: -self.geometry.ndim])

    @property
    def nbytes(self) -> int:
        """The bytes that the window takes in memory, with all its channels."""
        return math.prod(self.channel_shape) * self.window.size * self.data.dtype.itemsize

    def crop(self, box: Box) -> "Volume":
        """Return a volume whose window is that box of this one."""
        return Volume(self.data, self.geometry.moved(box.start), box.shift(self.window.start))

    def in_memory(self) -> "Volume":
        """Return a copy of the window alone in memory. What lies around it can then no longer be read."""
        return replace(self, data=self.read(), window=self.box)

    def read(self, box: Box | None = None) -> np.ndarray:
        """Return a copy of a box, by default of the whole window, with zeros outside the window."""
        values = self.peek(box or self.box)
        return values if values.base is None else values.copy()

    def peek(self, box: Box) -> np.ndarray:
        """Return a box as `read` does, but perhaps as a view of the data, which must not be written to."""
        if box.lies_within(self.shape) and box.size:
            return np.asarray(self.data[box.shift(self.window.start).index], self.data.dtype)
        inside = box & self.box
        values = np.zeros(self.channel_shape + box.shape, self.data.dtype)
        if inside.size:
            values[inside.relative_to(box).index] = self.data[inside.shift(self.window.start).index]
        return values

    def read_mirrored(self, box: Box) -> np.ndarray:
        """Return a box, with the window's mirror image outside the window."""
        if box.lies_within(self.shape):
            return self.read(box)
        places = [_mirrored(np.arange(start, stop), side) for start, stop, side in zip(box.start, box.stop, self.shape)]
        needed = Box(tuple(int(place.min()) for place in places), tuple(int(place.max()) + 1 for place in places))
        values = self.read(needed)
        for axis, place in enumerate(places, start=-len(places)):
            values = values.take(place - place.min(), axis)
        return values

    def read_with_context(self, box: Box) -> np.ndarray:
        """Return a box, continued past the window by the data around it, and past the data by their mirror image."""
        return Volume.of(self.data, self.geometry).read_mirrored(box.shift(self.window.start))

    def write(self, box: Box, values: np.ndarray) -> None:
        """Write values into a box of the window."""
        self.data[box.shift(self.window.start).index] = values


@dataclass(frozen=True)
class ComputedArray:
    """An array whose values a function gives for any box of its last axes, with all its channels."""

    shape: Point
    dtype: np.dtype
    read: Callable[[Box], np.ndarray]

    def __getitem__(self, index: tuple) -> np.ndarray:
        return self.read(Box(tuple(span.start for span in index[1:]), tuple(span.stop for span in index[1:])))


def _mirrored(places: np.ndarray, side: int) -> np.ndarray:
    """Reflect indices into an axis of that length."""
    places = places % (2 * side)
    return np.minimum(places, 2 * side - 1 - places)


class ChunkCache:
    """A cache of the chunks of arrays on disk. It holds at most `limit` bytes, and drops the least recently used."""

    def __init__(self, limit: int, chunk: Point) -> None:
        self.chunk = chunk
        self.arrays = 0
        # The benchmark for GPUs uses volumes, and runs without this package.
        from cachetools import LRUCache

        self.held: LRUCache[tuple[int, Point], np.ndarray] = LRUCache(limit, attrgetter("nbytes"))

    def through(self, volume: Volume) -> Volume:
        """Return a volume that reads the same data chunk by chunk through this cache."""
        self.arrays += 1
        return replace(volume, data=_Cached(volume.data, volume.data.shape, volume.data.dtype, self, self.arrays))


@dataclass(frozen=True)
class _Cached:
    """An array that is read through a `ChunkCache`, where `number` tells its chunks from those of other arrays."""

    data: Any
    shape: Point
    dtype: np.dtype
    cache: ChunkCache
    number: int

    def __getitem__(self, index: tuple) -> np.ndarray:
        box = Box(tuple(span.start for span in index[1:]), tuple(span.stop for span in index[1:]))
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
        values = held.get(key)
        if values is None:
            values = self.data[chunk.index]
            if values.nbytes <= held.maxsize:
                held[key] = values
        return values
