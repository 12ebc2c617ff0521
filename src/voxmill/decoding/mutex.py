"""Mutex watershed on affinities (Wolf et al., ECCV 2018)."""

from collections.abc import Sequence

import mwatershed
import numpy as np
from skimage.segmentation import watershed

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
    """Let the segments of at least `min_size` voxels grow over the others, up to the weakest short edges."""
    large = np.bincount(segments.ravel().astype(np.intp)) >= min_size
    seeds = np.where(large[segments], segments, 0).astype(np.int64)
    if seeds.all() or not seeds.any():
        return segments
    short = _short(offsets)
    boundary = 1 - affinities[short if any(short) else slice(None)].mean(axis=0)
    return _from_one(watershed(boundary, seeds))


def _short(offsets: Offsets) -> list[bool]:
    return [max(map(abs, offset)) == 1 for offset in offsets]


def _from_one(segments: np.ndarray) -> np.ndarray:
    return (np.searchsorted(np.unique(segments), segments) + 1).astype(np.uint64)
