"""A result beside its truth, and what a family of scores is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from voxmill.metrics.seams import sewn
from voxmill.volumes.ids import Overlaps

Lineages = tuple[Mapping[int, int], Mapping[int, int]]
"""The parent of each true track that has one, and of each predicted one."""
NO_LINEAGES: Lineages = ({}, {})


@dataclass(frozen=True)
class Pair:
    """One class in one image, or in a block of it: ids, or anything but 0 for the class. Only `known` voxels count."""

    truth: np.ndarray
    found: np.ndarray
    known: np.ndarray
    voxel_size: Sequence[float]
    parents: Lineages = NO_LINEAGES
    core: tuple = (...,)
    """Selects the block from its context."""
    reach: float = math.inf
    """How far that context goes."""
    seams: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """Where each block has true ids of its own: rows of a place and an id. Ids at one place are one object."""

    @cached_property
    def overlaps(self) -> Overlaps:
        known = ... if self.known[self.core].all() else self.known[self.core]
        return Overlaps.of(self.truth[self.core][known], self.found[self.core][known])


class Measure(NamedTuple):
    """It `take`s a part from each pair, `join`s those of an image, and `pool`s the images into a value for each name.

    That is `None` where it is undefined.
    """

    names: tuple[str, ...]
    take: Callable[[Pair], Any]
    join: Callable[[list], Any]
    pool: Callable[[list], Sequence[float | None]]
    reach: float = 0
    """The context that it wants, in world units."""


def of_overlaps(names: tuple[str, ...], of_image: Callable[[Overlaps], Any], pool: Callable) -> Measure:
    def join(blocks: list[tuple[Overlaps, np.ndarray]]) -> Any:
        parts, seams = zip(*blocks)
        truth, found, voxels = (np.concatenate(own) for own in zip(*((p.truth, p.found, p.voxels) for p in parts)))
        return of_image(parts[0] if len(parts) == 1 else Overlaps.of(sewn(truth, np.concatenate(seams)), found, voxels))

    return Measure(names, lambda pair: (pair.overlaps, pair.seams), join, pool)


def safe_ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
