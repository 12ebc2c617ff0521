"""The events of many files by consecutive numbers, read in pieces of whole chunks through one cache."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from voxmill.events.files import EventFile, EventItem
from voxmill.events.inputs import Hits, Images, Reading, check_finite

# A smaller read spends its time in Python.
LEAST_BYTES = 2**18
OPEN_AT_ONCE = 64


def piece_length(item: EventItem, most_bytes: int, least_bytes: int = LEAST_BYTES) -> int:
    """Whole chunks, unless one has more than those bytes."""
    chunks = math.ceil(min(least_bytes, most_bytes // 2) / (item.chunk * item.row_bytes))
    return max(min(chunks * item.chunk, most_bytes // item.row_bytes), 1)


class Reader:
    def __init__(
        self, items: Sequence[EventItem], readings: Mapping[str, Reading], piece_bytes: int, cache_bytes: int
    ) -> None:
        self.items, self.readings = items, readings
        cuts = [[piece.start for piece in item.pieces(piece_length(item, piece_bytes))] for item in items]
        self.item_of = np.repeat(np.arange(len(items)), list(map(len, cuts)))
        self.first_row = np.concatenate(cuts)
        self.lengths = np.concatenate([np.diff(own, append=item.stop) for own, item in zip(cuts, items)])
        self.firsts = self.lengths.cumsum() - self.lengths
        self.cache: LRUCache[int, dict[str, np.ndarray]] = LRUCache(cache_bytes, _size)
        self.opened: LRUCache[tuple, Images | Hits] = LRUCache(OPEN_AT_ONCE)

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"opened": LRUCache(OPEN_AT_ONCE)}

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each event's item, and its row in that item's files."""
        pieces, places = self._places(numbers)
        return self.item_of[pieces], self.first_row[pieces] + places

    def take(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Float32, with the channels first."""
        images = {name: np.empty((len(numbers), *own.shape), np.float32) for name, own in self.readings.items()}
        for position, (piece, place) in enumerate(zip(*(found.tolist() for found in self._places(numbers)))):
            for name, values in self._piece(piece).items():
                images[name][position] = values[place]
        return images

    def load(self) -> None:
        for piece in range(len(self.lengths)):
            self._piece(piece)
        self.opened.clear()

    def _places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pieces = np.searchsorted(self.firsts, numbers, side="right") - 1
        return pieces, numbers - self.firsts[pieces]

    def _piece(self, piece: int) -> dict[str, np.ndarray]:
        if (images := self.cache.get(piece)) is None:
            files, start = self.items[self.item_of[piece]].files, int(self.first_row[piece])
            images = {name: self._read(name, files[name], start, int(self.lengths[piece])) for name in self.readings}
            if _size(images) <= self.cache.maxsize:
                self.cache[piece] = images
        return images

    def _read(self, name: str, file: EventFile, start: int, length: int) -> np.ndarray:
        # HDF5's handles are not for a forked worker to share.
        reading, key = self.readings[name], (os.getpid(), name, file)
        with file.blamed():
            if key not in self.opened:
                self.opened[key] = reading.open(file.open())
            images = self.opened[key].read(start, start + length)
            check_finite(images, start)
        return reading.channels_first(images)


def _size(images: dict[str, np.ndarray]) -> int:
    return sum(values.nbytes for values in images.values())
