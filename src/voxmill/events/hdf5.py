"""Tables in HDF5: an array with named fields, a group with an array for each column, or a plain array."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import h5py
import numpy as np

from voxmill.errors import UserError, format_shape, suggest
from voxmill.io.hdf5 import require_filters
from voxmill.volumes.box import Point

NAME_ATTRIBUTE = "hit_info_{}"
ENTRIES_SHOWN = 12


def find(file: h5py.File, name: str, setting: str) -> Any:
    if (found := file.get(name)) is None:
        held = [
            f"{name} ({format_shape(entry.shape or ())})" if isinstance(entry, h5py.Dataset) else f"{name}/"
            for name, entry in list(file.items())[:ENTRIES_SHOWN]
        ]
        way_out = f"It holds: {', '.join(held)}. Name the right one in {setting}." if held else "It is empty."
        raise UserError(f'it has no array "{name}". {way_out}')
    return found


def arrays_of(stored: h5py.Dataset | h5py.Group | None) -> list[h5py.Dataset]:
    return [
        own
        for own in (stored.values() if isinstance(stored, h5py.Group) else [stored])
        if isinstance(own, h5py.Dataset)
    ]


class Table:
    """A plain array's columns are named by OrcaSong's attributes, or else 0, 1, …"""

    def __init__(self, stored: h5py.Dataset | h5py.Group) -> None:
        self.stored = stored
        self.name = stored.name.lstrip("/")
        for array in arrays_of(stored):
            require_filters(array)
        if isinstance(stored, h5py.Group):
            if "pandas_type" in stored.attrs:
                raise UserError(
                    f"{self.name} is in pandas' own format. Save it with h5py, as "
                    f'`file["{self.name}"] = frame.to_records(index=False)`.'
                )
            arrays = {name: a for name, a in stored.items() if getattr(a, "ndim", 0) and a.shape[1:] in ((), (1,))}
            if len(lengths := set(map(len, arrays.values()))) != 1:
                raise UserError(f"the arrays in {self.name} are no columns of one length. Name a table.")
            self.rows = lengths.pop()
            self.columns = list(arrays)
        elif not stored.shape:
            raise UserError(f"{self.name} has no rows. Name a table.")
        elif stored.dtype.names:
            self.rows = len(stored)
            self.columns = [name for name in stored.dtype.names if not stored.dtype[name].shape]
        else:
            numbers = range(stored.shape[-1] if stored.ndim > 1 else 1)
            self.rows = len(stored)
            self.columns = [_text(stored.attrs.get(NAME_ATTRIBUTE.format(n), n)) for n in numbers]

    def require(self, columns: Iterable[str]) -> None:
        for column in columns:
            if column not in self.columns:
                hint = suggest(column, self.columns)
                listed = f"{hint} It has: {', '.join(self.columns)}." if hint.startswith("Did") else hint
                raise UserError(f'{self.name} has no column "{column}". {listed}')

    def read(self, columns: Iterable[str], start: int, stop: int) -> dict[str, np.ndarray]:
        if not (columns := list(columns)):
            return {}
        if isinstance(self.stored, h5py.Group):
            found = [self.stored[column][start:stop].reshape(-1) for column in columns]
        elif (rows := self.stored[start:stop]).dtype.names:
            # Some writers give each row an axis of its own.
            found = [rows[column].reshape(-1) if rows.shape[1:] == (1,) else rows[column] for column in columns]
        else:
            found = [rows[..., self.columns.index(column)] if rows.ndim > 1 else rows for column in columns]
        return dict(zip(columns, map(_plain, found)))


def _plain(values: np.ndarray) -> np.ndarray:
    """Text as such, and numbers in this machine's byte order."""
    if values.dtype.kind in "SO":
        return np.array([_text(value) for value in values.tolist()], str)
    return values.astype(values.dtype.newbyteorder("="))


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


# One input of a network in one file: an image for each event, or lists of hits that are binned into those.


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
        self.rows = len(stored)
        self.shape = tuple(stored.shape[1:])
        self.row_bytes = math.prod(self.shape) * stored.dtype.itemsize
        self.chunk = min(stored.chunks[0], self.rows) if stored.chunks else 1

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.stored[start:stop]


class Hits:
    """`ARRAY_indices` gives each event's first hit and their number. Without it, each event has a row of hits."""

    def __init__(self, file: h5py.File, reading: Reading) -> None:
        stored = _array(file, reading.array)
        self.reading = reading
        self.hits = Table(stored)
        self.shape = reading.stored_shape
        self.columns = [*dict(reading.bins), *filter(None, [reading.weight])]
        if stored.ndim == 3 and NAME_ATTRIBUTE.format(0) in stored.attrs:
            self.indices = None
            self.rows = len(stored)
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
        firsts = firsts[before:]
        counts = counts[before:]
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


# Lists of hits as images.


def bin_hits(
    events: np.ndarray,
    count: int,
    places: Sequence[np.ndarray],
    edges: Sequence[Sequence[float]],
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """What `numpy.histogramdd` gives for each of `count` events. `events` says which of those each hit is of.

    >>> bin_hits(np.array([0, 0, 0, 1]), 2, [np.array([0.5, 2, 7, 1])], [[0, 1, 2]])
    array([[1., 1.],
           [0., 1.]], dtype=float32)
    """
    shape = (count, *(len(own) - 1 for own in edges))
    bins = events
    inside = np.ones(len(events), bool)
    for values, own in zip(places, map(np.array, edges), strict=True):
        inside &= (values >= own[0]) & (values <= own[-1])
        bins = bins * (len(own) - 1) + np.searchsorted(own[1:-1], values, side="right")
    sums = np.bincount(bins[inside], None if weights is None else weights[inside], math.prod(shape))
    return sums.astype(np.float32).reshape(shape)


# Lists of hits that are padded to one length, and so are stored like images.


EVENTS_LOOKED_AT = 256


def are_padded_lists(events: np.ndarray) -> bool:
    """Whether each event is a table of hits, whose last rows or columns are filled up with one value.

    Unlike the bins of an image, the slots of such a list mean nothing, and the padding must stay as it is.

    >>> are_padded_lists(np.array([[[3, 5], [1, 2], [0, 0]], [[4, 1], [0, 0], [0, 0]]]))
    True
    >>> are_padded_lists(np.array([[[0, 0], [1, 2], [0, 0]], [[4, 1], [0, 0], [0, 3]]]))
    False
    """
    lists = events.reshape(len(events), *(side for side in events.shape[1:] if side > 1))
    return lists.ndim == 3 and (_end_in_padding(lists) or _end_in_padding(lists.swapaxes(1, 2)))


def _end_in_padding(lists: np.ndarray) -> bool:
    """`lists` has the axes events, hits and columns."""
    values, counts = np.unique(lists[:, -1], return_counts=True)
    is_fill = lists == values[counts.argmax()]
    is_hit = ~is_fill.all(axis=2)
    hits_come_first = (is_hit[:, :-1] >= is_hit[:, 1:]).all()
    lengths_vary = len(set(is_hit.sum(axis=1).tolist())) > 1
    return bool(hits_come_first and lengths_vary and is_fill[is_hit].mean() < 0.5)
