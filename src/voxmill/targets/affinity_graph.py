"""Affinities: for each voxel and offset, whether the edge between the two stays within one object."""

from collections.abc import Sequence

import numpy as np

from voxmill.targets.labels import single_channel
from voxmill.volumes.box import edge_ends

Offsets = Sequence[Sequence[int]]


def affinities(labels: np.ndarray, offsets: Offsets, foreground: np.ndarray | None = None) -> np.ndarray:
    """Return the affinities of labels, with a channel for each offset.

    The affinity at `p` for the offset `o` is 1 where `labels[p] == labels[p + o]` and both are foreground, else 0.
    The result is uint8, of shape `(offsets, *shape)`. An edge that leaves the array is 0.
    `foreground` is where the labels are not 0, unless it is given.

    >>> affinities(np.array([[1, 1, 0, 0, 2, 2]]), [(0, 1), (0, -1)])[:, 0]
    array([[1, 0, 0, 0, 1, 0],
           [0, 1, 0, 0, 0, 1]], dtype=uint8)
    """
    labels = single_channel(labels, len(offsets[0]))
    if foreground is None:
        foreground = labels != 0
    result = np.zeros((len(offsets), *labels.shape), np.uint8)
    for channel, offset in zip(result, offsets):
        here, there = edge_ends(labels.shape, offset)
        channel[here] = (labels[here] == labels[there]) & foreground[here] & foreground[there]
    return result


def reach(offsets: Offsets) -> tuple[int, ...]:
    """Return how many voxels the longest offset reaches along each axis.

    >>> reach([(1, 0), (0, -4)])
    (1, 4)
    """
    return tuple(max(map(abs, lengths)) for lengths in zip(*offsets))


def known_edges(mask: np.ndarray, offsets: Offsets) -> np.ndarray:
    """Return 1 for the edges that have both ends inside the mask and the array, in shape `(offsets, *shape)`."""
    return affinities(mask, offsets)
