"""Seed-driven clustering of embeddings (STEm-Seg; Athar et al., ECCV 2020).

Voxels are sorted into the cells of a grid by their embeddings, and a seed visits only the cells that it can reach.
So the cost grows with the voxels, however many objects they make.
"""

import math

import numpy as np

from voxmill.compiled import compiled
from voxmill.decoding.embeddings import EmbeddingSpace

JOINS = 0.5


class Foreground:
    """The voxels of a prediction whose foreground is above the threshold."""

    def __init__(self, prediction: np.ndarray, space: EmbeddingSpace, threshold: float) -> None:
        self.shape, ndim = prediction.shape[1:], len(space.steps)
        voxels = np.flatnonzero(space.split(prediction).foreground > threshold)
        channels = space.split(np.nan_to_num(prediction.reshape(len(prediction), -1).take(voxels, axis=1)))
        points, precisions = space.gaussians(channels, np.unravel_index(voxels, self.shape))

        extents = np.multiply(space.steps, self.shape)
        sample = precisions[:ndim, :: len(voxels) // 1000 + 1]
        counts = np.ceil(extents * np.sqrt(np.median(sample, axis=1) if len(voxels) else 0)).clip(1, self.shape)
        self.counts = np.array([1, *counts][-3:], np.int64)
        self.cell_sides = np.array([1, *extents / counts][-3:], np.float64)
        places = (points[:ndim] / self.cell_sides[-ndim:, None]).clip(0, counts[:, None] - 1).astype(np.int64)
        cells = np.ravel_multi_index(tuple(places), tuple(self.counts[-ndim:]))
        order, self.firsts = _counting_sort(cells, math.prod(self.counts))

        self.voxels, self.seediness = voxels[order], channels.seediness[order]
        self.points, self.precisions = (np.ascontiguousarray(values.T[order]) for values in (points, precisions))

    def clusters(self, seediness: float, min_size: int = 0, leftovers: float = 0.3) -> np.ndarray:
        """Ids from 1, in the order of their seeds.

        The voxel of highest seediness that is still free takes all free ones with `p` above a half. What is left
        in the end joins its nearest cluster, where `p` is above `leftovers`. Those who would make a cluster of
        fewer than `min_size` voxels stay free, but seed no other.
        """
        seeds = np.flatnonzero(self.seediness >= seediness)
        seeds = seeds[np.argsort(-self.seediness[seeds])]
        grid = self.firsts, self.counts, self.cell_sides, len(self.shape)
        bounds = -2 * math.log(JOINS), -2 * math.log(leftovers)
        ids = np.zeros(math.prod(self.shape), np.int32)
        ids[self.voxels] = _grow(self.points, self.precisions, seeds, *grid, *bounds, min_size)
        return ids.reshape(self.shape)


@compiled
def _counting_sort(cells: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The order, and where each cell begins in it."""
    firsts, order = np.zeros(count + 2, np.int64), np.empty(len(cells), np.int64)
    for cell in cells:
        firsts[cell + 2] += 1
    firsts = np.cumsum(firsts)
    for voxel, cell in enumerate(cells):
        order[firsts[cell + 1]] = voxel
        firsts[cell + 1] += 1
    return order, firsts[:-1]


@compiled
def _grow(
    points: np.ndarray,
    precisions: np.ndarray,
    seeds: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
    cell_sides: np.ndarray,
    ndim: int,
    inner: float,
    outer: float,
    min_size: int,
) -> np.ndarray:
    """`inner` and `outer` are squared distances."""
    ids, nearest = np.zeros(len(points), np.int32), np.full(len(points), outer)
    taken, spent = np.zeros(len(points), np.bool_), np.zeros(len(points), np.bool_)
    met, distances = np.empty(len(points), np.int64), np.empty(len(points))
    low, high, found = np.zeros(3, np.int64), np.zeros(3, np.int64), 0
    for seed in seeds:
        if spent[seed]:
            continue
        for axis in range(3 - ndim, 3):
            centre, radius = points[seed, axis - 3 + ndim], math.sqrt(outer / precisions[seed, axis - 3 + ndim])
            low[axis] = min(max((centre - radius) / cell_sides[axis], 0), counts[axis] - 1)
            high[axis] = min(max((centre + radius) / cell_sides[axis], 0), counts[axis] - 1)
        reached = size = 0
        for slab in range(low[0], high[0] + 1):
            for row in range(slab * counts[1] + low[1], slab * counts[1] + high[1] + 1):
                for voxel in range(firsts[row * counts[2] + low[2]], firsts[row * counts[2] + high[2] + 1]):
                    if not taken[voxel]:
                        distance = 0.0
                        for axis in range(points.shape[1]):
                            distance += precisions[seed, axis] * (points[voxel, axis] - points[seed, axis]) ** 2
                        met[reached], distances[reached] = voxel, distance
                        reached, size = reached + 1, size + (distance < inner)
        found += size >= min_size
        for voxel, distance in zip(met[:reached], distances[:reached]):
            spent[voxel] |= distance < inner
            if size >= min_size and distance < nearest[voxel]:
                ids[voxel], nearest[voxel], taken[voxel] = found, distance, distance < inner
    return ids
