"""Reading events from many files: by consecutive numbers, in pieces of whole chunks, through one cache.

An item is a file for each input of the network, all with the same events in the same rows.
"""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from cachetools import LRUCache

from voxmill.errors import UserError, error_prefix
from voxmill.events.expressions import as_condition, can_compute
from voxmill.events.hdf5 import Table, check_finite, select
from voxmill.events.readings import HitReading, Reading
from voxmill.io.stored import wrap_read_errors
from voxmill.pipeline.hashing import HashCache
from voxmill.sampling.event_batches import Inputs
from voxmill.sampling.hit_lists import HitLists
from voxmill.tasks._heads import Rows

# The rows of a table that are read at once.
ROWS_AT_ONCE = 2**16
# The least size of a piece of images. A smaller read spends its time in Python.
LEAST_BYTES = 2**18
OPEN_AT_ONCE = 64

log = logging.getLogger(__name__)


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
class Cut:
    """A condition on the columns of a table, which an event must meet to be used."""

    table: str
    condition: str
    passed: int = 0
    """The number of its item's events that meet it. `EventItem.counted` fills this in."""


@dataclass(frozen=True)
class EventItem:
    """The rows from `start` up to `stop` of a set of files, one for each input, as far as they pass any cut."""

    files: dict[str, EventFile]
    start: int
    stop: int
    chunk: int
    """The most rows that any of the files decompresses at once."""
    row_bytes: int
    """The bytes that one event takes, over all inputs."""
    cut: Cut | None = None

    @property
    def rows(self) -> int:
        """The number of events."""
        return self.cut.passed if self.cut else self.stop - self.start

    @property
    def selection(self) -> list[Any]:
        """The span of rows and any cut, which say in a key which of the files' events the item has."""
        return [self.start, self.stop, *([self.cut.table, self.cut.condition] if self.cut else [])]

    @cached_property
    def kept(self) -> Rows:
        """The row of each event in the files."""
        if not self.cut:
            return range(self.start, self.stop)
        condition = self.cut.condition
        kept = []
        for rows, columns in replace(self, cut=None).columns(self.cut.table, [condition], []):
            with error_prefix(f'"{condition}"'):
                kept.append(rows[0] + np.flatnonzero(as_condition(columns[condition])))
        return np.concatenate(kept)

    @property
    def name(self) -> str:
        """The path of the first input's file, which stands for the item."""
        return str(next(iter(self.files.values())).path)

    def counted(self, hashes: HashCache) -> "EventItem":
        """Return the item with the number of events that pass its cut. The files are read only if that is unknown."""
        if not self.cut:
            return self
        question = f"events in {[file.identity for file in self.files.values()]} that pass {self.selection}"
        passed = hashes.fact([Path(self.name)], question, lambda: str(len(self.kept)))
        return replace(self, cut=replace(self.cut, passed=int(passed)))

    def pieces(self, length: int) -> list[Rows]:
        """Return the item's rows in non-empty pieces that are split at multiples of that length, as chunks are."""
        bounds = [self.start, *range((self.start // length + 1) * length, self.stop, length), self.stop]
        if not self.cut:
            return list(map(range, bounds, bounds[1:]))
        return [rows for rows in np.split(self.kept, np.searchsorted(self.kept, bounds[1:-1])) if len(rows)]

    def columns(self, table: str, names: Sequence[str], compared: Sequence[str]) -> Iterator[tuple[Rows, dict]]:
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
    """The inputs of the events of several items, by consecutive numbers from 0.

    They are read in pieces of at most `piece_bytes`, and the pieces used last are kept, up to `cache_bytes`.
    """

    def __init__(
        self, items: Sequence[EventItem], readings: Mapping[str, Reading], piece_bytes: int, cache_bytes: int
    ) -> None:
        self.items = items
        self.readings = readings
        pieces = [item.pieces(piece_length(item, piece_bytes)) for item in items]
        # For each piece: its item, its rows there, its length, and the number of its first event.
        self.item_of = np.repeat(np.arange(len(items)), list(map(len, pieces)))
        self.rows_of = [rows for of_item in pieces for rows in of_item]
        self.lengths = np.array(list(map(len, self.rows_of)))
        self.firsts = self.lengths.cumsum() - self.lengths
        self.cache: LRUCache[int, Inputs] = LRUCache(cache_bytes, _size)
        self.opened: LRUCache[tuple, Any] = LRUCache(OPEN_AT_ONCE)

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"opened": LRUCache(OPEN_AT_ONCE)}

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each event's item, and its row in that item's files."""
        pieces, places = self._places(numbers)
        return self.item_of[pieces], np.array([self.rows_of[piece][place] for piece, place in zip(pieces, places)])

    def take(self, numbers: np.ndarray) -> Inputs:
        """Return those events by input: lists of hits, or images as float32 in the shape (events, channels, *space)."""
        lists: dict[str, list[HitLists]] = {}
        images = {}
        for name, reading in self.readings.items():
            if isinstance(reading, HitReading):
                lists[name] = []
            else:
                images[name] = np.empty((len(numbers), *reading.shape), np.float32)
        pieces, places = self._places(numbers)
        for position, (piece, place) in enumerate(zip(pieces.tolist(), places.tolist())):
            for name, values in self._piece(piece).items():
                if isinstance(values, HitLists):
                    lists[name].append(values.event(place))
                else:
                    images[name][position] = values[place]
        return images | {name: HitLists.join(events) for name, events in lists.items()}

    def load(self) -> None:
        """Read all pieces into the cache, and let go of the open files."""
        for piece in range(len(self.lengths)):
            self._piece(piece)
        self.opened.clear()

    def _places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each event's piece, and its place within that piece."""
        pieces = np.searchsorted(self.firsts, numbers, side="right") - 1
        return pieces, numbers - self.firsts[pieces]

    def _piece(self, piece: int) -> Inputs:
        """Return a piece's events by input, from the cache if they are there."""
        if (inputs := self.cache.get(piece)) is None:
            files = self.items[self.item_of[piece]].files
            inputs = {name: self._read(name, files[name], self.rows_of[piece]) for name in self.readings}
            if _size(inputs) <= self.cache.maxsize:
                self.cache[piece] = inputs
        return inputs

    def _read(self, name: str, file: EventFile, rows: Rows) -> np.ndarray | HitLists:
        reading = self.readings[name]
        # A forked worker must not share its parent's HDF5 handles.
        key = (os.getpid(), name, file)
        with file.blamed():
            if key not in self.opened:
                self.opened[key] = reading.open(file.open())
            events = self.opened[key].read(rows)
            if isinstance(reading, HitReading):
                return events
            check_finite(events, rows)
        return reading.channels_first(events)


def warn_of_thinning(name: str, reading: HitReading, item: EventItem, thinned: int) -> None:
    """Say that so many of an item's events have more hits than the network gets, if any do."""
    if thinned:
        log.warning(
            f"{thinned:,} of the {item.rows:,} events in {item.files[name].path} have more than {reading.most_hits:,} "
            f"hits, and are thinned to that. The limit is task.inputs.{name}.most_hits."
        )


def _read(file: EventFile, table: str, names: list[str], rows: Rows) -> dict[str, np.ndarray]:
    """Return those of the columns `names` that a file's table has, or none if the file lacks the table."""
    with file.blamed(), file.open() as opened:
        if table not in opened:
            return {}
        stored = Table(opened[table])
        present = [name for name in names if can_compute(name, stored.columns)]
        return {name: select(values, rows) for name, values in stored.read(present, rows[0], rows[-1] + 1).items()}


def _differs(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return where two columns differ. NaN equals NaN, and floats of different widths are compared as float32."""
    if values.dtype.kind == others.dtype.kind == "f" and values.dtype != others.dtype:
        values = values.astype(np.float32)
        others = others.astype(np.float32)
    return (values != others) & ((values == values) | (others == others))


def _size(inputs: Inputs) -> int:
    return sum(values.nbytes for values in inputs.values())
