"""A foreground, to objects with ids from 1."""

import numpy as np
from scipy import ndimage

from voxmill.compiled import compiled
from voxmill.volumes.ids import ranked


def components(foreground: np.ndarray) -> np.ndarray:
    """Voxels that share a face are one object."""
    return ndimage.label(foreground)[0]


def seeded_watershed(
    foreground: np.ndarray, distance: np.ndarray, prominence: float, walls: np.ndarray | None = None
) -> np.ndarray:
    """Seeds are the peaks that rise by `prominence` above their pass to any higher one, and each piece's highest.

    Unlike a threshold on the distance, that parts large objects and small ones alike. `walls` say, for each axis,
    where a voxel is cut off from the next.

    >>> distance = np.array([0.9, 0.5, 0.6, 0.1, 0.8, -1, 0.1])
    >>> seeded_watershed(distance > 0, distance, prominence=0.3).tolist()
    [1, 1, 1, 2, 2, 0, 3]
    """
    heights = np.pad(np.ascontiguousarray(distance, np.float32), 1)
    voxels = np.flatnonzero(np.pad(foreground, 1))
    steps = np.array(heights.strides) // heights.itemsize
    order = voxels[np.argsort(-heights.flat[voxels], kind="stable")]
    shut = np.zeros(heights.shape, np.uint8)
    for axis, wall in enumerate(() if walls is None else walls):
        ahead = np.pad(wall, 1).view(np.uint8)
        shut |= ahead << axis | np.roll(ahead, 1, axis) << (heights.ndim + axis)
    basins = _flood(heights.ravel(), order, np.concatenate([steps, -steps]), shut.ravel(), prominence)
    return ranked(basins.reshape(heights.shape)[(slice(1, -1),) * heights.ndim])


@compiled
def _flood(
    heights: np.ndarray, order: np.ndarray, steps: np.ndarray, shut: np.ndarray, prominence: float
) -> np.ndarray:
    """From the top down, each voxel joins its highest neighbour. A basin is a tree with its peak for a root.

    `shut` has a bit for each step that a voxel cannot take.
    """
    parents = np.zeros(len(heights), np.int64)
    for voxel in order:
        parents[voxel] = voxel
        for bit, step in enumerate(steps):
            other = voxel + step
            is_open = parents[other] and not shut[voxel] >> bit & 1
            if is_open and (parents[voxel] == voxel or heights[other] > heights[parents[voxel]]):
                parents[voxel] = other
        for bit, step in enumerate(steps):
            if parents[voxel + step] and not shut[voxel] >> bit & 1:
                high = _peak(parents, voxel)
                low = _peak(parents, voxel + step)
                high, low = (high, low) if heights[high] >= heights[low] else (low, high)
                if heights[low] - heights[voxel] < prominence:
                    parents[low] = high
    for voxel in order:
        parents[voxel] = _peak(parents, voxel)
    return parents


@compiled
def _peak(parents: np.ndarray, voxel: int) -> int:
    while parents[voxel] != voxel:
        parents[voxel] = parents[parents[voxel]]
        voxel = parents[voxel]
    return voxel


def without_small(objects: np.ndarray, min_size: int) -> np.ndarray:
    """
    >>> without_small(np.array([1, 0, 2, 2]), min_size=2).tolist()
    [0, 0, 1, 1]
    """
    kept = np.bincount(objects.ravel()) >= max(min_size, 1)
    kept[0] = False
    return (np.cumsum(kept) * kept).astype(np.uint64)[objects]
