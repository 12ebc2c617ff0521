"""Lists of hits: holding those of many events, and turning them into the padded arrays that a network takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from voxmill.sampling.centring import Sum

# A column counts as constant if its standard deviation is below this share of its mean, which rounding can cause.
CONSTANT = 1e-6


class HitArrays(NamedTuple):
    """The names of the arrays that a batch has for one input of hits."""

    features: str
    """The standardised columns, of shape (events, slots, columns)."""
    mask: str
    """Whether a slot holds a hit, of shape (events, slots)."""
    coordinates: str
    """Each hit's position and time in one unit, of shape (events, slots, axes)."""
    counts: str
    """The number of each event's hits before any thinning, of shape (events,)."""

    @staticmethod
    def of(name: str) -> "HitArrays":
        """Return the names for the input of that name."""
        return HitArrays(name, f"{name}_mask", f"{name}_coordinates", f"{name}_count")


@dataclass(frozen=True)
class HitLayout:
    """What the columns of an input's hits mean, by their numbers."""

    position: Sequence[int] = ()
    time: int | None = None
    direction: Sequence[int] = ()
    """The components of a vector that turns with the detector, such as the direction that a sensor faces."""
    speed: float | None = None
    """The distance that one unit of time counts as. Without it, times spread as much as positions do."""


@dataclass(frozen=True)
class HitLists:
    """The hits of several events, one event after the other."""

    values: np.ndarray
    """The columns of all hits, as float64 of shape (hits, columns)."""
    lengths: np.ndarray
    """The number of each event's hits in `values`."""
    counts: np.ndarray
    """The number of hits that each event had before it was thinned."""

    @staticmethod
    def join(parts: Sequence["HitLists"]) -> "HitLists":
        """Return the events of all parts, in their order."""
        return HitLists(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.counts for part in parts]),
        )

    @cached_property
    def starts(self) -> np.ndarray:
        """The row of each event's first hit in `values`."""
        return self.lengths.cumsum() - self.lengths

    @property
    def events(self) -> np.ndarray:
        """The number of each hit's event."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def thinned_events(self) -> int:
        """The number of events that have lost hits to thinning."""
        return int((self.counts > self.lengths).sum())

    @property
    def nbytes(self) -> int:
        """The memory that the lists take."""
        return self.values.nbytes + 3 * self.lengths.nbytes

    def event(self, number: int) -> "HitLists":
        """Return a copy of one event, which does not keep the others in memory."""
        hits = self.values[self.starts[number] :][: self.lengths[number]]
        return HitLists(hits.copy(), self.lengths[[number]], self.counts[[number]])

    def moments(self) -> Sum:
        """Return the sum over all hits of each column and of its square, in the shape (2, columns)."""
        return Sum(np.stack([self.values.sum(axis=0), np.square(self.values).sum(axis=0)]), len(self.values))

    def from_median(self, column: int) -> "HitLists":
        """Return the lists with one column counted from its median in each event, or the lower of two middle values."""
        events = self.events
        ordered = self.values[np.lexsort([self.values[:, column], events]), column]
        values = self.values.copy()
        values[:, column] -= ordered[(self.starts + (self.lengths - 1) // 2)[events]]
        return HitLists(values, self.lengths, self.counts)

    def thinned(self, most: int, leading: int) -> "HitLists":
        """Return the lists with at most that many hits in each event.

        A longer event is sorted by the `leading` column, and then by the others. It keeps hits at even steps, so it
        keeps its extent, and the order in which its hits were stored does not matter.

        >>> HitLists(np.array([[5.0], [1], [3], [2], [4], [0], [9]]), np.r_[6, 1], np.r_[6, 1]).thinned(3, 0).values.T
        array([[1., 3., 5., 9.]])
        """
        if not (self.lengths > most).any():
            return self
        kept = []
        for hits in np.split(self.values, self.starts[1:]):
            if len(hits) <= most:
                kept.append(hits)
                continue
            order = np.lexsort([*hits.T, hits[:, leading]])
            kept.append(hits[order[(2 * np.arange(most) + 1) * len(hits) // (2 * most)]])
        return HitLists(np.concatenate(kept), np.minimum(self.lengths, most), self.counts)


def spread_of(moments: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation from the means of it and of its square, or 0 if it is constant."""
    mean, mean_square = moments
    spread = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return np.where(spread > CONSTANT * np.abs(mean), spread, 0)


def padded_arrays(name: str, hits: HitLists, layout: HitLayout, moments: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays of `HitArrays`, with as many slots as the longest event needs. The padding is 0.

    `moments` are the means of each column and of its square over all training hits.
    """
    spread = spread_of(moments)
    scale = np.where(spread > 0, spread, np.maximum(CONSTANT * np.abs(moments[0]), 1))
    centred = hits.values - moments[0]
    mask = np.arange(max(hits.lengths.max(), 1)) < hits.lengths[:, None]

    def padded(values: np.ndarray) -> np.ndarray:
        slots = np.zeros((*mask.shape, values.shape[1]), np.float32)
        slots[mask] = values
        return slots

    names = HitArrays.of(name)
    return {
        names.features: padded(centred / scale),
        names.mask: mask,
        names.coordinates: padded(_coordinates(centred, layout, spread)),
        names.counts: hits.counts.astype(np.float32),
    }


def _coordinates(centred: np.ndarray, layout: HitLayout, spread: np.ndarray) -> np.ndarray:
    """Return the hits' positions and times in one unit, in which a position's axes have a mean variance of 1."""
    position = list(layout.position)
    axes = max(len(position), 1)
    length = np.sqrt(np.square(spread[position]).sum() / axes) or 1
    if layout.time is None:
        return centred[:, position] / length
    speed = layout.speed or length * np.sqrt(axes) / (spread[layout.time] or 1)
    return np.column_stack([centred[:, position], speed * centred[:, layout.time]]) / length
