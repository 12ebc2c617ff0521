"""A result beside its truth, and what a family of scores is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from voxmill.volumes.ids import run_starts


@dataclass(frozen=True)
class Overlaps:
    """How many voxels have each pair of true and predicted id."""

    truth: np.ndarray
    found: np.ndarray
    voxels: np.ndarray

    @staticmethod
    def of(truth: np.ndarray, found: np.ndarray) -> "Overlaps":
        truth, found = truth.ravel(), found.ravel()
        starts = run_starts(truth, found)
        (truths, t), (founds, f) = (np.unique(ids[starts], return_inverse=True) for ids in (truth, found))
        pairs, rank = np.unique(t * len(founds) + f, return_inverse=True)
        t, f = np.divmod(pairs, max(len(founds), 1))
        return Overlaps(truths[t], founds[f], np.bincount(rank, np.diff(starts, append=len(truth))).astype(np.int64))

    def where(self, rows: np.ndarray) -> "Overlaps":
        return Overlaps(self.truth[rows], self.found[rows], self.voxels[rows])

    def sizes(self) -> list[np.ndarray]:
        """For each row, the voxels of its true and of its predicted id."""
        ranks = (np.unique(ids, return_inverse=True)[1] for ids in (self.truth, self.found))
        return [np.bincount(rank, self.voxels)[rank] for rank in ranks]


@dataclass(frozen=True)
class Pair:
    """One class in one image: ids, or anything but 0 for the class. Only `known` voxels count."""

    truth: np.ndarray
    found: np.ndarray
    known: np.ndarray
    voxel_size: Sequence[float]

    @cached_property
    def overlaps(self) -> Overlaps:
        known = ... if self.known.all() else self.known
        return Overlaps.of(self.truth[known], self.found[known])


class Measure(NamedTuple):
    """It `take`s a part from each pair, and `pool`s the parts into a value for each name, or `None` if undefined."""

    names: tuple[str, ...]
    take: Callable[[Pair], Any]
    pool: Callable[[list], Sequence[float | None]]


def share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
