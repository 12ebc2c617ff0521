"""Reading events from many files: by consecutive numbers, in pieces of whole chunks, through one cache.

An item is a file for each input of the network, all with the same events in the same rows.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from cachetools import LRUCache

from voxmill.errors import UserError, error_prefix
from voxmill.events.hdf5 import Hits, Images, Reading, Table, check_finite
from voxmill.io.stored import wrap_read_errors

# The rows of a table that are read at once.
ROWS_AT_ONCE = 2**16
# The least size of a piece of images. A smaller read spends its time in Python.
LEAST_BYTES = 2**18
OPEN_AT_ONCE = 64


@dataclass(frozen=True)
class EventFile:
    """An HDF5 file of events, as planning found it."""

    path: Path
    identity: str
    """A hash of its content."""
    seen: tuple[int, int] | None = None
    """Its size and its time of modification when it was planned. A generated file has none."""

    def open(self) -> h5py.File:
        """Open the file for reading, unless it has changed since it was planned."""
        status = self.path.stat()
        if self.seen not in (None, (status.st_size, status.st_mtime_ns)):
            raise UserError("it changed after the jobs were planned. Call snakemake again.")
        return h5py.File(self.path, "r")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this file in any error from within, and turn errors of reading into a `UserError`."""
        with wrap_read_errors(self.path), error_prefix(self.path):
            yield


@dataclass(frozen=True)
class EventItem:
    """The rows from `start` up to `stop` of a set of files, one for each input."""

    files: dict[str, EventFile]
    start: int
    stop: int
    chunk: int
    """The most rows that any of the files decompresses at once."""
    row_bytes: int
    """The bytes that one event takes, over all inputs."""

    @property
    def rows(self) -> int:
        """The number of events."""
        return self.stop - self.start

    @property
    def name(self) -> str:
        """The path of the first input's file, which stands for the item."""
        return str(next(iter(self.files.values())).path)

    def pieces(self, length: int) -> list[range]:
        """Return the item's rows in ranges that are cut at multiples of that length, as chunks are."""
        cuts = [self.start, *range((self.start // length + 1) * length, self.stop, length), self.stop]
        return list(map(range, cuts, cuts[1:]))

    def columns(self, table: str, names: Sequence[str], compared: Sequence[str]) -> Iterator[tuple[range, dict]]:
        """Yield the columns `names` of a table piece by piece, each piece with its rows.

        Where several of the item's files have the table, the columns `compared` must agree among them.
        """
        for rows in self.pieces(ROWS_AT_ONCE):
            first_read: dict[str, tuple[EventFile, np.ndarray]] = {}
            for file in dict.fromkeys(self.files.values()):
                for name, values in _read(file, table, [*names, *compared], rows).items():
                    first, first_values = first_read.setdefault(name, (file, values))
                    if name not in compared or file == first:
                        continue
                    differs = _differs(values, first_values)
                    if differs.any():
                        raise UserError(
                            f"{first.path} and {file.path} differ in {name}, in row {rows[differs.argmax()]}, so they "
                            "are not of the same events. List the files of all inputs in the same order."
                        )
            yield rows, {name: first_read[name][1] for name in names}


def piece_length(item: EventItem, most_bytes: int, least_bytes: int = LEAST_BYTES) -> int:
    """Return how many rows to read at once: whole chunks, unless one chunk has more than `most_bytes`."""
    chunks = math.ceil(min(least_bytes, most_bytes // 2) / (item.chunk * item.row_bytes))
    return max(min(chunks * item.chunk, most_bytes // item.row_bytes), 1)


class Reader:
    """The images of the events of several items, by consecutive numbers from 0.

    Images are read in pieces of at most `piece_bytes`, and the pieces used last are kept, up to `cache_bytes`.
    """

    def __init__(
        self, items: Sequence[EventItem], readings: Mapping[str, Reading], piece_bytes: int, cache_bytes: int
    ) -> None:
        self.items = items
        self.readings = readings
        cuts = [[piece.start for piece in item.pieces(piece_length(item, piece_bytes))] for item in items]
        # For each piece: its item, its first row there, its length, and the number of its first event.
        self.item_of = np.repeat(np.arange(len(items)), list(map(len, cuts)))
        self.first_row = np.concatenate(cuts)
        self.lengths = np.concatenate([np.diff(starts, append=item.stop) for starts, item in zip(cuts, items)])
        self.firsts = self.lengths.cumsum() - self.lengths
        self.cache: LRUCache[int, dict[str, np.ndarray]] = LRUCache(cache_bytes, _size)
        self.opened: LRUCache[tuple, Images | Hits] = LRUCache(OPEN_AT_ONCE)

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"opened": LRUCache(OPEN_AT_ONCE)}

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each event's item, and its row in that item's files."""
        pieces, places = self._places(numbers)
        return self.item_of[pieces], self.first_row[pieces] + places

    def take(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Return those events' images by input, as float32 in the shape (events, channels, *space)."""
        images = {name: np.empty((len(numbers), *reading.shape), np.float32) for name, reading in self.readings.items()}
        pieces, places = self._places(numbers)
        for position, (piece, place) in enumerate(zip(pieces.tolist(), places.tolist())):
            for name, values in self._piece(piece).items():
                images[name][position] = values[place]
        return images

    def load(self) -> None:
        """Read all pieces into the cache, and let go of the open files."""
        for piece in range(len(self.lengths)):
            self._piece(piece)
        self.opened.clear()

    def _places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each event's piece, and its place within that piece."""
        pieces = np.searchsorted(self.firsts, numbers, side="right") - 1
        return pieces, numbers - self.firsts[pieces]

    def _piece(self, piece: int) -> dict[str, np.ndarray]:
        """Return a piece's images by input, from the cache if they are there."""
        if (images := self.cache.get(piece)) is None:
            files = self.items[self.item_of[piece]].files
            start = int(self.first_row[piece])
            images = {name: self._read(name, files[name], start, int(self.lengths[piece])) for name in self.readings}
            if _size(images) <= self.cache.maxsize:
                self.cache[piece] = images
        return images

    def _read(self, name: str, file: EventFile, start: int, length: int) -> np.ndarray:
        reading = self.readings[name]
        # A forked worker must not share its parent's HDF5 handles.
        key = (os.getpid(), name, file)
        with file.blamed():
            if key not in self.opened:
                self.opened[key] = reading.open(file.open())
            images = self.opened[key].read(start, start + length)
            check_finite(images, start)
        return reading.channels_first(images)


def _read(file: EventFile, table: str, names: list[str], rows: range) -> dict[str, np.ndarray]:
    """Return those of the columns `names` that a file's table has, or none if the file lacks the table."""
    with file.blamed(), file.open() as opened:
        if table not in opened:
            return {}
        stored = Table(opened[table])
        return stored.read((name for name in dict.fromkeys(names) if name in stored.columns), rows.start, rows.stop)


def _differs(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return where two columns differ. NaN equals NaN, and floats of different widths are compared as float32."""
    if values.dtype.kind == others.dtype.kind == "f" and values.dtype != others.dtype:
        values = values.astype(np.float32)
        others = others.astype(np.float32)
    return (values != others) & ((values == values) | (others == others))


def _size(images: dict[str, np.ndarray]) -> int:
    return sum(values.nbytes for values in images.values())
