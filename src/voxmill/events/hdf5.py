"""Reading one HDF5 file of events: its tables, and each input of a network.

A table is an array with named fields, a group with an array for each column, or a plain array. An input is stored as
an image for each event, or as lists of hits that are binned into images as they are read. Lists of hits that are
padded to one length are stored like images, and `are_padded_lists` tells the two apart.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import h5py
import numpy as np

from voxmill.errors import UserError, current_interface, format_shape
from voxmill.events.expressions import columns_in, compute, require_columns
from voxmill.io.formats.hdf5 import require_filters
from voxmill.tasks._heads import Rows
from voxmill.volumes.box import Point

# OrcaSong names the columns of a plain array in these attributes.
NAME_ATTRIBUTE = "hit_info_{}"
ENTRIES_SHOWN = 12
Channels = Literal["first", "last", "none"]
"""Where the channel axis of a stored image is, if it has one."""
# OrcaSong marks the padding of lists of a fixed length with a 0 in this column.
VALID = "is_valid"
# How many events are read to tell padded lists of hits from images.
EVENTS_LOOKED_AT = 256


class Table:
    """Named columns of one length, in any of the stored forms.

    A plain array's columns are named by OrcaSong's attributes, or else by their numbers from 0.
    """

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
            arrays = {
                name: array
                for name, array in stored.items()
                if getattr(array, "ndim", 0) and array.shape[1:] in ((), (1,))
            }
            lengths = set(map(len, arrays.values()))
            if len(lengths) != 1:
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
            self.columns = [_text(stored.attrs.get(NAME_ATTRIBUTE.format(number), number)) for number in numbers]

    def require(self, columns: Iterable[str]) -> None:
        """Raise a `UserError` unless each of those is a column of the table, or an expression that it can give."""
        for column in columns:
            require_columns(column, self.columns, self.name)
            if column not in self.columns:
                self.read([column], 0, 0)

    def read(self, columns: Iterable[str], start: int, stop: int) -> dict[str, np.ndarray]:
        """Return those columns, or expressions of columns, for the rows from `start` up to `stop`."""
        needs = {text: columns_in(text, self.columns) for text in columns}
        stored = self._read_stored(sorted({name for names in needs.values() for name in names}), start, stop)
        return {text: compute(text, stored) for text in needs}

    def _read_stored(self, columns: list[str], start: int, stop: int) -> dict[str, np.ndarray]:
        if not columns:
            return {}
        if isinstance(self.stored, h5py.Group):
            values = [self.stored[column][start:stop].reshape(-1) for column in columns]
            return dict(zip(columns, map(_plain, values)))
        rows = self.stored[start:stop]
        if rows.dtype.names:
            # Some writers give each row an axis of its own.
            values = [rows[column].reshape(-1) if rows.shape[1:] == (1,) else rows[column] for column in columns]
        else:
            values = [rows[..., self.columns.index(column)] if rows.ndim > 1 else rows for column in columns]
        return dict(zip(columns, map(_plain, values)))


@dataclass(frozen=True)
class Reading:
    """How an input is read. It is the same for all files."""

    array: str
    """The name of the array in each file."""
    stored_shape: Point
    """The shape of one event's image, as it is stored or binned."""
    channels: Channels
    bins: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """Each binned column of the hits, with the edges of its bins. An input of images has none."""
    weight: str | None = None
    """The column that is summed in each bin, or `None` to count the hits."""

    @property
    def shape(self) -> Point:
        """The shape of one event's image, with the channels first."""
        return self.channels_first(np.broadcast_to(0, (1, *self.stored_shape))).shape[1:]

    def channels_first(self, images: np.ndarray) -> np.ndarray:
        """Return stored images in the shape (events, channels, *space)."""
        if self.channels == "none":
            return images[:, None]
        return np.moveaxis(images, -1 if self.channels == "last" else 1, 1)

    def open(self, file: h5py.File) -> "Images | Hits":
        """Return the reader of this input in an open file."""
        return Hits(file, self) if self.bins else Images(file, self.array)


class Images:
    """An input that is stored as an array with an image for each event."""

    def __init__(self, file: h5py.File, array: str) -> None:
        self.stored = stored = _array(file, array)
        if _holds_hits(file, array):
            columns = ", ".join(Table(stored).columns)
            way_out = _advice(
                "Say how to bin them, as in "
                "`task.inputs: {NAME: {bins: {pos_z: {range: [0, 200], count: 18}, time: [0, 50, 100]}}}`."
            )
            raise UserError(f"{array} holds lists of hits, with the columns {columns}. {way_out}")
        if stored.dtype.kind not in "buif" or not 2 <= stored.ndim <= 5 or 0 in stored.shape[1:]:
            raise UserError(
                f"{array} ({format_shape(stored.shape)}, {stored.dtype}) is no image for each event. "
                "Give numbers, along the events, 1 to 3 axes of space, and perhaps channels."
            )
        self.rows = len(stored)
        self.shape = tuple(stored.shape[1:])
        self.row_bytes = math.prod(self.shape) * stored.dtype.itemsize
        self.chunk = min(stored.chunks[0], self.rows) if stored.chunks else 1

    def read(self, rows: Rows) -> np.ndarray:
        """Return the images of the events in those rows, as they are stored."""
        return select(self.stored[rows[0] : rows[-1] + 1], rows)


class Hits:
    """An input that is stored as lists of hits, which are binned into an image for each event.

    The table `ARRAY_indices` gives each event's first hit and its number of hits. Without that table, each event has a
    row of hits that is padded to a fixed length.
    """

    def __init__(self, file: h5py.File, reading: Reading) -> None:
        stored = _array(file, reading.array)
        self.reading = reading
        self.hits = Table(stored)
        self.shape = reading.stored_shape
        self.columns = [*dict(reading.bins), *filter(None, [reading.weight])]
        if stored.ndim == 3 and NAME_ATTRIBUTE.format(0) in stored.attrs:
            self.indices = None
            self.rows = len(stored)
            if VALID in self.hits.columns:
                self.columns.append(VALID)
        elif stored.ndim <= 2 and f"{reading.array}_indices" in file:
            self.indices = Table(file[f"{reading.array}_indices"])
            self.indices.require(["index", "n_items"])
            self.rows = self.indices.rows
        else:
            raise UserError(
                f"{reading.array} ({format_shape(stored.shape)}) holds no lists of hits, "
                f"which need {reading.array}_indices. If it holds images, remove `bins`."
            )
        self.hits.require(self.columns)
        hit_bytes = stored.nbytes // max(self.rows, 1)
        self.row_bytes = math.prod(self.shape) * 4 + hit_bytes
        self.chunk = math.ceil(min(stored.chunks[0] / max(len(stored), 1), 1) * self.rows) if stored.chunks else 1

    def read(self, rows: Rows) -> np.ndarray:
        """Return the binned images of the events in those rows, as float32."""
        start = int(rows[0])
        stop = int(rows[-1]) + 1
        events, hits = self._listed(self.indices, start, stop) if self.indices else self._padded(start, stop)
        is_wanted = np.isin(start + events, rows)
        events = np.searchsorted(rows, start + events[is_wanted])
        hits = {column: values[is_wanted] for column, values in hits.items()}
        places = [hits[column] for column, _ in self.reading.bins]
        edges = [column_edges for _, column_edges in self.reading.bins]
        has_nan = np.isnan(places).any(axis=0)
        if has_nan.any():
            raise UserError(f"a hit of row {rows[events[has_nan][0]]} has NaN in a binned column. Take it out.")
        return bin_hits(events, len(rows), places, edges, hits.get(self.reading.weight or ""))

    def _listed(self, indices: Table, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return each hit's event, counted from `start`, and the hits' columns, for lists with a table of indices."""
        # The row before is read too, to check that the first event's hits come after it.
        before = min(start, 1)
        ranges = indices.read(["index", "n_items"], start - before, stop)
        firsts = ranges["index"].astype(np.int64)
        counts = ranges["n_items"].astype(np.int64)
        earlier_end = np.append(0, np.maximum.accumulate((firsts + counts) * (counts > 0))[:-1])
        is_misplaced = (firsts < earlier_end) | (firsts + counts > self.hits.rows)
        wrong = (counts < 0) | ((counts > 0) & is_misplaced)
        if wrong.any():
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
        """Return each hit's event, counted from `start`, and the hits' columns, for padded lists."""
        hits = self.hits.read(self.columns, start, stop)
        valid = hits.get(VALID, np.ones(next(iter(hits.values())).shape)) != 0
        return valid.nonzero()[0], {column: values[valid] for column, values in hits.items()}


def find(file: h5py.File, name: str, setting: str) -> Any:
    """Return the array or group of that name, or refuse the file. `setting` is where a config names it."""
    stored = file.get(name)
    if stored is not None:
        return stored
    entries = [
        f"{entry_name} ({format_shape(entry.shape or ())})" if isinstance(entry, h5py.Dataset) else f"{entry_name}/"
        for entry_name, entry in list(file.items())[:ENTRIES_SHOWN]
    ]
    if not entries:
        raise UserError(f'it has no array "{name}". It is empty.')
    way_out = _advice(f"Name the right one in {setting}.")
    raise UserError(f'it has no array "{name}". It holds: {", ".join(entries)}. {way_out}')


def arrays_of(stored: h5py.Dataset | h5py.Group | None) -> list[h5py.Dataset]:
    """Return the arrays directly in a group, or the array itself, or none for `None`."""
    entries = stored.values() if isinstance(stored, h5py.Group) else [stored]
    return [entry for entry in entries if isinstance(entry, h5py.Dataset)]


def bin_hits(
    events: np.ndarray,
    count: int,
    places: Sequence[np.ndarray],
    edges: Sequence[Sequence[float]],
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return a histogram of the hits of each event, as `numpy.histogramdd` would, in the shape (count, *bins).

    Args:
        events: The event of each hit, from 0.
        count: The number of events.
        places: For each axis, the position of each hit.
        edges: For each axis, the edges of the bins.
        weights: What each hit adds to its bin, if not 1.

    >>> bin_hits(np.array([0, 0, 0, 1]), 2, [np.array([0.5, 2, 7, 1])], [[0, 1, 2]])
    array([[1., 1.],
           [0., 1.]], dtype=float32)
    """
    shape = (count, *(len(axis_edges) - 1 for axis_edges in edges))
    bins = events
    inside = np.ones(len(events), bool)
    for values, axis_edges in zip(places, map(np.array, edges), strict=True):
        inside &= (values >= axis_edges[0]) & (values <= axis_edges[-1])
        bins = bins * (len(axis_edges) - 1) + np.searchsorted(axis_edges[1:-1], values, side="right")
    sums = np.bincount(bins[inside], None if weights is None else weights[inside], math.prod(shape))
    return sums.astype(np.float32).reshape(shape)


def are_padded_lists(events: np.ndarray) -> bool:
    """Return whether each event is a table of hits whose last rows or columns are filled up with one value.

    Unlike the bins of an image, the slots of such a list mean nothing, and the padding must stay as it is.

    >>> are_padded_lists(np.array([[[3, 5], [1, 2], [0, 0]], [[4, 1], [0, 0], [0, 0]]]))
    True
    >>> are_padded_lists(np.array([[[0, 0], [1, 2], [0, 0]], [[4, 1], [0, 0], [0, 3]]]))
    False
    """
    lists = events.reshape(len(events), *(side for side in events.shape[1:] if side > 1))
    return lists.ndim == 3 and (_end_in_padding(lists) or _end_in_padding(lists.swapaxes(1, 2)))


def select(values: np.ndarray, rows: Rows) -> np.ndarray:
    """Return the values of those rows, given the values of all rows from the first of them to the last."""
    return values if len(values) == len(rows) else values[np.asarray(rows) - rows[0]]


def check_finite(images: np.ndarray, rows: Rows) -> None:
    """Refuse images that hold NaN or infinite values. `rows` are where they are from, for the message."""
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        row = rows[np.isfinite(images).reshape(len(images), -1).all(axis=1).argmin()]
        raise UserError(f"the image in row {row} holds NaN or infinite values. Replace them, or take that event out.")


def _advice(for_config: str) -> str:
    """Return advice on a config, or, for a user who applies a trained model and has none, advice on the files."""
    return for_config if current_interface().has_config else "Give files like those of training."


def _holds_hits(file: h5py.File, array: str) -> bool:
    """Return whether an array holds hits: it has named columns, or a range of rows for each event.

    OrcaSong gives its binned images such ranges too, of one row each.
    """
    stored = file[array]
    if stored.dtype.names or NAME_ATTRIBUTE.format(0) in stored.attrs:
        return True
    return f"{array}_indices" in file and Table(file[f"{array}_indices"]).rows != len(stored)


def _array(file: h5py.File, name: str) -> h5py.Dataset:
    """Return the array of an input, after checking that it has rows and can be decompressed."""
    stored = find(file, name, "task.inputs, as `array`")
    if not isinstance(stored, h5py.Dataset) or not stored.shape:
        raise UserError(f"{name} is no array with a row for each event. Name one in task.inputs, as `array`.")
    require_filters(stored)
    return stored


def _end_in_padding(lists: np.ndarray) -> bool:
    """Return whether lists in the shape (events, hits, columns) vary in length and end in one fill value."""
    values, counts = np.unique(lists[:, -1], return_counts=True)
    is_fill = lists == values[counts.argmax()]
    is_hit = ~is_fill.all(axis=2)
    hits_come_first = (is_hit[:, :-1] >= is_hit[:, 1:]).all()
    lengths_vary = len(set(is_hit.sum(axis=1).tolist())) > 1
    return bool(hits_come_first and lengths_vary and is_fill[is_hit].mean() < 0.5)


def _plain(values: np.ndarray) -> np.ndarray:
    """Return text as NumPy strings, and numbers in this machine's byte order."""
    if values.dtype.kind in "SO":
        return np.array([_text(value) for value in values.tolist()], str)
    return values.astype(values.dtype.newbyteorder("="))


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
