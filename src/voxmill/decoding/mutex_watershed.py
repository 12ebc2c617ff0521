"""Mutex watershed on affinities (Wolf et al., ECCV 2018)."""

from collections.abc import Sequence

import mwatershed
import numpy as np
from skimage.segmentation import watershed

from voxmill.volumes.box import edge_ends
from voxmill.volumes.ids import ranked

Offsets = Sequence[Sequence[int]]


def mutex_watershed(affinities: np.ndarray, offsets: Offsets, short_bias: float, long_bias: float) -> np.ndarray:
    """Ids from 1 for every voxel. An edge attracts above its bias and repels below it.

    An edge is short if it joins voxels that touch, be it only at a corner.
    """
    weights = affinities.astype(np.float64)
    for channel, short in zip(weights, _short(offsets)):
        channel -= short_bias if short else long_bias
    # An offset as long as the array has no edge, and one that is longer would crash the library.
    sides = np.array(weights.shape[1:])
    segments = mwatershed.agglom(weights, np.clip(offsets, -sides, sides).tolist())
    # Voxels that joined nothing come back as 0, but are not one object.
    alone = segments == 0
    segments[alone] = segments.max() + np.arange(1, alone.sum() + 1, dtype=segments.dtype)
    return _from_one(segments)


def absorb_fragments(segments: np.ndarray, affinities: np.ndarray, offsets: Offsets, min_size: int) -> np.ndarray:
    """Let the segments of at least `min_size` voxels grow over the others, up to the weakest short edges.

    Background stays, and a fragment that it surrounds joins it.
    """
    large = np.bincount(segments.ravel().astype(np.intp)) >= min_size
    seeds = np.where(large[segments], segments, 0).astype(np.int64)
    if seeds.all() or (segments.all() and not seeds.any()):
        return segments
    boundary = 1 - affinities[_shortest(offsets)].mean(axis=0)
    return _from_one(watershed(boundary, seeds, mask=segments != 0))


def cohesion(affinities: np.ndarray, offsets: Offsets) -> np.ndarray:
    """The mean of the short edges that meet at each voxel, from either end."""
    total, count = np.zeros((2, *affinities.shape[1:]), np.float32)
    for channel in _shortest(offsets):
        here, there = edge_ends(total.shape, offsets[channel])
        for end in (here, there):
            total[end] += affinities[channel][here]
            count[end] += 1
    return total / np.maximum(count, 1)


def next_voxel_affinities(affinities: np.ndarray, offsets: Offsets) -> np.ndarray | None:
    """Those of each voxel with the next along each axis, if all axes have such an offset, either way."""
    found = np.zeros((affinities.ndim - 1, *affinities.shape[1:]), np.float32)
    listed = list(map(list, offsets))
    for own, step in zip(found, np.eye(len(found), dtype=int)):
        here, there = edge_ends(own.shape, step.tolist())
        if step.tolist() in listed:
            own[here] = affinities[listed.index(step.tolist())][here]
        elif (-step).tolist() in listed:
            own[here] = affinities[listed.index((-step).tolist())][there]
        else:
            return None
    return found


def _short(offsets: Offsets) -> list[bool]:
    return [max(map(abs, offset)) == 1 for offset in offsets]


def _shortest(offsets: Offsets) -> list[int]:
    """The channels of the short edges, or all if none is short."""
    return np.flatnonzero(_short(offsets)).tolist() or list(range(len(offsets)))


def _from_one(segments: np.ndarray) -> np.ndarray:
    return ranked(segments).astype(np.uint64)
