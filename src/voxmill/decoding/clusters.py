"""Seed-driven clustering of embeddings (STEm-Seg; Athar et al., ECCV 2020).

Voxels are sorted into the cells of a grid by their embeddings, and a seed visits only the cells that it can reach.
So the cost grows with the voxels, however many objects they make.
"""

import math

import numpy as np

from voxmill.compiled import compiled
from voxmill.decoding.embeddings import EmbeddingSpace

# A seed takes the voxels whose `p` under its Gaussian is above this.
JOINS = 0.5


class Foreground:
    """The voxels of a prediction whose foreground is above the threshold."""

    def __init__(self, prediction: np.ndarray, space: EmbeddingSpace, threshold: float) -> None:
        self.shape = prediction.shape[1:]
        ndim = len(space.steps)
        voxels = np.flatnonzero(space.split(prediction).foreground > threshold)
        channels = space.split(np.nan_to_num(prediction.reshape(len(prediction), -1).take(voxels, axis=1)))
        points, precisions = space.gaussians(channels, np.unravel_index(voxels, self.shape))

        extents = np.multiply(space.steps, self.shape)
        shift = _typical(channels.offsets)
        precision = _typical(precisions[:ndim])
        # The loss lets a network add the same to all offsets, which would crowd them into the grid's last cells.
        points[:ndim] -= shift[:, None]
        counts = np.ceil(extents * np.sqrt(precision)).clip(1, self.shape)
        self.counts = np.array([1, *counts][-3:], np.int64)
        self.cell_sides = np.array([1, *extents / counts][-3:], np.float64)
        places = (points[:ndim] / self.cell_sides[-ndim:, None]).clip(0, counts[:, None] - 1).astype(np.int64)
        cells = np.ravel_multi_index(tuple(places), tuple(self.counts[-ndim:]))
        order, self.firsts = _counting_sort(cells, math.prod(self.counts))

        self.voxels = voxels[order]
        self.seediness = channels.seediness[order]
        self.points, self.precisions = (np.ascontiguousarray(values.T[order]) for values in (points, precisions))

    def clusters(self, seediness: float, min_size: int = 0, leftovers: float = 0.3, recentre: int = 0) -> np.ndarray:
        """Cluster the voxels, and return an array of ids that count from 1 in the order of their seeds.

        The voxel of highest seediness that is still free takes all free ones with `p` above a half. What is left
        in the end joins its nearest cluster, where `p` is above `leftovers`. Voxels that would make a cluster of
        fewer than `min_size` voxels stay free, but seed no other. Before all that, the cluster's centre and precision
        may move to the means of those that it would take, `recentre` times.
        """
        seeds = np.flatnonzero(self.seediness >= seediness)
        seeds = seeds[np.argsort(-self.seediness[seeds])]
        grid = self.firsts, self.counts, self.cell_sides, len(self.shape)
        bounds = -2 * math.log(JOINS), -2 * math.log(leftovers)
        ids = np.zeros(math.prod(self.shape), np.int32)
        ids[self.voxels] = _grow(self.points, self.precisions, seeds, *grid, *bounds, min_size, recentre)
        return ids.reshape(self.shape)


def _typical(rows: np.ndarray) -> np.ndarray:
    """Return the median of each row, from a sample of its columns."""
    return np.median(rows[:, :: rows.shape[1] // 1000 + 1], axis=1) if rows.size else np.zeros(len(rows), np.float32)


@compiled
def _counting_sort(cells: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts the voxels by their cells, and where each cell begins in it."""
    firsts = np.zeros(count + 2, np.int64)
    order = np.empty(len(cells), np.int64)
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
    recentre: int,
) -> np.ndarray:
    """Return each point's cluster.

    `inner` is the squared distance within which a seed takes a point, and `outer` that within which a leftover joins.
    """
    ids = np.zeros(len(points), np.int32)
    nearest = np.full(len(points), outer)
    taken = np.zeros(len(points), np.bool_)
    spent = np.zeros(len(points), np.bool_)
    visited = np.empty(len(points), np.int64)
    distances = np.empty(len(points))
    count = 0
    for seed in seeds:
        if spent[seed]:
            continue
        centre = points[seed]
        precision = precisions[seed]
        grid = (firsts, counts, cell_sides, ndim)
        reached = _reach(points, taken, centre, precision, outer, grid, visited, distances)
        inside = visited[:reached][distances[:reached] < inner]
        for _ in range(recentre):
            if len(inside):
                centre = _mean(points, inside)
                precision = _mean(precisions, inside)
                reached = _reach(points, taken, centre, precision, outer, grid, visited, distances)
                inside = visited[:reached][distances[:reached] < inner]
        spent[inside] = True
        if len(inside) >= max(min_size, 1):
            count = count + 1
            taken[inside] = True
            for voxel, distance in zip(visited[:reached], distances[:reached]):
                if distance < nearest[voxel]:
                    ids[voxel] = count
                    nearest[voxel] = distance
    return ids


@compiled
def _reach(
    points: np.ndarray,
    taken: np.ndarray,
    centre: np.ndarray,
    precision: np.ndarray,
    outer: float,
    grid: tuple[np.ndarray, np.ndarray, np.ndarray, int],
    visited: np.ndarray,
    distances: np.ndarray,
) -> int:
    """List the free voxels in the cells that a Gaussian reaches, with their squared distances. Return how many."""
    firsts, counts, cell_sides, ndim = grid
    low = np.zeros(3, np.int64)
    high = np.zeros(3, np.int64)
    reached = 0
    for axis in range(-ndim, 0):
        middle = centre[axis + ndim]
        radius = math.sqrt(outer / precision[axis + ndim])
        low[axis] = min(max((middle - radius) / cell_sides[axis], 0), counts[axis] - 1)
        high[axis] = min(max((middle + radius) / cell_sides[axis], 0), counts[axis] - 1)
    for slab in range(low[0], high[0] + 1):
        for row in range(slab * counts[1] + low[1], slab * counts[1] + high[1] + 1):
            for voxel in range(firsts[row * counts[2] + low[2]], firsts[row * counts[2] + high[2] + 1]):
                if not taken[voxel]:
                    distance = 0.0
                    for axis in range(len(centre)):
                        distance += precision[axis] * (points[voxel, axis] - centre[axis]) ** 2
                    visited[reached] = voxel
                    distances[reached] = distance
                    reached = reached + 1
    return reached


@compiled
def _mean(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    sums = np.zeros(values.shape[1])
    for row in rows:
        for axis in range(len(sums)):
            sums[axis] += values[row, axis]
    return (sums / len(rows)).astype(values.dtype)
