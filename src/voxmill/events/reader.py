"""Files of events: those that have the same rows, and opening one."""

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

ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class EventFile:
    path: Path
    identity: str
    seen: tuple[int, int] | None = None
    """Its size and time when it was planned. A generated file has none."""

    def open(self) -> h5py.File:
        status = self.path.stat()
        if self.seen not in (None, (status.st_size, status.st_mtime_ns)):
            raise UserError("it changed after the jobs were planned. Call snakemake again.")
        return h5py.File(self.path, "r")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with wrap_read_errors(self.path), error_prefix(self.path):
            yield


@dataclass(frozen=True)
class EventItem:
    """The rows from `start` to `stop` of a file for each input."""

    files: dict[str, EventFile]
    start: int
    stop: int
    chunk: int
    """The most rows that any of them decompresses at once."""
    row_bytes: int
    """Of all inputs."""

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def name(self) -> str:
        return str(next(iter(self.files.values())).path)

    def pieces(self, length: int) -> list[range]:
        """Cut at multiples of that length, as chunks are."""
        cuts = [self.start, *range((self.start // length + 1) * length, self.stop, length), self.stop]
        return list(map(range, cuts, cuts[1:]))

    def columns(self, table: str, names: Sequence[str], compared: Sequence[str]) -> Iterator[tuple[range, dict]]:
        """Piece by piece. Where several of its files have the table, those `compared` must agree."""
        for rows in self.pieces(ROWS_AT_ONCE):
            found: dict[str, tuple[EventFile, np.ndarray]] = {}
            for file in dict.fromkeys(self.files.values()):
                for name, values in _read(file, table, [*names, *compared], rows).items():
                    first, theirs = found.setdefault(name, (file, values))
                    if name in compared and file != first and (differs := _differs(values, theirs)).any():
                        raise UserError(
                            f"{first.path} and {file.path} differ in {name}, in row {rows[differs.argmax()]}, so they "
                            "are not of the same events. List the files of all inputs in the same order."
                        )
            yield rows, {name: found[name][1] for name in names}


def _read(file: EventFile, table: str, names: list[str], rows: range) -> dict[str, np.ndarray]:
    with file.blamed(), file.open() as opened:
        if table not in opened:
            return {}
        stored = Table(opened[table])
        return stored.read((name for name in dict.fromkeys(names) if name in stored.columns), rows.start, rows.stop)


def _differs(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """One file may have fewer bits than the other."""
    if ours.dtype.kind == theirs.dtype.kind == "f" and ours.dtype != theirs.dtype:
        ours = ours.astype(np.float32)
        theirs = theirs.astype(np.float32)
    return (ours != theirs) & ((ours == ours) | (theirs == theirs))


# The events of many files by consecutive numbers, read in pieces of whole chunks through one cache.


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
        self.items = items
        self.readings = readings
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
            files = self.items[self.item_of[piece]].files
            start = int(self.first_row[piece])
            images = {name: self._read(name, files[name], start, int(self.lengths[piece])) for name in self.readings}
            if _size(images) <= self.cache.maxsize:
                self.cache[piece] = images
        return images

    def _read(self, name: str, file: EventFile, start: int, length: int) -> np.ndarray:
        # HDF5's handles are not for a forked worker to share.
        reading = self.readings[name]
        key = (os.getpid(), name, file)
        with file.blamed():
            if key not in self.opened:
                self.opened[key] = reading.open(file.open())
            images = self.opened[key].read(start, start + length)
            check_finite(images, start)
        return reading.channels_first(images)


def _size(images: dict[str, np.ndarray]) -> int:
    return sum(values.nbytes for values in images.values())
