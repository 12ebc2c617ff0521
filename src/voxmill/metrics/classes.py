"""Scores of a class: how its voxels overlap the truth's, and how near they lie."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from voxmill.metrics.scorer import Measure, Pair, safe_ratio
from voxmill.volumes.box import edge_ends

# In the finest voxels: where an image is scored in blocks, a longer distance counts as this.
FURTHEST = 32


def _count(pair: Pair) -> list[int]:
    true = (pair.truth != 0) & pair.known
    found = (pair.found != 0) & pair.known
    return [int(np.count_nonzero(voxels[pair.core])) for voxels in (true & found, true, found)]


def _pool_counts(parts: list[list[int]]) -> list[float]:
    both, true, found = np.sum(parts, axis=0)
    return [
        safe_ratio(2 * both, true + found),
        safe_ratio(both, true + found - both),
        safe_ratio(both, found),
        safe_ratio(both, true),
    ]


VOXELS = Measure(
    ("dice", "jaccard", "voxel_precision", "voxel_recall"), _count, lambda parts: np.sum(parts, 0), _pool_counts
)


class SurfaceDistance(NamedTuple):
    counts: list[int]
    """The predicted voxels that are near a true one, and all of them; then the same the other way."""
    between_surfaces: list[Counter[float]]
    """How often each distance occurs, from either side."""

    @staticmethod
    def merge(parts: Iterable["SurfaceDistance"]) -> "SurfaceDistance":
        total = SurfaceDistance([0] * 4, [Counter(), Counter()])
        for part in parts:
            total.counts[:] = map(operator.add, total.counts, part.counts)
            for ours, theirs in zip(total.between_surfaces, part.between_surfaces):
                ours.update(theirs)
        return total


def surface_distance(tolerance: float, by_frame: bool = False, voxel: float = 1) -> Measure:
    """`by_frame` takes the first axis for time, across which there is no distance. Frames are then whole."""

    def take(pair: Pair) -> list[SurfaceDistance]:
        if not by_frame:
            return [_measure(pair, tolerance)]
        frames = zip(*(own[pair.core] for own in (pair.truth, pair.found, pair.known)))
        return [_measure(Pair(truth, found, known, pair.voxel_size[1:]), tolerance) for truth, found, known in frames]

    def join(blocks: list[list[SurfaceDistance]]) -> SurfaceDistance:
        """Where one side has no surface, there are no distances."""
        images = itertools.chain(*blocks) if by_frame else [SurfaceDistance.merge(itertools.chain(*blocks))]
        return SurfaceDistance.merge(
            own if all(own.between_surfaces) else SurfaceDistance(own.counts, []) for own in images
        )

    names = ("tolerant_precision", "tolerant_recall", "tolerant_f1", "surface_distance", "surface_distance_95")
    return Measure(names, take, join, _pool_nearness, max(FURTHEST * voxel, 1.5 * tolerance))


def _measure(pair: Pair, tolerance: float) -> SurfaceDistance:
    true = (pair.truth != 0) & pair.known
    found = (pair.found != 0) & pair.known
    counts = []
    for own, other in ((found, true), (true, found)):
        near = _distances(own, other, pair) <= tolerance * (1 + 1e-6)
        counts += [int(np.count_nonzero(near)), len(near)]
    one = _surface(true, pair.known)
    other = _surface(found, pair.known)
    between = (np.unique(_distances(*sides, pair), return_counts=True) for sides in ((one, other), (other, one)))
    return SurfaceDistance(counts, [Counter(dict(zip(values.tolist(), times.tolist()))) for values, times in between])


def _pool_nearness(images: list[SurfaceDistance]) -> list[float | None]:
    counts, (there, back) = SurfaceDistance.merge(images)
    precision = safe_ratio(*counts[:2])
    recall = safe_ratio(*counts[2:])
    tolerant = [precision, recall, safe_ratio(2 * precision * recall, precision + recall)]
    if not there:
        return [*tolerant, None, None]
    distances, times = np.transpose(sorted((there + back).items()))
    # As NumPy's percentile of them all: between the two that it falls between.
    rank = 0.95 * (times.sum() - 1)
    low, high = distances[np.searchsorted(times.cumsum(), [np.floor(rank), np.ceil(rank)], side="right")]
    return [*tolerant, float(np.average(distances, weights=times)), float(low + (high - low) * (rank % 1))]


def _distances(voxels: np.ndarray, others: np.ndarray, pair: Pair) -> np.ndarray:
    """From each of the block's voxels to the nearest of the others, up to its reach."""
    from scipy.ndimage import distance_transform_edt

    if not others.any() or not voxels[pair.core].any():
        return np.full(np.count_nonzero(voxels[pair.core]), pair.reach)
    return np.minimum(distance_transform_edt(~others, pair.voxel_size)[pair.core][voxels[pair.core]], pair.reach)


def _surface(inside: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The voxels that share a face with a known voxel outside."""
    outside = known & ~inside
    surface = np.zeros_like(inside)
    for step in np.eye(inside.ndim, dtype=int).tolist():
        here, there = edge_ends(inside.shape, step)
        surface[here] |= outside[there]
        surface[there] |= outside[here]
    return surface & inside
