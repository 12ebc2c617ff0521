"""Arrays on disk, read by chunk through one cache of bounded size."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
from cachetools import LRUCache

from voxmill.volumes.box import Box, Point
from voxmill.volumes.volume import Volume


class ChunkCache:
    """It holds at most `limit` bytes, and drops the chunks that were not used for longest."""

    def __init__(self, limit: int, chunk: Point) -> None:
        self.chunk, self.arrays = chunk, 0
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
        box, sides = Box(tuple(s.start for s in index[1:]), tuple(s.stop for s in index[1:])), self.cache.chunk
        values = np.empty(self.shape[: -len(sides)] + box.shape, self.dtype)
        first = tuple(start // side * side for start, side in zip(box.start, sides))
        for part in Box(first, box.stop).blocks(sides):
            chunk, shared = Box.of(sides).shift(part.start) & Box.of(self.shape[-len(sides) :]), part & box
            values[shared.relative_to(box).index] = self._read(chunk)[shared.relative_to(chunk).index]
        return values

    def _read(self, chunk: Box) -> np.ndarray:
        held, key = self.cache.held, (self.number, chunk.start)
        if (values := held.get(key)) is None:
            values = self.data[chunk.index]
            if values.nbytes <= held.maxsize:
                held[key] = values
        return values
