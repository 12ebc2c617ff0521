"""How each input of a network is read from files of events: as images, as hits that are binned, or as lists of hits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import h5py
import numpy as np

from voxmill.errors import UserError, current_interface, format_shape
from voxmill.events.hdf5 import VALID, Images, StoredHits
from voxmill.sampling.hit_lists import HitArrays, HitLayout, HitLists
from voxmill.tasks._heads import Rows
from voxmill.volumes.box import Point

Channels = Literal["first", "last", "none"]
"""Where the channel axis of a stored image is, if it has one."""


@dataclass(frozen=True)
class ImageReading:
    """How an input of images is read. It is the same for all files."""

    array: str
    """The name of the array in each file."""
    stored_shape: Point
    """The shape of one event's image, as it is stored or binned."""
    channels: Channels
    bins: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """Each binned column of the hits, with the edges of its bins. An input that is stored as images has none."""
    weight: str | None = None
    """The column that is summed in each bin, or `None` to count the hits."""
    where: str | None = None
    """The condition that a hit must meet to be binned."""

    @property
    def shape(self) -> Point:
        """The shape of one event's image, with the channels first."""
        return self.channels_first(np.broadcast_to(0, (1, *self.stored_shape))).shape[1:]

    def channels_first(self, images: np.ndarray) -> np.ndarray:
        """Return stored images in the shape (events, channels, *space)."""
        if self.channels == "none":
            return images[:, None]
        return np.moveaxis(images, -1 if self.channels == "last" else 1, 1)

    def arrays(self, name: str) -> Sequence[str]:
        """Return the names of the arrays that a batch has for this input."""
        return [name]

    def as_stored(self) -> dict[str, Any]:
        """Return the reading as keys and `model.pt` hold it. `where` is left out unless given, so keys stay stable."""
        return {name: value for name, value in asdict(self).items() if name != "where" or value}

    def in_words(self) -> str:
        """Return what an event is stored as, for messages."""
        return format_shape(self.stored_shape)

    def open(self, file: h5py.File) -> "Images | BinnedHits":
        """Return the reader of this input in an open file."""
        return BinnedHits(file, self) if self.bins else Images(file, self.array)


@dataclass(frozen=True)
class HitReading:
    """How an input that stays a list of hits is read. `EventInput` explains the fields."""

    array: str
    columns: tuple[str, ...]
    position: tuple[str, ...]
    time: str | None
    direction: tuple[str, ...]
    speed: float | None
    time_zero: Literal["median", "stored"]
    most_hits: int
    where: str | None
    usual_length: int = field(default=1, compare=False)
    """The mean number of an event's hits in the file that has most. It serves only to estimate time and memory."""

    @property
    def shape(self) -> Point:
        """The shape of a usual event's hits."""
        return self.usual_length, len(self.columns)

    @property
    def axes(self) -> list[str]:
        """The columns that the hits' coordinates are made of."""
        return [*self.position, *filter(None, [self.time])]

    @property
    def layout(self) -> HitLayout:
        """What the columns mean, by their numbers."""
        number = self.columns.index
        time = number(self.time) if self.time else None
        return HitLayout(list(map(number, self.position)), time, list(map(number, self.direction)), self.speed)

    def arrays(self, name: str) -> Sequence[str]:
        """Return the names of the arrays that a batch has for this input."""
        return HitArrays.of(name)

    def as_stored(self) -> dict[str, Any]:
        """Return the reading as keys and `model.pt` hold it."""
        return {name: value for name, value in asdict(self).items() if name != "usual_length"}

    def in_words(self) -> str:
        """Return what an event is stored as, for messages."""
        return f"lists of hits with {', '.join(self.columns)}"

    def open(self, file: h5py.File) -> "ListedHits":
        """Return the reader of this input in an open file."""
        return ListedHits(file, self)

    def lists(self, events: np.ndarray, hits: Mapping[str, np.ndarray], rows: Rows) -> HitLists:
        """Return the lists of the events in those rows, given each hit's place in `rows` and the hits' columns."""
        for column in self.columns:
            if hits[column].dtype.kind not in "buif":
                raise UserError(f"the hits' {column} holds no numbers. Leave it out of `columns`.")
            if not (is_finite := np.isfinite(hits[column])).all():
                row = rows[events[is_finite.argmin()]]
                how = f", with `where: isfinite({column})` in task.inputs" if current_interface().has_config else ""
                raise UserError(f"a hit of row {row} has a NaN or infinite {column}. Leave such hits out{how}.")
        values = np.stack([hits[column] for column in self.columns], axis=1, dtype=np.float64)
        lengths = np.bincount(events, minlength=len(rows))
        if not self.time:
            return HitLists(values, lengths, lengths).thinned(self.most_hits, leading=0)
        time = self.columns.index(self.time)
        if self.time_zero == "stored":
            return HitLists(values, lengths, lengths).thinned(self.most_hits, leading=time)
        if hits[self.time].dtype.kind in "iu":
            # Whole nanoseconds since 1970 have more digits than a float, so each event's first is subtracted exactly.
            times = hits[self.time].astype(np.int64)
            values[:, time] = times - times[(lengths.cumsum() - lengths)[events]]
        return HitLists(values, lengths, lengths).from_median(time).thinned(self.most_hits, leading=time)


Reading = ImageReading | HitReading


def stored_reading(stored: Mapping[str, Any]) -> Reading:
    """Return the reading that `as_stored` gave."""
    return HitReading(**stored) if "columns" in stored else ImageReading(**stored)


def hit_readings(readings: Mapping[str, Reading]) -> dict[str, HitReading]:
    """Return the readings of the inputs that stay lists of hits."""
    return {name: reading for name, reading in readings.items() if isinstance(reading, HitReading)}


def hit_layouts(readings: Mapping[str, Reading]) -> dict[str, HitLayout]:
    """Return the layout of each input that is a list of hits."""
    return {name: reading.layout for name, reading in hit_readings(readings).items()}


class BinnedHits:
    """An input that is stored as lists of hits, which are binned into an image for each event."""

    def __init__(self, file: h5py.File, reading: ImageReading) -> None:
        self.reading = reading
        self.stored = StoredHits(file, reading.array)
        self.columns = [*dict(reading.bins), *filter(None, [reading.weight])]
        self.stored.table.require([*self.columns, *filter(None, [reading.where])])
        self.rows = self.stored.rows
        self.row_bytes = math.prod(reading.stored_shape) * 4 + self.stored.row_bytes
        self.chunk = self.stored.chunk

    def read(self, rows: Rows) -> np.ndarray:
        """Return the binned images of the events in those rows, as float32."""
        events, hits = self.stored.read(self.columns, rows, self.reading.where)
        places = [hits[column] for column, _ in self.reading.bins]
        edges = [column_edges for _, column_edges in self.reading.bins]
        has_nan = np.isnan(places).any(axis=0)
        if has_nan.any():
            raise UserError(f"a hit of row {rows[events[has_nan][0]]} has NaN in a binned column. Take it out.")
        return bin_hits(events, len(rows), places, edges, hits.get(self.reading.weight or ""))


class ListedHits:
    """An input that is stored as lists of hits, and stays so."""

    def __init__(self, file: h5py.File, reading: HitReading) -> None:
        self.reading = reading
        self.stored = StoredHits(file, reading.array)
        self.stored.table.require([*reading.columns, *filter(None, [reading.where])])
        if not (self.stored.indices or self.stored.marks_padding or reading.where):
            raise UserError(
                f"the lists in {reading.array} have one length, and no column {VALID} tells their hits from padding. "
                f"Say which slots hold hits in task.inputs, as in `where: charge > 0`."
            )
        self.rows = self.stored.rows
        held_bytes = 8 * (self.stored.usual_length * len(reading.columns) + 3)
        self.row_bytes = max(held_bytes, self.stored.row_bytes)
        self.chunk = self.stored.chunk

    def read(self, rows: Rows) -> HitLists:
        """Return the hits of the events in those rows."""
        return self.reading.lists(*self.stored.read(self.reading.columns, rows, self.reading.where), rows)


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
