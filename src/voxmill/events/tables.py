"""Tables in HDF5: an array with named fields, a group with an array for each column, or a plain array."""

from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from voxmill.errors import UserError, format_shape, suggest
from voxmill.volumes.readers.hdf5 import require_filters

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
        self.stored, self.name = stored, stored.name.lstrip("/")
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
            self.rows, self.columns = lengths.pop(), list(arrays)
        elif not stored.shape:
            raise UserError(f"{self.name} has no rows. Name a table.")
        elif stored.dtype.names:
            self.rows, self.columns = len(stored), [name for name in stored.dtype.names if not stored.dtype[name].shape]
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
