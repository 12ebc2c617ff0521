"""Connected pieces that were numbered block by block, as those of the whole."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from voxmill.volumes.box import Box, Point
from voxmill.volumes.ids import Overlaps


def seams(pieces: np.ndarray, seen: Box, core: Box, shape: Point) -> np.ndarray:
    """`pieces` fill `seen`, which reaches past the `core` into its neighbours. Returns rows of a place and an id.

    Two blocks both see the first layer of the second, and name the same voxel for each connected part of that.
    """
    from scipy import ndimage

    rows = [np.empty((0, 2), np.int64)]
    for axis in range(len(shape)):
        for place in {core.start[axis], core.stop[axis]} - {0, shape[axis]}:
            layer = Box(*((*own[:axis], place + n, *own[axis + 1 :]) for n, own in enumerate([core.start, core.stop])))
            ids = pieces[layer.relative_to(seen).index]
            parts, firsts = np.unique(ndimage.label(ids != 0)[0], return_index=True)
            voxels = np.unravel_index(firsts[parts != 0], ids.shape)
            places = np.ravel_multi_index(tuple(map(np.add, voxels, layer.start)), shape)
            rows.append(np.stack([places, ids[voxels]], axis=1))
    return np.concatenate(rows)


def sewn(ids: np.ndarray, seams: np.ndarray) -> np.ndarray:
    """
    >>> sewn(np.array([0, 4, 5, 6]), np.array([[70, 6], [70, 4], [80, 5]])).tolist()
    [0, 4, 5, 4]
    """
    from scipy.sparse import coo_array, csgraph

    if not len(seams):
        return ids
    named, ranks = np.unique(seams[:, 1], return_inverse=True)
    places = np.unique(seams[:, 0], return_inverse=True)[1]
    at = coo_array((np.ones(len(seams)), (ranks, places)))
    objects = csgraph.connected_components(at @ at.T, directed=False)[1]
    first = named[np.unique(objects, return_index=True)[1]][objects]
    nearest = np.searchsorted(named, ids).clip(max=len(named) - 1)
    return np.where(named[nearest] == ids, first[nearest], ids)


# A result beside its truth, and what a family of scores is.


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


# The scores of a dataset, from its images.


Scores = dict[str, float | None]
Layers = Mapping[str, np.ndarray]
"""By the class's name, which is empty where a task has no classes."""
Block = dict[str, tuple[bool, list]]
"""For each class, whether a block has it, and what each measure took."""

ERRORS = ("voi", "median_absolute_error", "angular_error")


def cost(ranking: str, score: float) -> float:
    """The score, or its negative where higher is better."""
    return score if ranking.partition("/")[0] in ERRORS else -score


def common_ranking(rankings: Iterable[str], runs: Collection[Scores]) -> str:
    """Tasks rank by different scores. The first of those that all the runs have, if there is one."""
    return next((ranking for ranking in sorted(rankings) if all(ranking in scores for scores in runs)), "")


def mean_scores(by_dataset: Sequence[Scores]) -> Scores:
    """Return the mean of each score over the datasets that have it."""
    defined = {name: [value for own in by_dataset if (value := own[name]) is not None] for name in by_dataset[0]}
    return {name: statistics.fmean(values) if values else None for name, values in defined.items()}


class Scorer:
    """Each score is given for each class, as `name/class`, and as their mean. A class that no image has gets `None`."""

    def __init__(self, measures: Sequence[Measure], classes: Sequence[str], voxel_size: Sequence[float]) -> None:
        self.measures = measures
        self.voxel_size = voxel_size
        self.parts: dict[str, list[list]] = {name: [] for name in classes}
        self.present: set[str] = set()

    def add(self, truth: Layers, found: Layers, known: np.ndarray, parents: Lineages = NO_LINEAGES) -> None:
        """A whole image. Classes that the truth leaves out are not annotated there."""
        pairs = {name: Pair(layer, found[name], known, self.voxel_size, parents) for name, layer in truth.items()}
        self.add_blocks([self.take(pairs)])

    def take(self, pairs: Mapping[str, Pair]) -> Block:
        return {
            name: (bool(pair.truth[pair.core][pair.known[pair.core]].any()), [m.take(pair) for m in self.measures])
            for name, pair in pairs.items()
        }

    def add_blocks(self, blocks: Sequence[Block]) -> None:
        """All those of an image."""
        for name in blocks[0]:
            present, parts = zip(*(block[name] for block in blocks))
            self.parts[name].append([measure.join(list(own)) for measure, own in zip(self.measures, zip(*parts))])
            self.present |= {name} if any(present) else set()

    def scores(self) -> Scores:
        by_class = {name: self._pool(name) for name in self.parts}
        result: Scores = {}
        for score in (name for measure in self.measures for name in measure.names):
            values = [found[score] for name, found in by_class.items() if name in self.present]
            # A mean that skipped a class that was never predicted would flatter.
            defined = [value for value in values if value is not None]
            result[score] = statistics.fmean(defined) if defined and defined == values else None
            result |= {f"{score}/{name}": found.get(score) for name, found in by_class.items() if name}
        return result

    def _pool(self, name: str) -> Scores:
        pooled: Scores = {}
        for measure, parts in zip(self.measures, zip(*self.parts[name]) if name in self.present else ()):
            pooled |= zip(measure.names, measure.pool(list(parts)), strict=True)
        return pooled
