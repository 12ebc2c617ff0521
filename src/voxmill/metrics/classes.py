"""Scores of a class: how its voxels overlap the truth's, and how near they lie."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxmill.metrics.pair import Measure, Pair, share
from voxmill.volumes.box import edge_ends


def _count(pair: Pair) -> list[int]:
    true, found = (pair.truth != 0) & pair.known, (pair.found != 0) & pair.known
    return [int(np.count_nonzero(voxels)) for voxels in (true & found, true, found)]


def _pool_counts(parts: list[list[int]]) -> list[float]:
    both, true, found = np.sum(parts, axis=0)
    return [share(2 * both, true + found), share(both, true + found - both), share(both, found), share(both, true)]


VOXELS = Measure(("dice", "jaccard", "voxel_precision", "voxel_recall"), _count, _pool_counts)


class Nearness(NamedTuple):
    counts: list[int]
    """The predicted voxels that are near a true one, and all of them; then the same the other way."""
    between_surfaces: np.ndarray


def nearness(tolerance: float, by_frame: bool = False) -> Measure:
    """`by_frame` takes the first axis for time, across which there is no distance."""

    def take(pair: Pair) -> list[Nearness]:
        true, found, size = (pair.truth != 0) & pair.known, (pair.found != 0) & pair.known, pair.voxel_size[by_frame:]
        images: Sequence = range(len(true)) if by_frame else [...]
        return [_measure(true[n], found[n], pair.known[n], size, tolerance) for n in images]

    names = ("tolerant_precision", "tolerant_recall", "tolerant_f1", "surface_distance", "surface_distance_95")
    return Measure(names, take, lambda parts: _pool_nearness(list(itertools.chain(*parts))))


def _measure(
    true: np.ndarray, found: np.ndarray, known: np.ndarray, voxel_size: Sequence[float], tolerance: float
) -> Nearness:
    counts = []
    for own, other in ((found, true), (true, found)):
        near = _distances(own, other, voxel_size) <= tolerance * (1 + 1e-6)
        counts += [int(np.count_nonzero(near)), int(np.count_nonzero(own))]
    one, other = _surface(true, known), _surface(found, known)
    between = np.concatenate([_distances(one, other, voxel_size), _distances(other, one, voxel_size)])
    return Nearness(counts, between)


def _pool_nearness(parts: list[Nearness]) -> list[float | None]:
    precision, recall = (share(*counts) for counts in np.sum([part.counts for part in parts], axis=0).reshape(2, 2))
    tolerant = [precision, recall, share(2 * precision * recall, precision + recall)]
    distances = np.concatenate([part.between_surfaces for part in parts])
    surface = [float(distances.mean()), float(np.percentile(distances, 95))] if len(distances) else [None, None]
    return [*tolerant, *surface]


def _distances(voxels: np.ndarray, others: np.ndarray, voxel_size: Sequence[float]) -> np.ndarray:
    """From each of the voxels to the nearest of the others, and nothing if there are none."""
    from scipy.ndimage import distance_transform_edt

    return distance_transform_edt(~others, voxel_size)[voxels] if others.any() and voxels.any() else np.empty(0)


def _surface(inside: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The voxels that share a face with a known voxel outside."""
    outside, surface = known & ~inside, np.zeros_like(inside)
    for step in np.eye(inside.ndim, dtype=int).tolist():
        here, there = edge_ends(inside.shape, step)
        surface[here] |= outside[there]
        surface[there] |= outside[here]
    return surface & inside
