"""Arrays of ids, which have up to 64 bits and so can be no indices."""

import numpy as np


def run_starts(*arrays: np.ndarray) -> np.ndarray:
    """Where any of these flat arrays differs from its last entry. Labels change rarely, so their runs sort quickly."""
    starts = np.zeros(len(arrays[0]), bool)
    starts[:1] = True
    for values in arrays:
        starts[1:] |= values[1:] != values[:-1]
    return np.flatnonzero(starts)


def ranked(labels: np.ndarray) -> np.ndarray:
    """Ids from 1 without gaps, in the same order. 0 stays 0.

    >>> ranked(np.array([[9, 9], [2**60, 0]])).tolist()
    [[1, 1], [2, 0]]
    """
    flat = labels.ravel()
    values = flat[starts := run_starts(flat)]
    ranks = (np.searchsorted(np.unique(values[values != 0]), values) + 1) * (values != 0)
    return np.repeat(ranks.astype(np.int32), np.diff(starts, append=len(flat))).reshape(labels.shape)
