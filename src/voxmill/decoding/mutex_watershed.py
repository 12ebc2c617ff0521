"""Mutex watershed on affinities (Wolf et al., ECCV 2018)."""

from collections.abc import Sequence

import mwatershed
import numpy as np
from skimage.segmentation import watershed

from voxmill.volumes.box import edge_ends
from voxmill.volumes.ids import ranked

Offsets = Sequence[Sequence[int]]


def mutex_watershed(affinities: np.ndarray, offsets: Offsets, short_bias: float, long_bias: float) -> np.ndarray:
    """Segment affinities into ids from 1 for every voxel. An edge attracts above its bias and repels below it.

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
    """Return the mean affinity of the short edges that meet at each voxel, from either end."""
    total, count = np.zeros((2, *affinities.shape[1:]), np.float32)
    for channel in _shortest(offsets):
        here, there = edge_ends(total.shape, offsets[channel])
        for end in (here, there):
            total[end] += affinities[channel][here]
            count[end] += 1
    return total / np.maximum(count, 1)


def next_voxel_affinities(affinities: np.ndarray, offsets: Offsets) -> np.ndarray | None:
    """Return each voxel's affinity with the next along each axis.

    The offset for an axis may point either way. The result is `None` if an axis has neither.
    """
    result = np.zeros((affinities.ndim - 1, *affinities.shape[1:]), np.float32)
    listed = list(map(list, offsets))
    for channel, unit in zip(result, np.eye(len(result), dtype=int)):
        here, there = edge_ends(channel.shape, unit.tolist())
        if unit.tolist() in listed:
            channel[here] = affinities[listed.index(unit.tolist())][here]
        elif (-unit).tolist() in listed:
            channel[here] = affinities[listed.index((-unit).tolist())][there]
        else:
            return None
    return result


def _short(offsets: Offsets) -> list[bool]:
    return [max(map(abs, offset)) == 1 for offset in offsets]


def _shortest(offsets: Offsets) -> list[int]:
    """Return the channels of the short edges, or all channels if none is short."""
    return np.flatnonzero(_short(offsets)).tolist() or list(range(len(offsets)))


def _from_one(segments: np.ndarray) -> np.ndarray:
    return ranked(segments).astype(np.uint64)
