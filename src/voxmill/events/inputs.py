"""One input of a network in one file: an image for each event, or lists of hits that are binned into those."""

import math
from dataclasses import dataclass
from typing import Literal

import h5py
import numpy as np

from voxmill.errors import UserError, format_shape
from voxmill.events.binning import bin_hits
from voxmill.events.tables import NAME_ATTRIBUTE, Table, find
from voxmill.volumes.box import Point
from voxmill.volumes.readers.hdf5 import require_filters

Channels = Literal["first", "last", "none"]
# OrcaSong marks the padding of lists of a fixed length with a 0 in this column.
VALID = "is_valid"


@dataclass(frozen=True)
class Reading:
    """How an input is read. It is the same for all files."""

    array: str
    stored_shape: Point
    """Of one event's image, as it is stored or binned."""
    channels: Channels
    bins: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """Each column of the hits, with its edges."""
    weight: str | None = None

    @property
    def shape(self) -> Point:
        """With the channels first."""
        return self.channels_first(np.broadcast_to(0, (1, *self.stored_shape))).shape[1:]

    def channels_first(self, images: np.ndarray) -> np.ndarray:
        return (
            images[:, None] if self.channels == "none" else np.moveaxis(images, -1 if self.channels == "last" else 1, 1)
        )

    def open(self, file: h5py.File) -> "Images | Hits":
        return Hits(file, self) if self.bins else Images(file, self.array)


class Images:
    def __init__(self, file: h5py.File, array: str) -> None:
        self.stored = stored = _array(file, array)
        if _holds_hits(file, array):
            raise UserError(
                f"{array} holds lists of hits, with the columns {', '.join(Table(stored).columns)}. Say how to bin "
                "them, as in `task.inputs: {NAME: {bins: {pos_z: {range: [0, 200], count: 18}, time: [0, 50, 100]}}}`."
            )
        if stored.dtype.kind not in "buif" or not 2 <= stored.ndim <= 5 or 0 in stored.shape[1:]:
            raise UserError(
                f"{array} ({format_shape(stored.shape)}, {stored.dtype}) is no image for each event. "
                "Give numbers, along the events, 1 to 3 axes of space, and perhaps channels."
            )
        self.rows, self.shape = len(stored), tuple(stored.shape[1:])
        self.row_bytes = math.prod(self.shape) * stored.dtype.itemsize
        self.chunk = min(stored.chunks[0], self.rows) if stored.chunks else 1

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.stored[start:stop]


class Hits:
    """`ARRAY_indices` gives each event's first hit and their number. Without it, each event has a row of hits."""

    def __init__(self, file: h5py.File, reading: Reading) -> None:
        stored, self.reading = _array(file, reading.array), reading
        self.hits, self.shape = Table(stored), reading.stored_shape
        self.columns = [*dict(reading.bins), *filter(None, [reading.weight])]
        if stored.ndim == 3 and NAME_ATTRIBUTE.format(0) in stored.attrs:
            self.indices, self.rows = None, len(stored)
            self.columns += [VALID] * (VALID in self.hits.columns)
        elif stored.ndim <= 2 and f"{reading.array}_indices" in file:
            self.indices = Table(file[f"{reading.array}_indices"])
            self.indices.require(["index", "n_items"])
            self.rows = self.indices.rows
        else:
            raise UserError(
                f"{reading.array} ({format_shape(stored.shape)}) holds no lists of hits, which need {reading.array}_indices. "
                "If it holds images, remove `bins`."
            )
        self.hits.require(self.columns)
        of_hits = stored.nbytes // max(self.rows, 1)
        self.row_bytes = math.prod(self.shape) * 4 + of_hits
        self.chunk = math.ceil(min(stored.chunks[0] / max(len(stored), 1), 1) * self.rows) if stored.chunks else 1

    def read(self, start: int, stop: int) -> np.ndarray:
        events, hits = self._listed(self.indices, start, stop) if self.indices else self._padded(start, stop)
        places, edges = zip(*((hits[column], edges) for column, edges in self.reading.bins))
        if (wrong := np.isnan(places).any(axis=0)).any():
            raise UserError(f"a hit of row {start + events[wrong][0]} has NaN in a binned column. Take it out.")
        return bin_hits(events, stop - start, places, edges, hits.get(self.reading.weight or ""))

    def _listed(self, indices: Table, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        before = min(start, 1)
        firsts, counts = (v.astype(np.int64) for v in indices.read(["index", "n_items"], start - before, stop).values())
        earlier_end = np.append(0, np.maximum.accumulate((firsts + counts) * (counts > 0))[:-1])
        if (
            wrong := (counts < 0) | ((counts > 0) & ((firsts < earlier_end) | (firsts + counts > self.hits.rows)))
        ).any():
            raise UserError(
                f"row {start - before + wrong.argmax()} of {indices.name} points outside the {self.hits.rows:,} hits, "
                "or before the end of the last row's. Write the file again, with the hits in the events' order."
            )
        firsts, counts = firsts[before:], counts[before:]
        events = np.repeat(np.arange(stop - start), counts)
        numbers = np.arange(len(events)) + (firsts - (counts.cumsum() - counts))[events]
        low, high = (int(numbers.min()), int(numbers.max()) + 1) if len(numbers) else (0, 0)
        hits = self.hits.read(self.columns, low, high)
        return events, {column: values[numbers - low] for column, values in hits.items()}

    def _padded(self, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        hits = self.hits.read(self.columns, start, stop)
        valid = hits.get(VALID, np.ones(next(iter(hits.values())).shape)) != 0
        return valid.nonzero()[0], {column: values[valid] for column, values in hits.items()}


def check_finite(images: np.ndarray, start: int) -> None:
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        row = start + np.isfinite(images).reshape(len(images), -1).all(axis=1).argmin()
        raise UserError(f"the image in row {row} holds NaN or infinite values. Replace them, or take that event out.")


def _holds_hits(file: h5py.File, array: str) -> bool:
    """Whether an array has named columns, or ranges of rows for each event.

    OrcaSong gives its binned images such ranges too, of one row each.
    """
    stored = file[array]
    if stored.dtype.names or NAME_ATTRIBUTE.format(0) in stored.attrs:
        return True
    return f"{array}_indices" in file and Table(file[f"{array}_indices"]).rows != len(stored)


def _array(file: h5py.File, name: str) -> h5py.Dataset:
    stored = find(file, name, "task.inputs, as `array`")
    if not isinstance(stored, h5py.Dataset) or not stored.shape:
        raise UserError(f"{name} is no array with a row for each event. Name one in task.inputs, as `array`.")
    require_filters(stored)
    return stored
