"""A foreground, to objects with ids from 1."""

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed


def components(foreground: np.ndarray) -> np.ndarray:
    """Voxels that share a face are one object."""
    return ndimage.label(foreground)[0]


def seeded_watershed(foreground: np.ndarray, distance: np.ndarray, seed: float) -> np.ndarray:
    """Each piece above `seed` grows down the distance, within the foreground. A piece without one is an object too.

    >>> distance = np.array([0.2, 0.9, 0.2, 0.1, 0.8, -1, 0.3])
    >>> seeded_watershed(distance > 0, distance, seed=0.5).tolist()
    [1, 1, 1, 2, 2, 0, 3]
    """
    seeds, count = ndimage.label(foreground & (distance > seed))
    grown = watershed(-distance, seeds, mask=foreground)
    rest = components(foreground & (grown == 0))
    return np.where(rest != 0, rest + count, grown)


def without_small(objects: np.ndarray, min_size: int) -> np.ndarray:
    """
    >>> without_small(np.array([1, 0, 2, 2]), min_size=2).tolist()
    [0, 0, 1, 1]
    """
    kept = np.bincount(objects.ravel()) >= max(min_size, 1)
    kept[0] = False
    return (np.cumsum(kept) * kept).astype(np.uint64)[objects]
