"""Reading one HDF5 file of events: its tables, its images and its hits, as they are stored.

A table is an array with named fields, a group with an array for each column, or a plain array. An input is stored as
an image for each event, or as lists of hits. Lists that are padded to one length and have no names for their columns
are stored like images, and `are_padded_lists` tells the two apart.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
import numpy as np

from voxmill.errors import UserError, current_interface, error_prefix, format_shape
from voxmill.events.expressions import as_condition, columns_in, compute, require_columns
from voxmill.io.formats.hdf5 import require_filters
from voxmill.tasks._heads import Rows

# OrcaSong names the columns of a plain array in these attributes.
NAME_ATTRIBUTE = "hit_info_{}"
ENTRIES_SHOWN = 12
# OrcaSong marks the padding of lists of a fixed length with a 0 in this column.
VALID = "is_valid"
HOW_TO_SAVE_INDICES = "Save it with each event's first hit in the field `index`, and its number of hits in `n_items`."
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


class Images:
    """An input that is stored as an array with an image for each event."""

    def __init__(self, file: h5py.File, array: str) -> None:
        self.stored = stored = _array(file, array)
        if holds_hits(file, array):
            raise UserError(f"{array} holds lists of hits. {_advice('Remove its `channels` from task.inputs.')}")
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


class StoredHits:
    """Lists of hits in a file.

    The table `ARRAY_indices` gives each event's first hit and its number of hits. Without that table, each event has a
    row of hits that is padded to a fixed length.
    """

    def __init__(self, file: h5py.File, array: str) -> None:
        stored = find(file, array, "task.inputs, as `array`")
        self.table = Table(stored)
        arrays = [stored[column] for column in self.table.columns] if isinstance(stored, h5py.Group) else [stored]
        first = arrays[0]
        if first.ndim <= 2 and f"{array}_indices" in file:
            self.indices: Table | None = Table(file[f"{array}_indices"])
            if not {"index", "n_items"} <= set(self.indices.columns):
                raise UserError(
                    f"{array}_indices has the columns {', '.join(self.indices.columns)}. {HOW_TO_SAVE_INDICES}"
                )
            self.rows = self.indices.rows
            slots = len(first)
        elif first.ndim == (2 if first.dtype.names else 3):
            self.indices = None
            self.rows = len(first)
            slots = len(first) * first.shape[1]
        else:
            raise UserError(
                f"no table {array}_indices says which hits of {array} belong to which event. {HOW_TO_SAVE_INDICES}"
            )
        self.marks_padding = not self.indices and VALID in self.table.columns
        self.usual_length = math.ceil(slots / max(self.rows, 1))
        self.row_bytes = sum(part.nbytes for part in arrays) // max(self.rows, 1)
        self.chunk = math.ceil(min(first.chunks[0] / max(len(first), 1), 1) * self.rows) if first.chunks else 1

    def read(self, columns: Sequence[str], rows: Rows, where: str | None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return each hit's event, as its place in `rows`, and the hits' columns. Only hits that meet `where` count."""
        start = int(rows[0])
        stop = int(rows[-1]) + 1
        needed = [*columns, *filter(None, [where, VALID if self.marks_padding else None])]
        events, hits = (
            self._listed(self.indices, needed, start, stop) if self.indices else self._padded(needed, start, stop)
        )
        is_kept = np.isin(start + events, rows)
        if self.marks_padding:
            is_kept &= hits[VALID] != 0
        if where:
            with error_prefix(f'"{where}"'):
                is_kept[is_kept] = as_condition(hits[where][is_kept])
        places = np.searchsorted(rows, start + events[is_kept])
        return places, {column: hits[column][is_kept] for column in columns}

    def _listed(
        self, indices: Table, columns: list[str], start: int, stop: int
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return each hit's event, counted from `start`, and the hits' columns, for lists with a table of indices."""
        # The row before is read too, to check that the first event's hits come after it.
        before = min(start, 1)
        ranges = indices.read(["index", "n_items"], start - before, stop)
        firsts = ranges["index"].astype(np.int64)
        counts = ranges["n_items"].astype(np.int64)
        earlier_end = np.append(0, np.maximum.accumulate((firsts + counts) * (counts > 0))[:-1])
        is_misplaced = (firsts < earlier_end) | (firsts + counts > self.table.rows)
        wrong = (counts < 0) | ((counts > 0) & is_misplaced)
        if wrong.any():
            raise UserError(
                f"row {start - before + wrong.argmax()} of {indices.name} points outside the {self.table.rows:,} hits, "
                "or before the end of the last row's. Write the file again, with the hits in the events' order."
            )
        firsts = firsts[before:]
        counts = counts[before:]
        events = np.repeat(np.arange(stop - start), counts)
        numbers = np.arange(len(events)) + (firsts - (counts.cumsum() - counts))[events]
        low, high = (int(numbers.min()), int(numbers.max()) + 1) if len(numbers) else (0, 0)
        hits = self.table.read(columns, low, high)
        return events, {column: values[numbers - low] for column, values in hits.items()}

    def _padded(self, columns: list[str], start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return each slot's event, counted from `start`, and the slots' columns, for padded lists."""
        slots = self.table.read(columns, start, stop)
        events = np.repeat(np.arange(stop - start), self.usual_length)
        return events, {column: values.reshape(-1) for column, values in slots.items()}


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


def holds_hits(file: h5py.File, array: str) -> bool:
    """Return whether an array holds hits: it has named columns, or a range of rows for each event.

    OrcaSong gives its binned images such ranges too, of one row each.
    """
    if isinstance(file.get(array), h5py.Group) and f"{array}_indices" in file:
        return True
    stored = _array(file, array)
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
