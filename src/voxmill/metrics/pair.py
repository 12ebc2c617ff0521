"""A result beside its truth, and what a family of scores is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from voxmill.volumes.ids import Overlaps

Lineages = tuple[Mapping[int, int], Mapping[int, int]]
"""The parent of each true track that has one, and of each predicted one."""
NO_LINEAGES: Lineages = ({}, {})


@dataclass(frozen=True)
class Pair:
    """One class in one image: ids, or anything but 0 for the class. Only `known` voxels count."""

    truth: np.ndarray
    found: np.ndarray
    known: np.ndarray
    voxel_size: Sequence[float]
    parents: Lineages = NO_LINEAGES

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
