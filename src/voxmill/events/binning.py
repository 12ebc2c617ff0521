"""Lists of hits as images."""

import math
from collections.abc import Sequence

import numpy as np


def bin_hits(
    events: np.ndarray,
    count: int,
    places: Sequence[np.ndarray],
    edges: Sequence[Sequence[float]],
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """What `numpy.histogramdd` gives for each of `count` events. `events` says which of those each hit is of.

    >>> bin_hits(np.array([0, 0, 0, 1]), 2, [np.array([0.5, 2, 7, 1])], [[0, 1, 2]])
    array([[1., 1.],
           [0., 1.]], dtype=float32)
    """
    shape = (count, *(len(own) - 1 for own in edges))
    bins, inside = events, np.ones(len(events), bool)
    for values, own in zip(places, map(np.array, edges), strict=True):
        inside &= (values >= own[0]) & (values <= own[-1])
        bins = bins * (len(own) - 1) + np.searchsorted(own[1:-1], values, side="right")
    sums = np.bincount(bins[inside], None if weights is None else weights[inside], math.prod(shape))
    return sums.astype(np.float32).reshape(shape)
